import ctypes
import shutil
import subprocess
from pathlib import Path

import pytest

import sampler

pytestmark = pytest.mark.gpu


@pytest.mark.filterwarnings("ignore::sampler.SamplerWarning")
def test_the_work_of_a_child_kernel_is_accounted_for(real_gpu, gpu, tmp_path, keep):
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    library = tmp_path / "nested.so"
    flags = ["-shared", "-Xcompiler=-fPIC", "-rdc=true", "-arch=native", "-lcudadevrt"]
    subprocess.run(
        ["nvcc", Path(__file__).with_name("nested.cu"), "-o", library, *flags], check=True
    )
    launch = ctypes.CDLL(str(library)).launch_nested
    assert launch(gpu.sm_count) == 0
    with sampler.record() as rec:
        assert launch(gpu.sm_count) == 0
    keep(rec)
    # In the parent's bracket or as untraced work, but never missing.
    summary = rec.summary()
    busy_ns = (summary["total_ns"] * summary["sm_active_pct"] / 100).sum()
    assert busy_ns == pytest.approx(20e6, rel=0.05)
