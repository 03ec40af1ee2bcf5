"""A quantity's value and bounds for each call of a selection, untraced work allowed for."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sampler.analysis.intervals import Floats
from sampler.analysis.tally import Tally, estimate
from sampler.bench.bounds import bounds_of
from sampler.limits.figure import KERNELS, TIME, TRACED
from sampler.limits.selection import Selection
from sampler.model.metric import Kind, Metric

HOST_KINDS = ("HtoD", "DtoH")


class PerCall(NamedTuple):
    value: Floats
    low: Floats
    high: Floats
    coverage: Floats


def per_call(selection: Selection, quantity: str) -> PerCall:
    if quantity not in TRACED:
        return _sampled(selection, selection.attribution.metrics[quantity])
    untraced, hidden = selection.untraced, 0.0
    if quantity == TIME:
        value = selection.groups.time_ns
        hidden = untraced.time_ns[0] if untraced else 0
    elif quantity == KERNELS:
        value = selection.per_call(selection.kernel_labels, np.ones(len(selection.kernel_labels)))
        hidden = np.inf if untraced else 0
    else:
        value = selection.per_call(selection.transfer_labels, transfer_weights(selection, quantity))
    return PerCall(value, value, value + hidden, np.ones(selection.size))


def transfer_weights(selection: Selection, quantity: str) -> Floats:
    """What each transfer of the recording adds to a quantity."""
    table = selection.data.transfers
    if quantity == "transfer_bytes":
        return table["bytes"].to_numpy(np.float64, na_value=0)
    if quantity == "host_transfers":
        return np.asarray(table["kind"].isin(HOST_KINDS), dtype=np.float64)
    return np.ones(len(table))


def _sampled(selection: Selection, metric: Metric) -> PerCall:
    attribution, time_ns = selection.joined, selection.groups.time_ns
    tallies = attribution.tallies(selection.groups, metric)
    value, _, coverage = estimate(metric, tallies, time_ns)
    longest_ns = time_ns
    if selection.untraced and metric.kind is not Kind.LEVEL:
        # Any part of the untraced work may belong to the selection.
        hidden = selection.attribution.tallies(selection.untraced, metric)
        tallies = [_widened(*pair) for pair in zip(tallies, hidden, strict=True)]
        longest_ns = time_ns + selection.untraced.time_ns[0]
    low, high = bounds_of(metric, tallies, time_ns, longest_ns)
    return PerCall(value, np.minimum(low, value), np.maximum(high, value), coverage)


def _widened(tally: Tally, hidden: Tally) -> Tally:
    return replace(tally, ceiling=tally.ceiling + max(hidden.ceiling[0], hidden.amount[0]))
