"""What to do on a machine where kernel records do not arrive while counters are sampled."""

from __future__ import annotations

import os
from dataclasses import dataclass

from sampler.errors import UsageError
from sampler.model.findings import Finding

ORDER_VARIABLE = "SAMPLER_ENABLE_ORDER"
SAMPLING_FIRST, TRACING_FIRST = ORDERS = ("sampling-first", "tracing-first")


@dataclass
class _Experience:
    order: str = SAMPLING_FIRST
    wants_events: bool = False


_experience = _Experience()


def enable_order() -> str:
    order = os.environ.get(ORDER_VARIABLE) or _experience.order
    if order not in ORDERS:
        raise UsageError(f"{ORDER_VARIABLE} is {order!r}. Use {' or '.join(ORDERS)}, or unset it.")
    return order


def wants_events() -> bool:
    """Whether regions should also be timed by CUDA events."""
    return _experience.wants_events


def note_kernel_records() -> None:
    _experience.wants_events = False


def note_missing_kernel_records(order: str, had_events: bool) -> Finding:
    _experience.order = TRACING_FIRST if order == SAMPLING_FIRST else SAMPLING_FIRST
    _experience.wants_events = True
    message = (
        f"Kernels were launched, but CUPTI delivered no record of them with the order {order}. "
        f"{'Regions here are timed by CUDA events, which include launch gaps. ' * had_events}"
        f"The next recording in this process uses {enable_order()}, and also times regions by "
        f"CUDA events. Set {ORDER_VARIABLE} to fix the order, or pass metrics=[] for times alone."
    )
    return Finding("no_kernel_records", message)
