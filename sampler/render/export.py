"""`rec.export`: a table as CSV or Parquet, or the whole recording as a Chrome trace."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd

from sampler.errors import LibraryError, UsageError
from sampler.model.atomic import replacing
from sampler.render import csv, trace
from sampler.render.source import Source, flat_table


def export(rec: Source, path: str | os.PathLike[str], table: str = "kernels") -> None:
    """The suffix of `path` chooses the format. If writing fails, an old file is untouched."""
    suffix = Path(path).suffix.lower()
    if suffix == ".csv":
        _write_text(csv.pieces(flat_table(rec, table)), path)
    elif suffix == ".parquet":
        _write_parquet(rec, flat_table(rec, table), path)
    elif suffix == ".json" and table == "kernels":
        _write_text(trace.pieces(rec), path)
    elif suffix == ".json":
        raise UsageError(f"A .json trace holds every table. For {table!r}, use .csv or .parquet.")
    else:
        raise UsageError(
            f"Cannot export to {os.fspath(path)!r}: the name must end in .csv or .parquet (a "
            "table) or .json (a Chrome trace). To write a .sampler file, use save()."
        )


def _write_text(pieces: Iterable[str], path: str | os.PathLike[str]) -> None:
    with replacing(path) as file:
        file.writelines(map(csv.utf8, pieces))


def _write_parquet(rec: Source, frame: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise LibraryError(
            "Writing Parquet needs pyarrow: pip install 'gpu-sampler[parquet]'. Or use .csv."
        ) from None

    def convertible(column: pd.Series[Any]) -> pd.Series[Any]:
        if column.dtype.kind == "O":
            try:
                pyarrow.array(column)
            except (ValueError, TypeError, OverflowError):  # of mixed types, or not Unicode
                column = column.astype(object).map(
                    lambda v: csv.utf8(v).decode(), na_action="ignore"
                )
        return column

    columns = {csv.utf8(name).decode(): convertible(column) for name, column in frame.items()}
    table = pyarrow.Table.from_pandas(pd.DataFrame(columns, copy=False), preserve_index=False)
    findings = json.dumps([vars(finding) for finding in rec.findings])
    table = table.replace_schema_metadata({**table.schema.metadata, "sampler.findings": findings})
    with replacing(path) as file:
        pyarrow.parquet.write_table(table, file)
