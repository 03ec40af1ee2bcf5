import numpy as np
import pytest
from numpy.testing import assert_allclose

from sampler import MetricError
from sampler.metrics.derive import derive
from sampler.metrics.portable import PCT
from sampler.model.data import Device

HIT_RATE = "lts__average_t_sector_hit_rate_realtime.pct"
OCCUPANCY = {f"sm__warps_active{PCT}": [0, 10, 80], f"sm__cycles_active{PCT}": [0, 50, 100]}


def run(counters, wanted=None, chip="GA102", peak=1e12, durations=(1000, 1000, 3000), **options):
    device = Device(0, chip=chip, peaks={"dram_read_bytes": peak} if peak else {})
    arrays = {name: np.array(values) for name, values in counters.items()}
    return derive(arrays, np.array(durations), device, wanted, **options)


def overall(derived, name):
    metric, columns = derived.metrics[name], derived.columns
    return metric.scale * columns[metric.numerator].sum() / columns[metric.denominator].sum()


def test_occupancy_is_over_active_cycles():
    derived = run(OCCUPANCY, ["occupancy_pct"])
    assert_allclose(derived.columns["occupancy_pct"], [np.nan, 20, 80])
    assert overall(derived, "occupancy_pct") == pytest.approx(100 * (10 + 240) / (50 + 300))
    assert [name for name, each in derived.metrics.items() if not each.hidden] == ["occupancy_pct"]


def test_hit_rate_is_weighted_by_traffic_and_idle_samples_are_not_missing():
    derived = run({HIT_RATE: [np.nan, 100, 0], "lts__t_sectors.sum": [0, 90, 10]})
    assert overall(derived, "l2_hit_pct") == pytest.approx(90)
    assert derived.metrics["l2_hit_pct"].stand_in is None


def test_hit_rate_scale_follows_the_chip():
    doubled = run({HIT_RATE: [0, 25, 50]}, chip="GB100")
    assert_allclose(doubled.columns["l2_hit_pct"], [0, 50, 100])
    assert_allclose(doubled.columns[HIT_RATE], [0, 25, 50])
    assert "half scale" in doubled.metrics["l2_hit_pct"].stand_in
    assert "l2_hit_pct" not in run({HIT_RATE: [0, 25, 50]}, chip="").columns


def test_a_per_active_cycle_counter_is_weighted_by_active_cycles():
    ipc = "sm__inst_executed.avg.per_cycle_active"
    derived = run({ipc: [np.nan, 4, 1], "sm__cycles_active.avg": [0, 100, 300]}, [ipc])
    assert overall(derived, ipc) == pytest.approx(700 / 400)


@pytest.mark.parametrize(
    ("counter", "expected"),
    [
        ("dram__bytes_read.sum", [0, 1e9, 2e9]),
        ("dram__sectors_op_read.sum.per_second", [0, 32e3, 192e3]),
    ],
)
def test_bytes_use_each_samples_own_length(counter, expected):
    assert_allclose(run({counter: [0, 1e9, 2e9]}).columns["dram_read_bytes"], expected)


def test_bytes_from_a_percentage_need_the_peak_and_are_marked():
    counters = {f"dram__read_throughput{PCT}": [0, 50, 100]}
    derived = run(counters)
    assert_allclose(derived.columns["dram_read_bytes"], [0, 5e5, 3e6])
    assert derived.metrics["dram_read_bytes"].stand_in
    assert "dram_read_bytes" not in run(counters, peak=None).columns


def test_dram_pct_from_bytes_on_turing():
    counters = {"dram__bytes_read.sum": [0, 2e5, 3e6], "dram__bytes_write.sum": [0, 3e5, 0]}
    assert_allclose(run(counters, chip="TU104").columns["dram_pct"], [0, 50, 100])


def test_dramc_is_used_only_once_its_scale_is_verified():
    counters = {f"dramc__throughput{PCT}": [1, 2, 3], f"dramc__read_throughput{PCT}": [1, 2, 3]}
    assert list(run(counters).columns) == list(counters)
    assert {"dram_pct", "dram_read_bytes"} < set(run(counters, dramc_verified=True).columns)


def test_blocks_add_both_queues_and_keep_their_step():
    queue = "gr__ctas_launched_queue_{}_realtime.sum".format
    derived = run({queue("sync"): [0, 32, 64], queue("async"): [32, 0, np.nan]})
    assert_allclose(derived.columns["blocks_launched"], [32, 32, np.nan])
    assert derived.metrics["blocks_launched"].step == 32


@pytest.mark.parametrize("values", [[], [0.0], [np.nan], [np.inf], [7.0, 0.0]])
def test_descriptions_do_not_depend_on_values(values):
    usual = run(OCCUPANCY)
    odd = run(dict.fromkeys(OCCUPANCY, values), durations=[0] * len(values))
    assert (odd.metrics, odd.peaks) == (usual.metrics, usual.peaks)
    assert list(odd.columns) == list(odd.metrics)
    assert not any(np.isinf(column).any() for column in odd.columns.values())


def test_inputs_are_neither_changed_nor_shared():
    counters = {HIT_RATE: np.array([np.nan, 1.0]), "lts__t_sectors.sum": np.array([0.0, 1.0])}
    derived = derive(counters, np.array([1, 1]), Device(0, chip="GA102"))
    for column in derived.columns.values():
        column[:] = -1
    assert_allclose(list(counters.values()), [[np.nan, 1], [0, 1]])


def test_a_wanted_metric_without_its_counters_is_an_error():
    with pytest.raises(MetricError, match="'tensor_pct' cannot be computed"):
        run(OCCUPANCY, ["tensor_pct"])
