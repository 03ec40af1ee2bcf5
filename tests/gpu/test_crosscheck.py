"""`sampler crosscheck -- python app.py` with the real ncu. Both runs' files are archived."""

import io
import shutil
import subprocess
import sys

import pandas as pd
import pytest

pytestmark = pytest.mark.gpu

KNOWN_KERNELS = """
import time
from sampler.workloads.launcher import launcher

with launcher() as gpu:
    size = gpu.beyond_l2
    source, target = gpu.allocate(size), gpu.allocate(size)
    for launch in 2 * (
        lambda: gpu.copy(target, source, size),
        lambda: gpu.fma(40_000, 8 * gpu.sm_count),
        lambda: gpu.read(source, size),
        gpu.empty,
    ):
        gpu.synchronize()
        time.sleep(0.01)
        launch()
    gpu.synchronize()
"""
GEMM = """
import time
import torch

a, b = (torch.ones(8192, 8192, dtype=torch.float16).cuda() for _ in range(2))
for _ in range(3):
    torch.cuda.synchronize()
    time.sleep(0.01)
    a @ b
torch.cuda.synchronize()
"""


@pytest.fixture
def check(real_gpu, results, request):
    if not shutil.which("ncu"):
        pytest.skip("needs Nsight Compute")

    def run(code, *options):
        folder = results / request.node.name
        command = [sys.executable, "-m", "sampler", "crosscheck", "--csv", "--keep", folder]
        command += options
        done = subprocess.run(
            [*command, "--", sys.executable, "-c", code], capture_output=True, text=True
        )
        print(done.stderr)
        assert done.returncode in (0, 1), done.stderr
        (folder / "table.csv").write_text(done.stdout)
        table = pd.read_csv(io.StringIO(done.stdout))
        print(table.to_string())
        assert "did not match" not in done.stderr
        assert done.returncode == (table["verdict"] == "differs").any()
        return table

    return run


def disagreements(table, expected):
    """Of each kernel's last launch, when the clocks have settled."""
    verdicts = table.groupby(["name", "metric"])["verdict"].last()
    wanted = [(name, metric) for name, metrics in expected.items() for metric in metrics]
    return {key: verdicts[key] for key in wanted if verdicts[key] != "agrees"}


def test_known_kernels_agree_with_ncu(check):
    table = check(KNOWN_KERNELS)
    assert table["launch"].nunique() == 8
    expected = {
        "sampler_copy": ["dram_read_bytes", "dram_write_bytes", "sm_active_pct", "occupancy_pct"],
        "sampler_read": ["dram_read_bytes", "dram_pct", "blocks_launched"],
        "sampler_fma": ["sm_elapsed_cycles", "sm_active_cycles", "instructions", "sm_issue_pct"],
    }
    assert not disagreements(table, expected)
    counts = table[table["metric"].isin(["occupancy_pct", "blocks_launched"])]
    assert "differs" not in counts["verdict"][counts["name"] != "sampler_empty"].tolist()
    # Tracing adds instructions to every warp. It shows where warps are short, and bounds hold it.
    short_warps = table[(table["metric"] == "instructions") & (table["name"] != "sampler_fma")]
    assert short_warps["reference"].between(short_warps["low"], 1.01 * short_warps["high"]).all()
    assert short_warps["reason"].str.startswith("tracing adds").all()


def test_the_l2_hit_rate_agrees_with_ncu(check):
    table = check(KNOWN_KERNELS, "--metrics", "l2_hit_pct,dram_read_bytes,sm_clock_hz")
    assert not disagreements(table, {"sampler_copy": ["l2_hit_pct"]})


def test_a_pytorch_gemm_agrees_with_ncu(check, torch):
    table = check(GEMM)
    gemm = table[table["metric"] == "tensor_pct"].sort_values("reference").iloc[-1]
    assert gemm["reference"] > 30
    assert not disagreements(table, {gemm["name"]: ["tensor_pct", "sm_active_cycles"]})
