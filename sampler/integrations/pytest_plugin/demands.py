"""What a marker and a fixture's arguments ask of one measurement."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from sampler.errors import UsageError
from sampler.limits import spec
from sampler.limits.figure import TIME, TRACED
from sampler.metrics.planner import requested_names

RECORD_OPTIONS = ("metrics", "interval", "device", "memory_limit")


@dataclass(frozen=True)
class Demands:
    limits: spec.Limits
    tolerance_pct: dict[str, float]
    asked_metrics: tuple[str, ...] | None
    options: dict[str, Any]  # the rest of those for `record` or `bench`

    @property
    def judged_metrics(self) -> list[str]:
        quantities = [*(limit.quantity for limit in self.limits.each), *self.tolerance_pct]
        return [name for name in dict.fromkeys(quantities) if name not in TRACED]


def parse(given: Mapping[str, Any], option_names: Collection[str]) -> Demands:
    """Whatever is not an option has to be a limit."""
    rest = dict(given)
    tolerance = _tolerances(rest.pop("tolerance", {}))
    metrics = requested_names(rest.pop("metrics", None))
    options = {name: rest.pop(name) for name in option_names if name in rest}
    return Demands(spec.parse(rest), tolerance, metrics, options)


def _tolerances(given: object) -> dict[str, float]:
    by_quantity = given if isinstance(given, Mapping) else {TIME: given}
    for name in by_quantity:
        if not (isinstance(name, str) and spec.is_quantity(name)):
            raise UsageError(
                f"There can be no tolerance for {name!r}. Name {', '.join(TRACED)} or a metric."
            )
    return {name: spec.parse_percentage(text) for name, text in by_quantity.items()}
