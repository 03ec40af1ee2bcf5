"""Each formula against Nsight Compute's own kernel-level counter, in real reports."""

import re
from collections import defaultdict

import numpy as np
import pytest

from sampler.metrics.derive import derive
from sampler.metrics.portable import PCT
from sampler.model.data import Device
from sampler.model.metric import Kind

SERIES = re.compile(r"(?:pmsampling:|(?:\w+\.)?Triage\w+\.)(.*)")
EARLY_NS = 5000  # on B200, work starts up to this long before the workload timestamp
OWN_COUNTERS = {
    "sm_active_pct": ["sm__cycles_active.avg"],
    "sm_issue_pct": [f"sm__inst_executed{PCT}"],
    "tensor_pct": [f"sm__pipe_tensor_cycles_active{PCT}"],
    "dram_read_bytes": ["dram__bytes_read.sum", "dram__bytes_op_read.sum"],
    "dram_pct": [f"gpu__dram_throughput{PCT}"],
    "l2_hit_pct": ["lts__t_sector_hit_rate.pct"],
    "sm_clock_hz": ["gpc__cycles_elapsed.avg.per_second"],
    "dram_clock_hz": ["dram__cycles_elapsed.avg.per_second"],
    "blocks_launched": ["launch__grid_size"],
    "alu_pct": [f"sm__pipe_alu_cycles_active{PCT}"],
    "fma_pct": [f"sm__pipe_fma_cycles_active{PCT}"],
    "xu_pct": [f"sm__inst_executed_pipe_xu{PCT}"],
}


def times_of(metric):
    ids = metric.correlation_ids()
    return tuple(ids.as_uint64(index) for index in range(metric.num_instances()))


def groups_of(kernel):
    """For each pass group, the series and lengths of the samples that the kernel touches."""
    by_times = defaultdict(dict)
    for name in kernel.metric_names():
        if match := SERIES.fullmatch(name):
            times = times_of(kernel[name])
            by_times[times][match[1]] = np.array(
                list(map(kernel[name].as_double, range(len(times))))
            )
    for name in kernel.metric_names():
        if name.startswith("profiler__timestamp_workload_start"):
            start, end = (times_of(kernel[name.replace("start", x)])[0] for x in ("start", "end"))
            for times, series in by_times.items():
                edges = np.array(times, dtype=np.int64)
                if len(edges) > 2 and edges[1] < start < end < edges[-1]:
                    inside = (edges[1:] > start - EARLY_NS) & (edges[:-1] < end)
                    yield {k: v[:-1][inside] for k, v in series.items()}, np.diff(edges)[inside]


def sampled_over_own(kernel, chip, dramc_verified):
    own = {name: kernel[name].value() for name in kernel.metric_names() if "stall" not in name}
    duration, clock = own["gpu__time_duration.sum"], own["gpc__cycles_elapsed.avg.per_second"]
    own["sm__cycles_active.avg"] *= 100 / (clock * duration / 1e9)
    bus_bytes = own["device__attribute_global_memory_bus_width"] / 8
    peak = 2e3 * own["device__attribute_memory_clock_rate"] * bus_bytes
    device = Device(0, chip=chip, peaks={"dram_read_bytes": peak})
    ratios = {}
    for series, lengths in groups_of(kernel):
        series["sm__cycles_elapsed.avg"] = clock * lengths / 1e9
        derived = derive(series, lengths, device, dramc_verified=dramc_verified)
        for name in derived.columns.keys() & OWN_COUNTERS.keys():
            metric, values = derived.metrics[name], derived.columns[name]
            if metric.numerator:
                above, below = (derived.columns[x] for x in (metric.numerator, metric.denominator))
                value = metric.scale * above.sum() / below.sum()
            elif metric.kind is Kind.AMOUNT:
                value = values.sum()
            elif metric.kind is Kind.RATE:
                value = values @ lengths / duration
            else:
                value = np.nanmedian(values)
            if expected := next(filter(None, map(own.get, OWN_COUNTERS[name])), None):
                ratios[name] = value / expected
    return ratios


@pytest.mark.parametrize(
    ("report", "chip", "dramc_verified", "expected"),
    [
        ("t4-2025.1.1-linear-3k-uptime-clock", "TU104", False, "sm_active sm_issue"),
        ("rtx3080-2024.3.0-6k-merged-and-dropped", "GA102", True, "sm_issue l2_hit blocks alu"),
        ("h200-2025.2.1-rmsnorm", "GH100", True, "sm_active tensor dram_read l2_hit blocks xu"),
        ("b200-2026.1.1-fp8gemm-7groups", "GB100", False, "sm_active dram_read dram_clock l2_hit"),
        ("rtx5090-2026.2.1-gemm-207us", "GB202", False, "sm_issue dram_pct l2_hit sm_clock fma"),
    ],
)
def test_portable_metrics_are_on_nsight_computes_scale(
    shared_file, report, chip, dramc_verified, expected
):
    ncu_report = pytest.importorskip("ncu_report")
    loaded = ncu_report.load_report(str(shared_file(f"ncu/{report}.ncu-rep")))
    ratios = sampled_over_own(loaded[0][0], chip, dramc_verified)
    print(report, {name: round(float(ratio), 3) for name, ratio in sorted(ratios.items())})
    for stem in expected.split():
        assert any(name.startswith(stem) for name in ratios)
    assert ratios == pytest.approx(dict.fromkeys(ratios, 1), rel=0.05)
