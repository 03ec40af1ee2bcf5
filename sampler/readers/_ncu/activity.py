"""Finding a kernel in a pass from what the counters did."""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np

from sampler.metrics.catalogue import describe
from sampler.model.metric import Domain, Kind
from sampler.readers._ncu.passes import Pass, Span
from sampler.readers._ncu.results import Times, Values

# Series that are above zero just while the SMs have work, the best first.
_SM_ACTIVITY = (
    r"sm__cycles_active\.",
    r"(tpc|sm|smsp)__(warps|ctas)_active(_realtime)?\.",
    r"(sm|smsp)__inst_executed(_realtime)?\.",
    r"sm__throughput\.",
)
_NEIGHBOURS = 2  # how many samples beside an edge show the level that it rises to
_STILL_RUNNING = 0.95  # of that level, in the last sample


@dataclass(frozen=True)
class Activity:
    edges: Times
    density: Values  # per sample: how busy, on any scale; 0 is idle

    def runs(self) -> tuple[Times, Times]:
        """The first row of each stretch of busy samples, and the row after its last."""
        changes = np.flatnonzero(np.diff(self.density > 0, prepend=False, append=False))
        return changes[::2], changes[1::2]

    def onset(self, row: int) -> int:
        """When in this sample work began, if it went on at the level of the next ones."""
        share = self.density[row] / self.density[row : row + _NEIGHBOURS + 1].max()
        return int(self.edges[row + 1]) - round(self._length(row) * float(share))

    def finish(self, row: int) -> int:
        return int(self.edges[row]) + max(round(self._length(row) * self._last_share(row)), 1)

    def is_last(self, row: int) -> bool:
        return row == len(self.density) - 1

    def outlasts_samples(self, row: int) -> bool:
        return self.is_last(row) and self._last_share(row) >= _STILL_RUNNING

    def widened(self, span: Span, reach_ns: int) -> Span:
        """`span`, grown to touch every busy sample that lies within `reach_ns` of it."""
        start, end = span
        begins, ends = self.edges[:-1], self.edges[1:]
        near = (self.density > 0) & (ends > start - reach_ns) & (begins < end + reach_ns)
        rows = np.flatnonzero(near).tolist()
        if rows and ends[rows[0]] <= start:
            start = max(min(self.onset(rows[0]), int(ends[rows[0]]) - 1), start - reach_ns)
        if rows and begins[rows[-1]] >= end:
            end = min(self.finish(rows[-1]), end + reach_ns)
        return start, end

    def likeliest(self, duration_ns: int | None) -> tuple[int, int]:
        """The first and last row of the work that best fills `duration_ns` without exceeding it."""
        firsts, afters = self.runs()
        starts, ends = self.edges[firsts], self.edges[afters]
        if duration_ns is None:
            best = int(np.argmax(ends - starts))
            return int(firsts[best]), int(afters[best]) - 1
        limits = starts + duration_ns
        lasts = np.searchsorted(starts, limits) - 1  # the last run that each candidate takes in
        busy_before = np.concatenate([[0], np.cumsum(ends - starts)])
        busy = busy_before[lasts + 1] - busy_before[:-1]
        excess = np.maximum(ends[lasts] - limits, 0)
        # Work that is still going on when sampling stops may fill all the rest.
        unseen = np.where(afters[lasts] == len(self.density), limits - ends[lasts], 0).clip(0)
        misfit = (duration_ns - (busy - excess) - unseen) + excess
        best = len(misfit) - 1 - int(np.argmin(misfit[::-1]))  # other work comes before a kernel
        return int(firsts[best]), int(afters[lasts[best]]) - 1

    def _length(self, row: int) -> int:
        return int(self.edges[row + 1] - self.edges[row])

    def _last_share(self, row: int) -> float:
        return float(self.density[row] / self.density[max(row - _NEIGHBOURS, 0) : row + 1].max())


def sm_activity(samples: Pass) -> Activity | None:
    for pattern in _SM_ACTIVITY:
        for name in sorted(samples.columns):
            if re.match(pattern, name) and (samples.columns[name] > 0).any():
                return _activity(samples, _density(samples, name))
    return None


def any_activity(samples: Pass) -> Activity | None:
    """Any counter that only work on the SMs can move. It may start late, and stop early."""
    densities = [
        _density(samples, name)
        for name, values in samples.columns.items()
        if describe(name).domain is Domain.SM and (values > 0).any()
    ]
    if not densities:
        return None
    return _activity(samples, np.sum([each / np.nanmax(each) for each in densities], axis=0))


def _density(samples: Pass, name: str) -> Values:
    values = samples.columns[name]
    return values / samples.lengths_ns if describe(name).kind is Kind.AMOUNT else values


def _activity(samples: Pass, density: Values) -> Activity | None:
    """A missing sample is not an idle one: it repeats the one before, or is cut off the end."""
    known = np.flatnonzero(~np.isnan(density))
    if not (density[known] > 0).any():
        return None
    rows = np.arange(known[0], known[-1] + 1)
    filled = density[known[np.searchsorted(known, rows, "right") - 1]]
    return Activity(samples.edges[known[0] : known[-1] + 2], filled)
