"""The least and the most that a call's counter could be. Limits are judged on these too."""

from __future__ import annotations

import numpy as np

from sampler.analysis.intervals import Floats, divide
from sampler.analysis.tally import Tally
from sampler.model.metric import Kind, Metric


def bounds_of(
    metric: Metric, tallies: list[Tally], shortest_ns: Floats, longest_ns: Floats
) -> tuple[Floats, Floats]:
    """They allow for shared samples, the idle background and a counter's steps."""
    top, bottom = tallies[0], tallies[-1]
    if len(tallies) == 2:
        low = metric.scale * divide(top.floor, bottom.ceiling, 0)
        high = metric.scale * divide(top.ceiling, bottom.floor, np.inf)
    elif metric.kind is Kind.AMOUNT:
        low, high = top.floor, top.ceiling
    else:
        low, high = divide(top.floor, longest_ns), divide(top.ceiling, shortest_ns)
    if metric.step and metric.name != "blocks_launched":  # whose tally already has its steps
        error = metric.step if metric.kind is Kind.AMOUNT else metric.step / 2
        low, high = low - error, high + error
    return np.maximum(low, 0), np.minimum(high, greatest(metric))


def greatest(metric: Metric) -> float:
    return 100.0 if metric.unit == "%" else np.inf
