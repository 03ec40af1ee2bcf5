from dataclasses import replace

import numpy as np
import pytest
from support.analysis import build, grid, launches, timed

import sampler
from sampler.metrics.catalogue import describe
from sampler.model.metric import Domain, Kind, Metric

PEAKS = {"dram_read_bytes": 1e12, "dram_write_bytes": 1e12}  # 1 MB a µs
BYTES = list(PEAKS)


def test_reads_and_writes_share_one_peak():
    samples = grid(dram_read_bytes=[30e6, 3e6], dram_write_bytes=[10e6, 1e6])
    rec = build(samples, launches((10, 14), (110, 120)), peaks=PEAKS)
    assert rec.kernels[BYTES].to_numpy() == pytest.approx(np.array([[3e6, 1e6], [3e6, 1e6]]))
    assert list(rec.outside[BYTES].sum()) == pytest.approx([27e6, 9e6])


def test_a_copy_within_the_device_shares_it_too():
    samples = grid(dram_read_bytes=[8e6], dram_write_bytes=[8e6])
    rec = build(samples, transfers=timed((10, 14), kind="DtoD", bytes=8_000_000), peaks=PEAKS)
    assert list(rec.transfers.loc[0, BYTES]) == pytest.approx([2e6, 2e6])


def test_what_a_transfer_wrote_leaves_the_kernels_reads_alone():
    samples = grid(dram_read_bytes=[4e6], dram_write_bytes=[3e6])
    upload = timed((20, 100), kind="HtoD", bytes=3_000_000)
    rec = build(samples, launches((10, 14.5)), transfers=upload, peaks=PEAKS)
    assert rec.kernels.dram_read_bytes[0] == pytest.approx(4e6)


def with_occupancy(warps_pct, active_pct, kernels, step):
    """As nsys gives it, with `step` 1: from two whole percentages, in samples of 100 µs."""
    parts = {name: Metric(name, Kind.AMOUNT, Domain.SM, hidden=True) for name in ("up", "down")}
    ratio = replace(
        describe("occupancy_pct"), numerator="up", denominator="down", scale=100, step=step
    )
    samples = grid(up=np.multiply(warps_pct, 1e-4), down=np.multiply(active_pct, 1e-4))
    samples["occupancy_pct"] = 100 * samples.up / samples.down
    return build(samples, kernels, parts | {"occupancy_pct": ratio}, dict.fromkeys(parts, 100))


@pytest.mark.parametrize(("step", "tiny"), [(1, np.nan), (0, 100)])
def test_one_rounded_percent_over_another_is_no_ratio(step, tiny):
    rec = with_occupancy([25, 1, 1], [100, 1, 1], launches((0, 100), (100, 200)), step)
    assert list(rec.kernels.occupancy_pct) == pytest.approx([25, tiny], nan_ok=True)
    assert rec.outside.occupancy_pct.isna().all()  # idle SMs have none, however it was counted


@pytest.mark.filterwarnings("ignore::sampler.SamplerWarning")
def test_an_rtx_3090_stays_within_its_peak_and_has_no_idle_occupancy(shared_file):
    rec = sampler.load(shared_file("nsys/rtx3090-gpumetrics-a.sqlite"))
    kernels, peak = rec.kernels, rec.devices[0].peaks["dram_read_bytes"]
    of_peak = 100 * kernels[BYTES].sum(axis=1) / (kernels.duration_ns / 1e9) / peak
    assert of_peak.max() == pytest.approx(100)
    assert list(of_peak) == pytest.approx(list(kernels.dram_pct))
    assert list(kernels.dram_read_pct + kernels.dram_write_pct) == pytest.approx(list(of_peak))
    occupancy = rec.outside.set_index("kind").occupancy_pct
    assert np.isnan(occupancy["idle"]) and occupancy["untraced"] > 0
