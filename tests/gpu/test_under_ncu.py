import shutil
import subprocess
import sys

import pytest

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("imports", ["", "import torch"])
def test_recording_under_ncu_is_a_clear_error(real_gpu, imports):
    if not shutil.which("ncu"):
        pytest.skip("needs Nsight Compute")
    if imports:
        pytest.importorskip("torch")
    code = f"{imports}\nfrom sampler.cli import main\nmain(['demo'])"
    ncu = ["ncu", "--clock-control", "none", "--metrics", "gpu__time_duration.sum"]
    done = subprocess.run([*ncu, sys.executable, "-c", code], capture_output=True, text=True)
    print(done.stdout, done.stderr)
    assert "only one tool can at a time" in done.stdout + done.stderr
