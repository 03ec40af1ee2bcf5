"""Time `rec.plot()` and its PNG for a large recording, beside a small one and plain matplotlib.

python benchmarks/plot.py [--samples 1000000]
"""

from __future__ import annotations

import argparse
import io
from functools import partial

import pandas as pd
from attribution import best_seconds, make_frames
from matplotlib import pyplot
from matplotlib.figure import Figure

import sampler

STREAMS = 4
TARGET_SECONDS = 2.0  # for a million samples


def render(figure: Figure) -> None:
    figure.savefig(io.BytesIO(), format="png")
    pyplot.close(figure)


def plot(rec: sampler.Recording, kernel: int | None = None) -> None:
    render(sampler.Recording(rec.data).plot(kernel))  # a new object, so that no analysis is cached


def plot_every_sample(samples: pd.DataFrame, lanes: int) -> None:
    figure, all_axes = pyplot.subplots(lanes, figsize=(11, 8), sharex=True)
    for axes, name in zip(all_axes, samples.columns[2:], strict=False):
        axes.plot(samples["start_ns"], samples[name], linewidth=0.9)
    render(figure)


def measure(size: int) -> dict[str, float]:
    samples, kernels = make_frames(size, STREAMS)
    kernels["stream"] = kernels.index % STREAMS
    rec = sampler.Recording.from_frames(samples, kernels)
    lanes = len(rec.plot().axes) - 1
    return {
        "samples": size,
        "launches": len(kernels),
        "metric_lanes": lanes,
        "seconds": best_seconds(partial(plot, rec)),
        "one_launch_seconds": best_seconds(partial(plot, rec, 0)),
        "plain_lines_seconds": best_seconds(partial(plot_every_sample, samples, lanes)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=1_000_000)
    size = parser.parse_args().samples
    pyplot.switch_backend("agg")
    small, large = measure(size // 100), measure(size)
    print(pd.DataFrame([small, large]).round(2).to_string(index=False))
    print(
        f"A hundred times the input takes {large['seconds'] / small['seconds']:.1f} times the "
        f"time. The target for a million samples is {TARGET_SECONDS:g} s."
    )


if __name__ == "__main__":
    main()
