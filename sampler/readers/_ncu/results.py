"""One profiled launch as plain data, whichever kind of file it came from."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Times = NDArray[np.int64]
Values = NDArray[np.float64]

SAMPLED_PREFIX = re.compile(r"pmsampling:(?:(?:\w+\.)?Triage\w*\.)?|(?:\w+\.)?Triage\w*\.")
# The sampled metrics, and those that say when and how they were sampled.
SERIES_NAME = re.compile(rf"{SAMPLED_PREFIX.pattern}|profiler__(?:pmsampler|timestamp_workload)_")


def is_series(name: str) -> bool:
    """Whether a metric matters for its instances. The plain value of such a metric is a dummy."""
    return SERIES_NAME.match(name) is not None


class Series(NamedTuple):
    times: Times  # the correlation ids: timestamps in ns, or the numbers of pass groups
    values: Values


@dataclass(frozen=True)
class Result:
    name: str
    full_name: str
    mangled_name: str
    workload: str = "kernel"  # or "range", "graph", "cmdlist"
    values: dict[str, float | str] = field(default_factory=dict)  # kernel-level, in base units
    units: dict[str, str] = field(default_factory=dict)
    series: dict[str, Series] = field(default_factory=dict)  # by the report's names, with prefix
    groups: dict[int, list[str]] = field(default_factory=dict)  # the series of each pass group
    ranges: tuple[str, ...] = ()  # the NVTX ranges open at the launch, outermost first

    def number(self, *names: str) -> float:
        """The first of these kernel-level values that the result has, or NaN."""
        for name in names:
            value = self.values.get(name)
            if isinstance(value, (int, float)) and math.isfinite(value):
                return float(value)
        return math.nan

    def of_group(self, name: str, group: int | None) -> float:
        """A setting or count that is stated per pass group, or NaN."""
        series = self.series.get(name)
        if series is None or group is None or group not in series.times:
            return math.nan
        return float(series.values[series.times == group][0])

    @property
    def duration_ns(self) -> int | None:
        duration = self.number("gpu__time_duration.sum")
        return round(duration) if 1 <= duration < 2**53 else None
