"""A copy, arithmetic, a short kernel and two streams, in PyTorch."""

import time

import torch

import sampler

source = torch.rand(1 << 28, device="cuda")
target = torch.empty_like(source)
matrix = torch.randn(8192, 8192, device="cuda", dtype=torch.float16)
streams = [torch.cuda.Stream(), torch.cuda.Stream()]


def pause() -> None:
    """Keeps the regions out of each other's samples. Real programs need not do this."""
    torch.cuda.synchronize()
    time.sleep(0.001)


def work() -> None:
    with sampler.region("copy"):
        torch.neg(source, out=target)
    pause()
    with sampler.region("arithmetic"):
        matrix @ matrix
    pause()
    with sampler.region("short"):
        target[:32].add_(1)
    pause()
    with sampler.region("two streams"):
        for stream, half in zip(streams, target.chunk(2), strict=True):
            with torch.cuda.stream(stream):
                half.sin_()


work()  # the first call loads kernels
with sampler.record() as rec:
    work()

print(rec)
print(rec.regions[["gpu_time_ns", "sm_active_pct", "tensor_pct", "dram_read_bytes", "quality"]])
