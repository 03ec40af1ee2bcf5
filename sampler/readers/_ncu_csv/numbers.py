"""Numbers and units as ncu prints them in any locale, and as spreadsheets save them again."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from functools import lru_cache

from sampler.readers._ncu_csv.rows import BadLine

MISSING = frozenset({"", "-", "n/a", "#n/a", "na", "nan", "-nan", "inf", "-inf", "no data", "null"})

_SPACERS = " '\u00a0\u2009\u202f\u2019"


def _pattern(decimal: str, grouping: str) -> re.Pattern[str]:
    marks = f"[{grouping}{_SPACERS}]"
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:{marks}\d{{3}})+|[1-9]\d?(?:{marks}\d\d)+{marks}\d{{3}})"
    fraction = rf"[{decimal}]\d+"
    return re.compile(
        rf"[-+\u2212]?(?:{whole}(?:{fraction})?|{fraction})(?:[eE][-+]?\d{{1,3}})?", re.ASCII
    )


_NUMBER = {".": _pattern(".", ","), ",": _pattern(",", ".")}
_TO_PYTHON = {
    decimal: str.maketrans({**dict.fromkeys(grouping + _SPACERS), decimal: ".", "\u2212": "-"})
    for decimal, grouping in (".,", ",.")
}

_PREFIX_POWER = {"": 0, "k": 3, "K": 3, "M": 6, "G": 9, "T": 12, "P": 15}
_SECOND_POWER = {"n": -9, "u": -6, "µ": -6, "μ": -6, "m": -3, "": 0}
_SCALED = re.compile(r"([kKMGTP]?)(byte|hz|Hz)s?")
_TIME = re.compile(r"([nuµμm]?)s(?:econd)?")


@lru_cache(maxsize=16384)
def parse(text: str, decimal: str, power: int = 0) -> float | None:
    """`text` times ten to `power`; NaN if it stands for no value, and None if it is no number."""
    if _NUMBER[decimal].fullmatch(text):
        digits, _, exponent = text.translate(_TO_PYTHON[decimal]).lower().partition("e")
        # In one step, so that 22.59 us is 22590 ns exactly.
        value = float(f"{digits}e{int(exponent or 0) + power}")
        return value if math.isfinite(value) else math.nan
    return math.nan if text.lower().removeprefix("(!)").strip() in MISSING else None


def decimal_mark(cells: Iterable[tuple[int, str]], delimiter: str) -> str:
    """The file's decimal mark, from those of its (line, text) numbers that only one mark fits."""
    witnesses: dict[str, tuple[int, str]] = {}
    ambiguous = None
    for line, text in cells:
        if "," not in text and "." not in text:
            continue
        fitting = [mark for mark, pattern in _NUMBER.items() if pattern.fullmatch(text)]
        if len(fitting) == 1:
            witnesses.setdefault(fitting[0], (line, text))
        # ncu never prints three decimals, and no spreadsheet has commas for both jobs.
        elif fitting and not (delimiter == "," and "," in text):
            ambiguous = ambiguous or (line, text)
    advice = "Load the CSV as ncu wrote it, or the .ncu-rep."
    if len(witnesses) > 1:
        (point_line, point), (comma_line, comma) = witnesses["."], witnesses[","]
        problem = (
            f"{comma!r} has a decimal comma, but {point!r} on line {point_line} has a decimal point"
        )
        raise BadLine(comma_line, f"{problem}, so the numbers are ambiguous. {advice}")
    if ambiguous and not witnesses:
        line, text = ambiguous
        problem = f"{text!r} is ambiguous: no other number shows whether its mark is decimal"
        raise BadLine(line, f"{problem} or groups digits. {advice}")
    return next(iter(witnesses), ".")


@lru_cache(maxsize=1024)
def base_unit(unit: str) -> tuple[str, int]:
    """The unit that a report stores such a value in, and the power of ten that converts to it."""
    above, slash, below = unit.partition("/")
    power = 0
    if scaled := _SCALED.fullmatch(above):
        above, power = scaled[2].lower(), _PREFIX_POWER[scaled[1]]
    elif time := _TIME.fullmatch(above):
        above, power = "ns", _SECOND_POWER[time[1]] + 9
    if scaled := _SCALED.fullmatch(below):
        # ncu prints 6530 %/byte as 6.53 %/Kbyte, which is not what the unit says.
        below, power = scaled[2], power + _PREFIX_POWER[scaled[1]]
    elif time := _TIME.fullmatch(below):
        below, power = "s", power - _SECOND_POWER[time[1]]
    unit = above + slash + below
    return ("hz" if unit == "cycle/s" else unit), power
