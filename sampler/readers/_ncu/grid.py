"""Putting the passes of one launch on one grid, from 0 at its start, with their totals kept.

Every pass is a different replay, and the launch's duration comes from yet another. So each pass's
window is fitted to the duration. Amounts keep their sum and everything else keeps its value,
which leaves a percentage what it was in its own replay, and never above its peak.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from sampler.model.metric import Kind, Metric
from sampler.readers._ncu.passes import Span
from sampler.readers._ncu.results import Times, Values

_SAME_INTERVAL = 1.1


@dataclass(frozen=True)
class Track:
    """The columns of one pass. Its first and last sample may reach outside the launch."""

    edges: Times
    columns: dict[str, Values]
    has_sm_activity: bool

    @property
    def interval_ns(self) -> float:
        return float(np.median(np.diff(self.edges)))

    def seen_ns(self, name: str, duration_ns: int) -> int:
        inside = np.diff(self.edges.clip(0, duration_ns))
        return int(inside[~np.isnan(self.columns[name])].sum())


def fitted(edges: Times, window: Span, duration_ns: int) -> Times:
    """Move `edges` so that `window` runs from 0 to `duration_ns`, with no sample lost."""
    start, end = window
    moved = np.round((edges - start) * (duration_ns / (end - start))).astype(np.int64)
    moved[1:] = np.maximum(moved[1:], 1)
    moved[:-1] = np.minimum(moved[:-1], duration_ns - 1)
    steps = np.arange(len(moved))
    return np.maximum.accumulate(moved - steps) + steps


def common_edges(tracks: list[Track]) -> Times:
    """The finest pass's own samples, continued by the other passes' where it has none."""
    finest = min(track.interval_ns for track in tracks)

    def rank(track: Track) -> tuple[float, bool]:
        return max(track.interval_ns, finest * _SAME_INTERVAL), not track.has_sm_activity

    first, *others = sorted(tracks, key=rank)
    edges = first.edges
    for track in others:
        before, after = track.edges[track.edges < edges[0]], track.edges[track.edges > edges[-1]]
        edges = np.concatenate([before, edges, after])
    return edges


def trimmed(edges: Times, duration_ns: int) -> Times:
    """Only the cells that overlap the launch."""
    first = max(int(np.searchsorted(edges, 0, "right")) - 1, 0)
    return edges[first : int(np.searchsorted(edges, duration_ns)) + 1]


class Regridder:
    """Moves columns from a pass's own samples to the cells of the grid."""

    def __init__(self, source: Times, target: Times, duration_ns: int) -> None:
        self._source_lengths, self._target_lengths = np.diff(source), np.diff(target)
        # What a sample counted, it counted during the launch: nothing else of ours was running.
        own, cells = source.clip(0, duration_ns), target.clip(0, duration_ns)
        self._inside = np.diff(own)
        cuts = np.union1d(own, cells)
        rows = np.searchsorted(own, cuts[:-1], "right") - 1
        self._cell = np.searchsorted(cells, cuts[:-1], "right") - 1
        self._sampled = (rows >= 0) & (rows < len(self._inside))
        self._row = rows.clip(0, len(self._inside) - 1)
        self._piece = np.diff(cuts)
        self._cell_inside = np.diff(cells)
        self._is_own_grid = np.array_equal(source, target[: len(source)])

    def __call__(self, values: Values, metric: Metric) -> Values:
        if self._is_own_grid:
            return np.append(values, np.full(len(self._target_lengths) - len(values), np.nan))
        with np.errstate(invalid="ignore", divide="ignore"):
            if metric.kind is Kind.AMOUNT:
                return self._summed(values / self._inside)
            if metric.kind is not Kind.RATE:
                return self._summed(values) / self._cell_inside
            during_launch = values * self._source_lengths / self._inside
            if metric.unit == "%":
                # More than the peak in the part inside must have happened outside.
                during_launch = np.minimum(during_launch, np.maximum(values, 100.0))
            return self._summed(during_launch) / self._target_lengths

    def _summed(self, per_ns: Values) -> Values:
        pieces = np.where(self._sampled, per_ns[self._row] * self._piece, np.nan)
        sums = np.bincount(self._cell, pieces, minlength=len(self._target_lengths))
        return sums.astype(np.float64)
