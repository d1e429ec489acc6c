import json
import runpy
import xml.etree.ElementTree as ElementTree

import pytest

from support.processes import ROOT

PROTOTYPE = ROOT / "benchmarks" / "prototype.json"


@pytest.fixture(scope="module")
def chart():
    pytest.importorskip("matplotlib")
    return runpy.run_path(str(ROOT / "benchmarks" / "chart.py"))


def texts(svg):
    return [element.text for element in ElementTree.parse(svg).iter("{http://www.w3.org/2000/svg}text")]


def test_the_chart_in_the_docs_is_that_of_its_data(chart, tmp_path):
    chart["main"]([str(PROTOTYPE), str(tmp_path / "chart.svg")])
    assert texts(tmp_path / "chart.svg") == texts(ROOT / "docs" / "performance.svg")
    assert "1.84×  (22.9 ms, error 1.4%)" in texts(tmp_path / "chart.svg")


def test_rows_without_a_time_and_tables_without_a_baseline_are_left_out(chart):
    document = json.loads(PROTOTYPE.read_text())
    for row in document["rows"]:
        if row["name"] == "torchao fp8" or (row["name"], row["rows"]) == ("bf16 Inductor", 15_000):
            row.update(figures={}, failed="OutOfMemoryError")
    found = chart["panels"](document)
    assert list(found) == [("projections", 38_000), ("block", 38_000)]
    assert "torchao fp8" not in [row.name for row, _ in found["block", 38_000]]


@pytest.mark.parametrize("text", ["", "[]", '{"format": "convrot bench", "version": 2}'])
def test_another_file_is_refused(chart, tmp_path, capsys, text):
    (tmp_path / "other.json").write_text(text)
    with pytest.raises(SystemExit):
        chart["main"]([str(tmp_path / "other.json"), str(tmp_path / "chart.svg")])
    assert "cannot draw" in capsys.readouterr().err
    assert not (tmp_path / "chart.svg").exists()
