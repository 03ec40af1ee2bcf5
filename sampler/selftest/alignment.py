"""Do kernel records arrive beside the samples, and on the same clock?"""

from __future__ import annotations

import importlib
import importlib.util
import os
import time
from collections.abc import Iterator

import numpy as np

from sampler.capture import fallback
from sampler.live import record
from sampler.selftest import checks
from sampler.selftest.checks import Check, judged, noted, pause, require_sound, within
from sampler.workloads.launcher import Launcher, launcher

_SPIN_NS = 1_000_000
_EDGE_LIMIT_US = 10
_DRIFT_SPAN_S = 1.5


def kernel_records(device: int) -> Iterator[Check]:
    in_use = fallback.enable_order()
    with launcher(device) as gpu:
        for order in sorted(fallback.ORDERS, key=lambda order: order != in_use):
            os.environ[fallback.ORDER_VARIABLE] = order
            with record() as recording:
                for _ in range(100):
                    gpu.empty()
            count, name = len(recording.kernels), f"kernel records, {order}"
            raw = [recording.info, *map(str, recording.findings)]
            whole = count == 100
            yield (
                judged(name, count, 100, whole, raw) if order == in_use else noted(name, count, raw)
            )


def edges(device: int) -> Iterator[Check]:
    with launcher(device) as gpu:
        yield from _edges(gpu, "kernel edges against SM activity", _DRIFT_SPAN_S)


def _edges(gpu: Launcher, name: str, span_s: float) -> Iterator[Check]:
    with record(["sm_active_pct"], interval="100us") as recording:
        for wait_s in (0, span_s):
            time.sleep(wait_s)
            for _ in range(5):
                pause(gpu)
                gpu.spin(_SPIN_NS)
            pause(gpu)
    require_sound(recording, "clock_mismatch")
    offsets = checks.edge_offsets_us(recording)
    early, late = np.median(offsets[:5], axis=0), np.median(offsets[5:], axis=0)
    aligned = np.abs([early, late]).max() <= _EDGE_LIMIT_US
    measured = f"start {early[0]:+.1f} µs, end {early[1]:+.1f} µs"
    raw = {"offsets_us": offsets, "info": recording.info}
    yield judged(name, measured, f"within {_EDGE_LIMIT_US} µs", aligned, raw)
    if span_s:
        yield within(f"drift over {span_s} s", float(np.mean(late - early)), -5, 5, " µs")
    duration_ms = recording.kernels["duration_ns"].median() / 1e6
    yield within(
        f"a 1 ms kernel, {recording.info['cupti_clock']} clock", duration_ms, 0.99, 1.02, " ms"
    )


def padding(device: int) -> Iterator[Check]:
    with launcher(device) as gpu:
        for interval in ("100us", "10ms"):
            with record(["sm_active_pct"], interval=interval) as recording:
                gpu.spin(200_000)
            require_sound(recording)
            coverage = recording.kernels["coverage"].min()
            yield within(f"first and last kernel covered at {interval}", coverage, 1, 1)


def torch_profiler(device: int) -> Iterator[Check]:
    torch = importlib.import_module("torch") if importlib.util.find_spec("torch") else None
    if torch is None or not torch.cuda.is_available():
        yield Check("beside torch.profiler", "no PyTorch with CUDA", "", "skip")
        return
    with launcher(device) as gpu:
        for when in ("before", "after"):
            with torch.profiler.profile() as profile:
                gpu.spin(_SPIN_NS)
                gpu.synchronize()
            spins = [
                e.device_time_total / 1e3 for e in profile.events() if e.name == "sampler_spin"
            ]
            yield within(f"torch.profiler {when} sampler", sum(spins), 0.99, 1.02, " ms")
            if when == "before":
                yield from _edges(gpu, "kernel edges after torch.profiler", 0)
