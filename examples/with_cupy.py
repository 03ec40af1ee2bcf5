"""A copy, arithmetic, a short kernel and two streams, in CuPy."""

import time

import cupy

import sampler

source = cupy.ones(1 << 28, dtype=cupy.float32)
target = cupy.empty_like(source)
streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(2)]
iterate = cupy.ElementwiseKernel(
    "float32 x", "float32 y", "y = x; for (int n = 0; n < 2000; ++n) y = y * 0.5f + x;", "iterate"
)


def pause() -> None:
    """Keeps the regions out of each other's samples. Real programs need not do this."""
    cupy.cuda.Device().synchronize()
    time.sleep(0.001)


def work() -> None:
    with sampler.region("copy"):
        cupy.negative(source, out=target)
    pause()
    with sampler.region("arithmetic"):
        iterate(source[: 1 << 24], target[: 1 << 24])
    pause()
    with sampler.region("short"):
        cupy.negative(source[:32], out=target[:32])
    pause()
    with sampler.region("two streams"):
        for stream, half in zip(streams, cupy.split(target, 2), strict=True):
            with stream:
                cupy.sin(half, out=half)


work()  # the first call compiles kernels
with sampler.record() as rec:
    work()

print(rec)
print(rec.timeline(0)[["start_ns", "end_ns", "sm_active_pct", "dram_read_bytes"]])
