"""Rows of either layout, gathered into launches whose values are still text."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from sampler.readers._ncu_csv.labels import as_ncu_spells, metric_name
from sampler.readers._ncu_csv.numbers import base_unit
from sampler.readers._ncu_csv.rows import BadLine, Header, Row

# The user interface's export has units in the titles, where the command's has a row of them.
_METRIC_TITLE = re.compile(r"([\w.:]{1,500}) *(?:\[([^]]*)\])?")


class Cell(NamedTuple):
    line: int
    text: str
    unit: str


@dataclass
class Launch:
    first_row: Row
    run: int  # files joined end to end each count their launches from 0
    cells: dict[str, Cell] = field(default_factory=dict)  # by metric
    seen: dict[tuple[str, str, str], str] = field(default_factory=dict)  # text, by printed place


def gather(rows: Iterable[Row]) -> list[Launch]:
    """The launches in the order they ran, however a spreadsheet has sorted the rows."""
    launches: list[Launch] = []
    latest: dict[tuple[str, ...], Launch] = {}
    units: dict[tuple[str, ...], list[str]] = {}
    run = 0
    for row in rows:
        header = row.header
        if not row.get("id"):
            # Blank rows look like rows of units, so a filled one wins.
            titles = tuple(header.titles)
            if any(map(str.strip, row.cells)) or titles not in units:
                units[titles] = [cell.strip() for cell in row.cells]
            continue
        key = (row.whole("id"), row.whole("process id"), row.get("host name"))
        launch = latest.get(key)
        if launch is None or not header.is_long or _begins_again(launch, row):
            earlier = launches[-1].first_row if launches else row
            run += earlier.header is not header and _id(row) <= _id(earlier)
            launch = latest[key] = Launch(row, run)
            launches.append(launch)
        if header.is_long:
            _add_metric(launch, row)
        else:
            launch.cells = _wide_cells(row, units.get(tuple(header.titles)))
    return sorted(launches, key=lambda launch: (launch.run, _id(launch.first_row)))


def _id(row: Row) -> int:
    return int(row.whole("id"))


def _place(row: Row) -> tuple[str, str, str]:
    printed = f"{row.get('metric name')}\n{row.get('metric unit')}"
    return row.get("section name"), row.get("body item label"), printed


def _begins_again(launch: Launch, row: Row) -> bool:
    """Whether a second run, under its own header, has reused this launch's ids."""
    first = launch.first_row
    if row.header is first.header:
        return False
    return row.get("kernel name") != first.get("kernel name") or (
        _place(row)[:2] == _place(first)[:2] and row.get("metric name") == first.get("metric name")
    )


def _add_metric(launch: Launch, row: Row) -> None:
    printed, unit, text = row.get("metric name"), row.get("metric unit"), row.get("metric value")
    if not printed:  # a rule's advice
        return
    place = _place(row)
    section, body_item, _ = place
    name = metric_name(printed, section, body_item, base_unit(unit)[0])
    if launch.seen.setdefault(place, text) != text and " " not in name:
        raise BadLine(
            row.line,
            f"launch {row.get('id')} already has another value for {printed[:80]!r}. "
            "If this is several exports in one file, keep the header of each.",
        )
    launch.cells.setdefault(name, Cell(row.line, text, unit))


def _wide_cells(row: Row, units: list[str] | None) -> dict[str, Cell]:
    columns = _metric_columns(row.header)
    if units is None and not any(unit for _, _, unit in columns):
        raise BadLine(
            row.line,
            "no row of units comes before this launch, so its numbers have no scale. "
            "Keep the row under the header, or export again.",
        )
    return {
        name: Cell(row.line, row.cells[index].strip(), unit or (units[index] if units else ""))
        for index, name, unit in columns
    }


@lru_cache(maxsize=1)
def _metric_columns(header: Header) -> list[tuple[int, str, str]]:
    matches = map(_METRIC_TITLE.fullmatch, header.titles)
    return [
        (index, as_ncu_spells(match[1]), match[2] or "")
        for index, match in enumerate(matches)
        if match and "_" in match[1]
    ]
