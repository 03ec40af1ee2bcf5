"""What grids, the kind of a transfer, and the way of tracing say about a count."""

from dataclasses import replace

import numpy as np
import pytest
from support.analysis import build, codes, grid, launches, random_world, timed

from sampler.model.data import Device
from sampler.recording import Recording


def shaped(*brackets_us, grids, threads=32):
    ones = dict.fromkeys(["grid_y", "grid_z", "block_y", "block_z"], 1)
    return launches(*brackets_us, grid_x=grids, block_x=threads, **ones)


@pytest.mark.parametrize(
    ("counted", "expected", "quality"),
    [
        (1010, [10, 1000], ["good", "good"]),
        (505, [9.8, 495.2], ["good", "mixed"]),
        (2020, [680, 1340], ["mixed", "mixed"]),
    ],
)
def test_grids_divide_the_blocks_that_were_counted(counted, expected, quality):
    rec = build(grid(blocks_launched=[counted]), shaped((0, 90), (90, 100), grids=[10, 1000]))
    assert rec.kernels["blocks_launched"].tolist() == pytest.approx(expected, abs=0.1)
    assert rec.kernels["quality"].tolist() == quality


def test_a_launch_alone_reads_the_counter_whatever_its_grid():
    rec = build(grid(blocks_launched=[7, 300]), shaped((0, 100), (100, 200), grids=[100, 100]))
    assert rec.kernels["blocks_launched"].tolist() == [7, 300]


@pytest.mark.parametrize(("size", "taken"), [(4, 1), (1 << 20, 500)])
def test_a_memset_takes_only_the_blocks_that_its_size_can_explain(size, taken):
    memset = timed((0, 10), kind="memset", bytes=size)
    rec = build(grid(blocks_launched=[600]), shaped((10, 100), grids=[100]), transfers=memset)
    assert rec.transfers["blocks_launched"].item() == taken
    assert rec.kernels["blocks_launched"].item() == 600 - taken


@pytest.mark.parametrize("seed", range(8))
def test_blocks_are_conserved_and_bounded_however_wrong_the_grids(seed):
    world, rng = random_world(seed, holes=seed % 2), np.random.default_rng(seed)
    samples = world.samples[["start_ns", "end_ns", "device"]]
    samples = samples.assign(blocks_launched=rng.integers(0, 50, len(samples)))
    kernels = world.kernels.assign(grid_x=rng.integers(1, 500, 1 + world.kernels.index[-1]))
    rec = build(
        samples, kernels.assign(grid_y=1, grid_z=1), transfers=world.transfers.assign(kind="DtoD")
    )
    tables = rec.kernels, rec.transfers, rec.outside
    assert min(table["blocks_launched"].min() for table in tables[::2]) > -1e-6
    total = sum(table["blocks_launched"].sum() for table in tables)
    assert total == pytest.approx(samples["blocks_launched"].sum())
    values, bounds = rec.kernels["blocks_launched"], rec.bounds("blocks_launched")
    assert not ((values < bounds["low"] - 1e-6) | (values > bounds["high"] + 1e-6)).any()


@pytest.mark.parametrize(
    ("metric", "share"),
    [("tensor_pct", 0), ("fp64_pct", 0), ("sm__inst_executed_pipe_xu.sum", 0), ("alu_pct", 20)],
)
def test_a_copy_does_no_arithmetic(metric, share):
    copy = timed((0, 100), kind="DtoD", bytes=100)
    rec = build(grid(**{metric: [40]}), launches((0, 100)), transfers=copy)
    assert (rec.transfers[metric].item(), rec.kernels[metric].item()) == (share, 40 - share)


# 100,000 warps on 10 SMs for 200,000 cycles. 16 instructions each are a fifth of the peak.
@pytest.mark.parametrize(
    ("metric", "value", "low"),
    [
        ("sm__inst_executed.sum", 4e6, 2.4e6),
        ("sm__inst_executed.avg", 4e5, 2.4e5),
        ("smsp__inst_issued.avg", 1e5, 0.6e5),
        ("sm__inst_executed.sum.per_second", 4e10, 2.4e10),
        ("sm__inst_executed.avg.per_cycle_elapsed", 2, 1.2),
        ("sm__inst_executed_realtime.avg.pct_of_peak_sustained_elapsed", 50, 30),
        ("sm__inst_executed_pipe_alu.avg.pct_of_peak_sustained_elapsed", 50, 10),
        ("sm__inst_executed_pipe_fp64.sum", 4e6, 4e6),
    ],
)
@pytest.mark.parametrize("source", ["live", "nsys", "ncu"])
def test_traced_instructions_lower_the_bound_in_every_unit(metric, value, low, source):
    samples = grid(**{metric: [value], "sm_clock_hz": [2e9]})
    kernels = shaped((0, 100), grids=[50_000], threads=33)
    rec = build(samples, kernels, devices=(Device(0, sm_count=10),))
    rec = Recording(replace(rec.data, source=source))
    low = value if source == "ncu" else low
    assert rec.kernels[metric].item() == pytest.approx(value)
    assert rec.bounds(metric).iloc[0].tolist() == pytest.approx([low, value])
    assert rec.quality(metric).item() == ("good" if low == value else "mixed")
    assert ("tracing_overhead" in codes(rec)) == (low < value)
    assert rec.kernels["quality"].item() == "good"
