"""Every kernel compiles for every GPU family, fits it, and uses the instructions that it is meant to."""

import json
import re
from pathlib import Path

import pytest

from support.processes import run_python

pytest.importorskip("triton")
from support.offline import TARGETS

# What the second product must be made of.
VALUES = {"sm_80": "bf16", "sm_86": "bf16", "sm_100": "f8f6f4", "gfx942": "fp8", "gfx1100": "bf16"}


@pytest.fixture(scope="module")
def compiled():
    return json.loads(run_python(Path(__file__).with_name("compile_offline.py"), "bfloat16", *TARGETS).stdout)


@pytest.mark.parametrize("family", TARGETS)
def test_the_kernels_fit(compiled, family):
    for kernel in compiled[family]:
        assert kernel["shared"] <= TARGETS[family][1], kernel["name"]
    attending = [kernel for kernel in compiled[family] if kernel["name"].startswith(("Gluon", "Triton"))]
    assert attending
    for kernel in attending:
        products = " ".join(kernel["products"])
        assert re.search("s8|iu?8", products), products
        assert VALUES.get(family, "e4m3") in products
        if "loop" in kernel:  # Triton 3.8 parks a few values across the loop of three groups, which costs nothing
            assert not where(kernel["loop"], "LDL") + where(kernel["loop"], "STL"), kernel["name"]
        else:
            assert kernel["spilled"] == 0, kernel["name"]


def loop(compiled, name):
    (kernel,) = (kernel for kernel in compiled["sm_90"] if kernel["name"] == name)
    return kernel["loop"]


def where(instructions, word):
    return [index for index, text in enumerate(instructions) if word in text]


@pytest.mark.parametrize("name", ["Gluon, in turn", "Gluon, overlapped"])
def test_hopper_waits_once_for_each_product(compiled, name):
    """Short of registers, ptxas waits after each of a product's four instructions, and only says so in its log."""
    assert len(where(loop(compiled, name), "WARPGROUP.DEPBAR")) == 2


def test_the_softmax_runs_under_the_second_product(compiled):
    body = loop(compiled, "Gluon, overlapped")
    products, (_, done) = where(body, "QGMMA"), where(body, "WARPGROUP.DEPBAR")
    assert sum(products[-1] < index < done for index in where(body, "MUFU.EX2")) >= 64
    # Until then the tensor cores read the last tile's weights from registers, four for each instruction.
    starts = [int(re.findall(r"\bR(\d+)", body[index])[1]) for index in products]
    written = {int(found[1]) for text in body[products[0] : done] if (found := re.match(r"(?:@\S+ )?\S+ R(\d+)", text))}
    assert not written & {start + offset for start in starts for offset in range(4)}
