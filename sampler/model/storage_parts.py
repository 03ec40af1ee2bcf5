"""Joining the parts of a recording, a column at a time, wherever their arrays are kept."""

from __future__ import annotations

from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sampler.errors import UsageError
from sampler.model.storage_columns import CODED, Layout, label_key, missing_value
from sampler.model.storage_manifest import StoredTable

Fetch = Callable[[int, "np.dtype[Any]", int], NDArray[Any]]  # (place, dtype, rows) -> the array


class Numbering:
    """Numbers labels across parts, so that each part need only carry the labels that are new."""

    def __init__(self) -> None:
        self._codes: defaultdict[tuple[str, Any], dict[str | bytes, int]] = defaultdict(dict)
        self._dtypes: dict[tuple[str, Any], str] = {}

    def renumber(self, name: str, table: StoredTable) -> StoredTable:
        """Changes nothing here: call `accept` with the result once it is safely stored."""
        layouts, columns = [], []
        for position, layout in enumerate(table.layouts):
            (column,) = table.pieces(position)
            before = self._dtypes.get((name, layout.name), layout.dtype)
            if table.rows and before != layout.dtype:
                raise UsageError(
                    f"Column {layout.name!r} of {name} was {before} and is now {layout.dtype}. "
                    "Give every part the same dtypes."
                )
            if layout.dtype in CODED:
                known = self._codes[name, layout.name]
                new: list[Any] = []
                codes = []
                for label in layout.labels if table.rows else ():
                    codes.append(known.get(label_key(label), len(known) + len(new)))
                    if codes[-1] >= len(known):
                        new.append(label)
                column = np.array([*codes, -1], layout.stored)[column]
                layout = replace(layout, labels=new)
            layouts.append(layout)
            columns.append(column)
        return StoredTable(table.rows, layouts, lambda position: [columns[position]])

    def accept(self, name: str, table: StoredTable) -> None:
        for layout in table.layouts if table.rows else ():
            self._dtypes[name, layout.name] = layout.dtype
            known = self._codes[name, layout.name]
            for label in layout.labels:
                known[label_key(label)] = len(known)


@dataclass
class _Column:
    layout: Layout
    labels: list[Any] = field(default_factory=list)
    # By part, and -1 where the part lacks the column. Eight bytes each keeps memory flat.
    places: array[int] = field(default_factory=lambda: array("q"))


class JoinedTable:
    """Remembers where each part's columns are, and gives them back as one table."""

    def __init__(self, fetch: Fetch, last_wins: str | None = None) -> None:
        self._fetch = fetch
        self._last_wins = last_wins  # of the rows that agree in this column, keep the last
        self._rows = array("q")
        self._columns: dict[Any, _Column] = {}

    def add(self, rows: int, layouts: Sequence[Layout], places: Sequence[int]) -> None:
        for layout, place in zip(layouts, places, strict=True):
            column = self._columns.setdefault(layout.name, _Column(layout))
            if not rows:
                continue
            if column.places and layout.dtype != column.layout.dtype:
                raise ValueError(f"column {layout.name!r} changes its dtype")
            if not column.labels:  # a part with no labels does not know their dtype
                column.layout = layout
            column.labels.extend(layout.labels)
            column.places.extend([-1] * (len(self._rows) - len(column.places)) + [place])
        if rows:
            self._rows.append(rows)

    def joined(self) -> StoredTable:
        columns = list(self._columns.values())
        plans = [self._plan(column) for column in columns]
        superseded = self._superseded()

        def pieces(position: int) -> Iterator[NDArray[Any]]:
            layout, recode = plans[position]
            for part, piece in enumerate(self._pieces(columns[position], layout)):
                kept = np.delete(piece, superseded[part]) if part in superseded else piece
                yield kept if recode is None else recode[kept]

        rows = sum(self._rows) - sum(map(len, superseded.values()))
        return StoredTable(rows, [layout for layout, _ in plans], pieces)

    def _plan(self, column: _Column) -> tuple[Layout, NDArray[Any] | None]:
        """The joined layout, and the new code for each old one if the labels were sorted."""
        layout, labels = replace(column.layout, labels=column.labels), column.labels
        has_gaps = len(column.places) < len(self._rows) or -1 in column.places
        if has_gaps and missing_value(layout) is None:
            return replace(layout, dtype="float64"), None
        if not labels or layout.ordered or not all(isinstance(label, str) for label in labels):
            return layout, None
        order = sorted(range(len(labels)), key=labels.__getitem__)
        recode = np.append(np.argsort(order), -1).astype(layout.stored)
        return replace(layout, labels=[labels[code] for code in order]), recode

    def _pieces(self, column: _Column, joined: Layout) -> Iterator[NDArray[Any]]:
        for part, rows in enumerate(self._rows):
            if part < len(column.places) and column.places[part] >= 0:
                piece = self._fetch(column.places[part], column.layout.stored, rows)
                yield piece.astype(joined.stored, copy=False)
            else:
                yield np.repeat(np.asarray(missing_value(joined)), rows)

    def _superseded(self) -> dict[int, NDArray[np.intp]]:
        """By part, the rows that a later row replaces."""
        if self._last_wins not in self._columns:
            return {}
        column = self._columns[self._last_wins]
        # Ids rise, so only one that is no greater than an earlier part's can be a repeat.
        last_part_of: dict[int, int] = {}
        greatest = -np.inf
        for part, ids in enumerate(self._pieces(column, column.layout)):
            last_part_of.update(dict.fromkeys(ids[ids <= greatest].tolist(), part))
            greatest = max(greatest, ids.max())
        late_ids = np.array([*sorted(last_part_of), np.iinfo(np.int64).max])
        late_parts = np.array([last_part_of.get(late, -1) for late in late_ids.tolist()])
        superseded = {}
        for part, ids in enumerate(self._pieces(column, column.layout)):
            stale = np.ones(len(ids), bool)
            stale[len(ids) - 1 - np.unique(ids[::-1], return_index=True)[1]] = False
            nearest = np.searchsorted(late_ids, ids)
            stale |= (late_ids[nearest] == ids) & (late_parts[nearest] > part)
            if stale.any():
                superseded[part] = np.flatnonzero(stale)
        return superseded
