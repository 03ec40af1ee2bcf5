import csv
import json
import sys

import numpy as np
import pandas as pd
import pytest
from support.files import AWKWARD_NAMES, make_data

import sampler
from sampler.errors import UsageError
from sampler.model.findings import Finding
from sampler.render.source import TABLES, flat_table


def rows_of(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def rec():
    reference = pd.DataFrame({"x.sum": [1.0, 2.0, np.nan]})
    return sampler.Recording(make_data(reference=reference))


@pytest.mark.parametrize("table", TABLES)
def test_every_table_goes_to_csv_with_exact_numbers(rec, tmp_path, table):
    rec.export(tmp_path / "t.CSV", table=table)
    expected = flat_table(rec, table)
    found = pd.read_csv(tmp_path / "t.CSV", dtype=str)
    assert len(found) == len(expected) > 0
    assert list(found.columns) == list(expected.columns)
    for name, column in expected.select_dtypes("number").items():
        np.testing.assert_array_equal(
            found[name].map(float), column.to_numpy(float, na_value=np.nan)
        )


@pytest.mark.parametrize("table", TABLES)
def test_every_table_goes_to_parquet(rec, tmp_path, table):
    pytest.importorskip("pyarrow")
    rec.export(tmp_path / "t.parquet", table=table)
    found, expected = pd.read_parquet(tmp_path / "t.parquet"), flat_table(rec, table)
    pd.testing.assert_frame_equal(found.select_dtypes("number"), expected.select_dtypes("number"))
    assert found.to_csv() == expected.to_csv()


def test_formulas_stay_text_and_negative_numbers_stay_numbers(tmp_path):
    formulas = ["=1+1", "+1", "-2+3", "@SUM(A1)", "\t=1", "\r=1", "  =1"]
    plain = ['a,"b"', "x\r=1", "x\ny", "x;=1", "核 🙂", "a-b"]
    data = make_data(formulas + plain)
    data.kernels["=offset"] = -1.5
    sampler.Recording(data).export(tmp_path / "t.csv")
    rows = rows_of(tmp_path / "t.csv")
    assert [row["name"] for row in rows] == [f"'{name}" for name in formulas] + plain
    assert {(row["'=offset"], row["registers"]) for row in rows} == {("-1.5", "")}


def test_a_long_table_keeps_every_row(tmp_path):
    rec = sampler.Recording(make_data(["k"] * 2000))
    rec.export(tmp_path / "t.csv", table="samples")
    assert pd.read_csv(tmp_path / "t.csv")["start_ns"].tolist() == rec.samples["start_ns"].tolist()


def test_parquet_keeps_names_findings_and_odd_columns(tmp_path):
    parquet = pytest.importorskip("pyarrow.parquet")
    data = make_data(AWKWARD_NAMES, findings=(Finding("throttled", "Hot."),))
    data.kernels["odd"] = pd.Series([1, "\udcff", *[None] * 6], dtype=object)
    sampler.Recording(data).export(tmp_path / "t.parquet")
    table = parquet.read_table(tmp_path / "t.parquet")
    assert table["name"].to_pylist() == AWKWARD_NAMES
    assert table["odd"].to_pylist()[:3] == ["1", "\\udcff", None]
    findings = json.loads(table.schema.metadata[b"sampler.findings"])
    assert {"code": "throttled", "message": "Hot."} in findings


def test_parquet_without_pyarrow_says_what_to_install(rec, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(sampler.LibraryError, match=r"gpu-sampler\[parquet\]"):
        rec.export(tmp_path / "t.parquet")


@pytest.mark.parametrize(
    ("name", "table", "message"),
    [
        ("t.xlsx", "kernels", r"\.csv or \.parquet .* \.json"),
        ("t", "kernels", r"\.csv or \.parquet .* \.json"),
        ("t.csv", "kernel", "kernels, summary, samples"),
        ("t.json", "samples", "holds every table"),
    ],
)
def test_a_wrong_request_lists_what_works_and_leaves_the_file(rec, tmp_path, name, table, message):
    (tmp_path / name).write_text("old")
    with pytest.raises(UsageError, match=message):
        rec.export(tmp_path / name, table=table)
    assert (tmp_path / name).read_text() == "old"
