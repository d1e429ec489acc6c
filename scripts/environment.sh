# Sourced by the other scripts: `use_environment EXTRAS` installs this checkout into a virtual environment and enters it.
# CONVROT_VENV names another folder than .venv.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

use_environment() {
    local venv=${CONVROT_VENV:-$root/.venv}
    [ -e "$venv/bin/activate" ] || python3 -m venv "$venv"
    . "$venv/bin/activate"
    python -m pip install --quiet --editable "$root[$1]"
}
