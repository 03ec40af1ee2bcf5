"""One way to compute a portable metric from NVIDIA's counters, and the formulas for it."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Values: TypeAlias = "NDArray[np.float64]"


class Inputs(NamedTuple):
    counters: tuple[Values, ...]  # in the spelling's order
    seconds: Values  # each sample's own length
    dram_peak: float  # bytes per second


class Quotient(NamedTuple):
    """Two amounts. Kept apart, they give the right ratio over any run of samples."""

    numerator: Values
    denominator: Values


Formula: TypeAlias = "Callable[[Inputs], Values | Quotient]"


def total(inputs: Inputs) -> Values:
    first, *others = inputs.counters
    return sum(others, first)


def from_per_second(inputs: Inputs) -> Values:
    return total(inputs) * inputs.seconds


def from_dram_pct(inputs: Inputs) -> Values:
    return from_per_second(inputs) * inputs.dram_peak / 100


def over_dram_peak(inputs: Inputs) -> Values:
    return total(inputs) / (inputs.seconds * inputs.dram_peak)


def over_elapsed(inputs: Inputs) -> Values:
    count, elapsed = inputs.counters
    return count / elapsed


def per_active_over_elapsed(inputs: Inputs) -> Values:
    per_active_cycle, active, elapsed = inputs.counters
    return weigh(per_active_cycle, active) / elapsed


def quotient_of_rates(inputs: Inputs) -> Quotient:
    above, below = inputs.counters
    return Quotient(above * inputs.seconds, below * inputs.seconds)


def weighted(inputs: Inputs) -> Quotient:
    ratio, weight = inputs.counters
    return Quotient(weigh(ratio, weight), weight)


def weigh(ratio: Values, weight: Values) -> Values:
    """Recover a ratio's numerator. It is 0, not missing, where the ratio was 0/0."""
    product = ratio * weight
    product[weight == 0] = 0.0
    return product


@dataclass(frozen=True)
class Spelling:
    """The metric is `scale` times what `formula` makes of `counters`."""

    counters: tuple[str, ...]
    formula: Formula = total
    scale: float = 1.0
    step: float = 0.0
    stand_in: str | None = None
    chips: str = ".*"  # a pattern for the chips on which this is right
    live: bool = True  # False if it only serves series that another tool chose
    last_resort: bool = False  # planned only if the library has no other, never to make room

    @property
    def needs_dram_peak(self) -> bool:
        return self.formula in (from_dram_pct, over_dram_peak)

    @property
    def needs_dramc_scale(self) -> bool:
        return re.match(r"dramc__\w*throughput", self.counters[0]) is not None

    def suits(self, chip: str) -> bool:
        return re.fullmatch(self.chips, chip) is not None
