"""One chip's metrics, as NVIDIA's host library knows them."""

from __future__ import annotations

from collections.abc import Iterable
from difflib import get_close_matches
from functools import cached_property

from sampler import _native
from sampler.metrics.catalogue import parse
from sampler.metrics.portable import PCT, PORTABLE

# By CUPTI's metric type (counter, ratio, throughput): the suffix that people usually want.
_USUAL_SUFFIX = (".sum", ".pct", PCT)


class Chip:
    """Asks the library each question once."""

    def __init__(self, host: _native.MetricHost, name: str) -> None:
        self.name = name
        self._host = host
        self._passes: dict[tuple[str, ...], int | None] = {}

    @cached_property
    def _type_of_base(self) -> dict[str, int]:
        types = range(len(_USUAL_SUFFIX))
        return {base: each for each in types for base in self._host.base_metrics(each)}

    def names(self) -> list[str]:
        """Each base metric with its usual suffix, less those repeated inside a triage group."""
        bases = self._type_of_base
        return [
            base + _USUAL_SUFFIX[bases[base]]
            for base in sorted(bases, key=lambda base: ("." in base, base))
            if "." not in base or base.rpartition(".")[2] not in bases
        ]

    def has(self, counter: str) -> bool:
        parts = parse(counter)
        return parts is not None and parts.suffix in self._suffixes(parts.base)

    def description(self, counter: str) -> str:
        return self._host.properties(counter)[0]

    def passes(self, counters: Iterable[str]) -> int | None:
        """How many passes these need together, or None if the library rejects them."""
        key = tuple(sorted(set(counters)))
        if key not in self._passes:
            try:
                self._passes[key] = self._host.passes(list(key))
            except _native.CuptiError:
                self._passes[key] = None
        return self._passes[key]

    def suggest(self, name: str) -> list[str]:
        """Names that someone who wrote `name` may have meant, best first."""
        name = name.strip().removeprefix("pmsampling:")[:200]
        parts = parse(name) or parse(name.lower())
        if parts is None and "__" not in name:
            word = name.lower()
            holding = [each for each in PORTABLE if word and word in each]
            close = holding[:4] or get_close_matches(word, PORTABLE, n=2, cutoff=0.65)
            if close:
                return close
        base = parts.base if parts else name.partition(".")[0]
        suffix = name[len(base) :].lower()
        if base not in self._type_of_base:
            bases = get_close_matches(base, self._type_of_base, cutoff=0.75)
            return [self._complete(each, suffix)[0] for each in bases]
        return self._complete(base, suffix)

    def _complete(self, base: str, suffix: str) -> list[str]:
        offered = self._suffixes(base)
        if suffix in offered:
            return [base + suffix]
        usual = [each for each in (".sum", ".avg", ".pct", ".ratio", PCT) if each in offered]
        close = get_close_matches(suffix, offered, cutoff=0.5)
        return [base + each for each in close or usual or offered[:3]]

    def _suffixes(self, base: str) -> list[str]:
        if base not in self._type_of_base:
            return []
        metric_type = self._type_of_base[base]
        # CUPTI 12 rejects a name without a suffix.
        return self._host.sub_metrics(metric_type, base + _USUAL_SUFFIX[metric_type])
