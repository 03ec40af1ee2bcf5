"""A copy, arithmetic, a short kernel and two streams, in Triton."""

import time

import torch
import triton
import triton.language as tl

import sampler

BLOCK = 1024


@triton.jit
def iterate(source, target, ROUNDS: tl.constexpr, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(source + offsets)
    for _ in range(ROUNDS):
        values = values * 0.5 + 1.0
    tl.store(target + offsets, values)


source = torch.rand(1 << 28, device="cuda")
target = torch.empty_like(source)
streams = [torch.cuda.Stream(), torch.cuda.Stream()]


def work() -> None:
    for name, blocks, rounds in [
        ("copy", len(source) // BLOCK, 0),
        ("arithmetic", 1 << 14, 2000),
        ("short", 1, 0),
    ]:
        with sampler.region(name):
            iterate[(blocks,)](source, target, rounds, BLOCK)
        # Keeps the regions out of each other's samples. Real programs need not do this.
        torch.cuda.synchronize()
        time.sleep(0.001)
    with sampler.region("two streams"):
        for stream, half in zip(streams, target.chunk(2), strict=True):
            with torch.cuda.stream(stream):
                iterate[(32,)](half, half, 200_000, BLOCK)


work()  # the first call compiles kernels
with sampler.record() as rec:
    work()

print(rec)
print(rec.bounds("dram_read_bytes"))
