"""Time `from_frames(...).kernels` beside one `numpy.cumsum` over the same values.

python benchmarks/attribution.py [--samples 10000000]
"""

from __future__ import annotations

import argparse
import time
import tracemalloc
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd

import sampler

INTERVAL_NS = 10_000
SAMPLES_PER_LAUNCH = 10
RATES = ("sm_active_pct", "sm_issue_pct", "tensor_pct", "dram_pct", "fma_pct")
AMOUNTS = ("dram_read_bytes", "dram_write_bytes", "blocks_launched", "pcie_read_bytes")
OTHERS = ("sm_clock_hz", "dram_clock_hz", "l2_hit_pct")


def make_frames(size: int, streams: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Kernels that fill 50 to 95% of each stream's time, so more streams make longer kernels."""
    rng = np.random.default_rng(0)
    launches = size // SAMPLES_PER_LAUNCH
    period = SAMPLES_PER_LAUNCH * INTERVAL_NS
    starts = np.arange(launches) * period + rng.integers(0, period // 20, launches)
    lengths = (rng.uniform(0.5, 0.95, launches) * period * streams).astype(np.int64)
    ends = np.minimum(starts + lengths, size * INTERVAL_NS)
    names = pd.Categorical.from_codes(np.arange(launches) % 100, [f"k{n}" for n in range(100)])
    kernels = pd.DataFrame({"name": names, "start_ns": starts, "end_ns": ends})

    edges = np.arange(size + 1) * INTERVAL_NS
    # Only samples wholly inside a kernel are busy, so that none looks like untraced work.
    opened = np.bincount(starts // INTERVAL_NS + 1, minlength=size + 1)
    busy = np.cumsum(opened - np.bincount(ends // INTERVAL_NS, minlength=size + 1))[:-1] > 0
    columns = {name: rng.uniform(0, 100, size) * busy for name in (*RATES, *AMOUNTS)}
    columns |= {name: rng.uniform(90, 100, size) for name in OTHERS}
    return pd.DataFrame({"start_ns": edges[:-1], "end_ns": edges[1:], **columns}), kernels


def attribute(samples: pd.DataFrame, kernels: pd.DataFrame) -> pd.DataFrame:
    return sampler.Recording.from_frames(samples, kernels).kernels


def best_seconds(run: Callable[[], object]) -> float:
    """The least CPU time of three runs, which a busy machine disturbs least."""
    times = []
    for _ in range(3):
        start = time.process_time()
        run()
        times.append(time.process_time() - start)
    return min(times)


def peak_bytes(run: Callable[[], object]) -> int:
    tracemalloc.start()
    try:
        run()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def measure(size: int, streams: int) -> dict[str, float]:
    samples, kernels = make_frames(size, streams)
    run = partial(attribute, samples, kernels)
    values = samples.iloc[:, 2:].to_numpy().T
    seconds = best_seconds(run)
    return {
        "samples": size,
        "streams": streams,
        "seconds": seconds,
        "times_cumsum": seconds / best_seconds(partial(np.cumsum, values, axis=1)),
        "peak_mb": peak_bytes(run) / 1e6,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=10_000_000)
    size = parser.parse_args().samples
    small, large, overlapping = measure(size // 10, 1), measure(size, 1), measure(size, 64)
    print(pd.DataFrame([small, large, overlapping]).round(2).to_string(index=False))
    print(
        f"Ten times the input takes {large['seconds'] / small['seconds']:.1f} times the time "
        f"and {large['peak_mb'] / small['peak_mb']:.1f} times the memory."
    )


if __name__ == "__main__":
    main()
