from datetime import timedelta

import pandas as pd
import pytest

from sampler.errors import UsageError
from sampler.units import format_bytes, format_duration, parse_bytes, parse_duration


@pytest.mark.parametrize(
    "value", ["10us", "10 µs", "10μs", " 0.01 ms ", "1e-5s", timedelta(microseconds=10)]
)
def test_spellings_of_a_duration(value):
    assert parse_duration(value) == 10_000


def test_nanoseconds_survive():
    assert parse_duration(pd.Timedelta(1500, "ns")) == parse_duration("1.5us") == 1500


@pytest.mark.parametrize("value", [10, "10"])
def test_a_bare_number_is_refused_with_the_spelling(value):
    with pytest.raises(UsageError, match='"10us"'):
        parse_duration(value)


@pytest.mark.parametrize("value", ["", "fast", "-1ms", "1 m", "1e30s", None, timedelta(-1)])
def test_what_is_no_duration_is_refused(value):
    with pytest.raises(UsageError, match="duration"):
        parse_duration(value)


def test_sizes():
    sizes = [parse_bytes(value) for value in ("256MiB", "1.5 GB", "4kib", 4096, "7")]
    assert sizes == [256 << 20, 1_500_000_000, 4096, 4096, 7]
    for wrong in ("1G", -1, True, "many"):
        with pytest.raises(UsageError, match="256MiB"):
            parse_bytes(wrong)


def test_formats_have_three_digits():
    durations = [format_duration(ns) for ns in (0, 999, 999_600, 12_340, 7200e9, float("nan"))]
    assert durations == ["0 ns", "999 ns", "1 ms", "12.3 µs", "7200 s", "n/a"]
    assert format_bytes(2**30) == "1.07 GB"
