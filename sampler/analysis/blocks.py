"""Shares the blocks that were counted in shared samples by the launches' grids, not by time."""

from __future__ import annotations

import numpy as np

from sampler.analysis.intervals import Floats, Intervals, Mask, divide, sum_by
from sampler.analysis.layout import Layout

_LEAST_BYTES_PER_BLOCK = 32  # one for each thread of a warp


class Blocks:
    """A *chain* is the launches that shared samples link. Each chain keeps what was counted in it.

    The grids only divide that count. So a launch alone in its samples reads the counter itself,
    and blocks that no grid explains, or that were never counted, still show.
    """

    def __init__(self, layout: Layout, counted: Floats, has_transfer: Mask) -> None:
        self._layout, self._counted = layout, counted
        span, size = layout.launches.span, layout.cells.size
        depth = span.depth(size)
        self._shared = (depth > 1) | (has_transfer & (depth > 0))
        continues = Intervals(span.starts, np.maximum(span.ends - 1, span.starts)).depth(size) > 0
        self._cell_chain = np.append(0, np.cumsum(~continues[:-1]))
        self._chain = self._cell_chain[np.minimum(span.starts, size - 1)]
        self._own = layout.launches.total(counted * ~self._shared)
        self._lacking = np.maximum(layout.grids - self._own, 0)

    def to_transfers(self, by_time: Floats, can_launch: Mask) -> Floats:
        """Per pair of transfer and cell. Beside kernels, no more than their grids leave over."""
        transfers, size = self._layout.transfers, len(self._counted)
        cell, pool = transfers.cell, self._counted * self._shared
        most = np.ceil(transfers.bytes_in_cell() / _LEAST_BYTES_PER_BLOCK)
        asked = np.fmin(most, pool[cell]) * can_launch
        asked *= _part_met(pool, sum_by(cell, asked, size))[cell]
        spare, chain = self._spare(pool, self._needs(pool)), self._cell_chain[cell]
        asked *= _part_met(spare, sum_by(chain, asked, size))[chain]
        return np.where(self._shared[cell], asked, by_time)

    def to_launches(self, offered: Floats) -> Floats:
        """Per launch, its share of what the transfers left in each cell."""
        pool = offered * self._shared
        needs = self._needs(pool)
        room = self._layout.launches.total(pool) - needs
        met = _part_met(sum_by(self._cell_chain, pool, len(pool)), self._per_chain(needs))
        filled = _part_met(self._spare(pool, needs), self._per_chain(room))
        share: Floats = self._own + needs * met[self._chain] + room * filled[self._chain]
        return share

    def _needs(self, pool: Floats) -> Floats:
        return np.minimum(self._lacking, self._layout.launches.total(pool))

    def _per_chain(self, per_launch: Floats) -> Floats:
        return sum_by(self._chain, per_launch, len(self._counted))

    def _spare(self, pool: Floats, needs: Floats) -> Floats:
        return np.maximum(sum_by(self._cell_chain, pool, len(pool)) - self._per_chain(needs), 0)


def _part_met(supply: Floats, demand: Floats) -> Floats:
    return np.minimum(divide(supply, demand, 0), 1)
