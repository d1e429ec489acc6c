"""The keywords that `calibrate` takes beside those of `quantize_`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from ..options import Options
from .sampling import FEWEST_ROWS


@dataclasses.dataclass(frozen=True)
class CalibrationOptions:
    """See docs/calibration.md."""

    smooth: bool = True
    static: bool = False
    max_error: float | None = None
    sample_rows: int = 4096

    def __post_init__(self) -> None:
        for name in ("smooth", "static"):
            if type(value := getattr(self, name)) is not bool:
                raise ValueError(f"{name} must be True or False, not {value!r}")
        if type(self.sample_rows) is not int or self.sample_rows < FEWEST_ROWS:
            raise ValueError(f"sample_rows must be an integer of at least {FEWEST_ROWS}, not {self.sample_rows!r}")
        if self.max_error is not None and not (isinstance(self.max_error, float) and 0 < self.max_error < 1):
            raise ValueError(f"max_error must be a fraction between 0 and 1 (0.02 is 2%), not {self.max_error!r}")


def parse(given: Mapping[str, Any]) -> tuple[Options, CalibrationOptions]:
    names = [field.name for field in dataclasses.fields(CalibrationOptions)]
    conversion = Options.parse(given, others=names, only=Options.CONVERSION)
    if conversion.compute == "fp8":
        raise ValueError(
            f"calibration fits and measures the int8 pipeline; compute={conversion.compute!r} would round its codes "
            "again. Use quantize_ for that."
        )
    return conversion, CalibrationOptions(**{name: given[name] for name in names if name in given})
