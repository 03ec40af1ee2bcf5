"""What does recording cost the program?"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from statistics import median

from sampler.live import record
from sampler.selftest.buffers import Probe
from sampler.selftest.checks import Check, noted
from sampler.workloads.launcher import Launcher, launcher

_LAUNCHES = 300
_ROUNDS = 5


def overhead(device: int) -> Iterator[Check]:
    """Wall time against the same work with nothing on. Reported, not judged: hosts are noisy."""
    with launcher(device) as gpu:
        size = gpu.beyond_l2
        source, target = gpu.allocate(size), gpu.allocate(size)

        def long_kernels() -> None:
            for _ in range(4):
                gpu.copy(target, source, size)
                gpu.fma(20_000, 8 * gpu.sm_count)

        def launch_loop() -> None:
            for _ in range(_LAUNCHES):
                gpu.empty()

        def measure() -> tuple[float, float]:
            return _seconds(gpu, long_kernels), _seconds(gpu, launch_loop) / _LAUNCHES

        measure()  # warms up
        plain_kernels, plain_launch = measure()
        conditions: dict[str, Callable[[], contextlib.AbstractContextManager[object]]] = {
            "samples alone": lambda: _samples_alone(device),
            "tracing alone": lambda: record([]),
            "1ms": lambda: record(interval="1ms"),
            "100us": lambda: record(interval="100us"),
            "10us": lambda: record(interval="10us", memory_limit="512MiB"),
            "afterwards": contextlib.nullcontext,
        }
        for name, condition in conditions.items():
            with condition():
                kernels, launch = measure()
            measured = (
                f"kernels {kernels / plain_kernels - 1:+.1%}, "
                f"a launch {(launch - plain_launch) * 1e6:+.1f} µs"
            )
            raw = {"kernels_s": [plain_kernels, kernels], "launch_s": [plain_launch, launch]}
            yield noted(f"overhead, {name}", measured, raw)


@contextlib.contextmanager
def _samples_alone(device: int) -> Iterator[None]:
    with contextlib.closing(Probe(device, 100_000, 256, 128 << 20)) as probe:
        probe.session.start()
        yield


def _seconds(gpu: Launcher, work: Callable[[], None]) -> float:
    times = []
    for _ in range(_ROUNDS):
        began = time.perf_counter()
        work()
        gpu.synchronize()
        times.append(time.perf_counter() - began)
    return median(times)
