"""Resident memory of a streamed recording at its end, over that after its first tenth.

    tests/simulator/run -- python benchmarks/streaming.py [SECONDS]

360 s at 100 µs is as many samples as an hour at 1 ms. The target is a ratio under 1.1.
"""

import sys
import tempfile
import time
from pathlib import Path

import sampler
from sampler.workloads.launcher import launcher


def memory_mib(field: str) -> float:
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) / 1024


def main(seconds: float) -> int:
    with tempfile.TemporaryDirectory() as folder, launcher() as gpu:
        path = Path(folder, "run.sampler")
        with sampler.record(interval="100us", output=path) as rec:
            for tenth in range(10):
                until = time.monotonic() + seconds / 10
                while time.monotonic() < until:
                    with sampler.region("step"):
                        gpu.spin(1_000_000)
                    time.sleep(0.01)
                if tenth == 0:
                    early = memory_mib("VmRSS")
        peak = memory_mib("VmHWM")
        data = rec.data
        print(
            f"{data.devices[0].name}: {len(data.samples):,} samples, {len(data.kernels):,} kernels"
        )
        print(f"file {path.stat().st_size / 2**20:.0f} MiB", *data.findings, sep="\n")
    print(f"early {early:.0f} MiB, peak {peak:.0f} MiB, ratio {peak / early:.2f}")
    return int(peak / early >= 1.1)


if __name__ == "__main__":
    raise SystemExit(main(float(sys.argv[1]) if len(sys.argv) > 1 else 360))
