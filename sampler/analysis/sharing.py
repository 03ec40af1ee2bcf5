"""Shares one metric's amounts among the work on one device, cell by cell."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from sampler.analysis.intervals import Floats, Mask, divide, sum_by
from sampler.analysis.layout import Layout
from sampler.model.metric import Domain, Kind, Metric


class Shares:
    """Every array is per cell. Anything but an amount is held as its value times ns."""

    def __init__(self, layout: Layout, metric: Metric, within: Metric | None = None) -> None:
        """`within` is the ratio of which this metric is a part, if it is read as one."""
        self.layout, self.metric = layout, metric
        # Capping one part of a ratio and not the other would change the ratio.
        self.peak = layout.peak(metric) if within is None else np.nan
        self._is_part = within is not None
        missing = missing_samples(layout, within or metric)
        values = layout.values(metric.name)
        if missing is not None:
            values = np.where(missing, 0, values)
        add_up = layout.per_cell if metric.kind is Kind.AMOUNT else layout.per_cell_over_time
        self.amount = add_up(values)
        self.seen = seen_part(layout, missing)

    @property
    def is_caused(self) -> bool:
        """Whether work causes the counts. Otherwise they follow time, whoever runs."""
        additive = self.metric.kind in (Kind.AMOUNT, Kind.RATE)
        return additive and self.metric.domain is not Domain.TIME

    @cached_property
    def per_ns(self) -> Floats:
        return self.amount / self.layout.cell_ns

    @cached_property
    def _transfer_busy_ns(self) -> Floats:
        return self.layout.transfers.busy_ns(self.metric)

    @property
    def _has_transfers(self) -> bool:
        return self.layout.work is not self.layout.kernels

    def _over_cells(self, per_pair: Floats | Mask) -> Floats:
        return sum_by(self.layout.transfers.cell, per_pair, len(self.amount))

    @cached_property
    def transfer_count(self) -> Floats | int:
        """How many transfers in each cell could have moved the metric."""
        return self._over_cells(self._transfer_busy_ns > 0) if self._has_transfers else 0

    @cached_property
    def to_each_transfer(self) -> Floats:
        """Per pair of transfer and cell."""
        layout, transfers = self.layout, self.layout.transfers
        busy_ns = self._over_cells(self._transfer_busy_ns) + layout.kernel_busy_ns
        part = divide(self._transfer_busy_ns, busy_ns[transfers.cell], 0)
        by_time = self.amount[transfers.cell] * part
        if not self._is_part:
            by_time = transfers.share(self.metric, by_time, layout.kernel_busy_ns > 0)
        return np.fmin(by_time, self.peak * self._transfer_busy_ns)

    @cached_property
    def _offered(self) -> Floats:
        """What the transfers leave."""
        if not self._has_transfers:
            return self.amount
        return self.amount - self._over_cells(self.to_each_transfer)

    @cached_property
    def to_kernels(self) -> Floats:
        """All that is on offer, up to the peak rate for as long as any kernel ran."""
        kernel_ns = self.layout.kernel_ns
        if not self.is_caused:
            return self.per_ns * kernel_ns
        if np.isnan(self.peak):
            return self._offered * (kernel_ns > 0)
        most = self.peak * kernel_ns
        return np.minimum(self._offered, most if self.seen is None else most * self.seen)

    @cached_property
    def left_over(self) -> Floats:
        return self._offered - self.to_kernels

    def surely_caused(self) -> Floats:
        """What the kernels of a cell caused at least, had they no other work beside them."""
        layout = self.layout
        # An excess shows that something else counted, which may have counted as much again.
        sure = self.to_kernels - (0 if np.isnan(self.peak) else self.left_over)
        if background := layout.background(self.metric):
            # Memory hums on under a kernel. An SM that runs a kernel has no idle counts.
            on_sms = self.metric.domain is Domain.SM
            sure -= background * (layout.idle_ns if on_sms else layout.cell_ns)
        if layout.verdict.untraced.size:
            sure[layout.near_untraced] = 0
        return np.maximum(sure, 0, out=sure)


def ratio_parts(layout: Layout, metric: Metric) -> tuple[Metric, Metric] | None:
    """A ratio's numerator and denominator, if both were sampled."""
    top, bottom = (
        layout.metrics.get(name or "") for name in (metric.numerator, metric.denominator)
    )
    return (top, bottom) if metric.kind is Kind.RATIO and top and bottom else None


def missing_samples(layout: Layout, metric: Metric) -> Mask | None:
    """A ratio is NaN where its parts are both 0, but it is missing only where they are."""
    masks = (layout.missing(part.name) for part in ratio_parts(layout, metric) or (metric,))
    found = [mask for mask in masks if mask is not None]
    return np.logical_or.reduce(found) if found else None


def seen_part(layout: Layout, missing: Mask | None) -> Floats | None:
    """The part of each cell's time that has values, or None if all of it has."""
    if missing is None:
        return None
    return layout.per_cell(layout.sample_ns * ~missing) / layout.cell_ns
