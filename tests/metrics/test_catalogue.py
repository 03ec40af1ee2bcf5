import pytest

from sampler.metrics.catalogue import describe
from sampler.metrics.portable import PCT, PORTABLE


@pytest.mark.parametrize(
    ("name", "kind", "domain", "unit"),
    [
        ("sm__cycles_active.avg", "amount", "sm", "cycles"),
        ("dram__bytes_read.sum", "amount", "dram", "bytes"),
        ("dram__bytes_read.sum.per_second", "rate", "dram", "bytes/s"),
        ("sm__cycles_active.avg.per_second", "rate", "sm", "cycles/s"),
        (f"lts__throughput{PCT}", "rate", "cache", "%"),
        (f"gpu__dram_throughput{PCT}", "rate", "dram", "%"),
        ("sm__inst_executed.avg.per_cycle_elapsed", "rate", "sm", "instructions/cycle"),
        ("sm__inst_executed.avg.per_cycle_active", "ratio", "sm", "instructions/cycle"),
        ("sm__warps_active.avg.pct_of_peak_sustained_active", "ratio", "sm", "%"),
        ("l1tex__t_sector_hit_rate.pct", "ratio", "sm", "%"),
        ("lts__t_sector_hit_rate.ratio", "ratio", "cache", ""),
        ("lts__t_sector_hit_rate.max_rate", "level", "time", ""),
        ("gpc__cycles_elapsed.max.per_second", "level", "time", "Hz"),
        ("dram__cycles_elapsed.avg", "amount", "time", "cycles"),
        ("gpu__time_duration.sum", "amount", "time", "ns"),
        ("gpu__time_start.sum", "level", "time", ""),
        ("dram__bytes.sum.peak_sustained", "level", "time", ""),
        ("dram__bytes.sum.peak_sustained_elapsed", "amount", "time", "bytes"),
        ("dram__bytes.sum.peak_sustained_elapsed.per_second", "level", "time", "bytes/s"),
        ("gr__ctas_launched.sum", "amount", "sm", "blocks"),
        ("nvlrx__bytes.sum", "amount", "link", "bytes"),
        ("SM_A.TriageCompute.sm__cycles_active.avg", "amount", "sm", "cycles"),
        ("future__widgets.sum", "amount", "cache", ""),
        ("dram_other_bytes", "amount", "dram", "bytes"),
        ("sm_busy_pct", "rate", "sm", "%"),
        ("l1_hit_pct", "ratio", "cache", "%"),
        ("sys_clock_hz", "level", "time", "Hz"),
        ("link_bytes_per_second", "rate", "cache", "bytes/s"),
        ("temperature", "level", "time", ""),
        ("", "level", "time", ""),
    ],
)
def test_a_name_says_how_it_adds_up(name, kind, domain, unit):
    metric = describe(name)
    assert (metric.name, metric.kind, metric.domain, metric.unit) == (name, kind, domain, unit)


def test_extremes_are_marked_as_bounds_unless_every_unit_counts_alike():
    assert "upper bound" in describe("sm__cycles_active.max").stand_in
    assert "lower bound" in describe("sm__cycles_active.min.per_second").stand_in
    assert describe("sm__cycles_elapsed.max").stand_in is None


def test_only_realtime_block_counters_have_a_step():
    assert describe("gr__ctas_launched_queue_sync_realtime.sum").step == 32
    assert describe("sm__ctas_launched.sum").step == 0


@pytest.mark.parametrize("name", PORTABLE)
def test_portable_names_carry_their_unit(name):
    unit = {"pct": "%", "bytes": "bytes", "hz": "Hz", "launched": "blocks"}[name.split("_")[-1]]
    assert describe(name).unit == unit
