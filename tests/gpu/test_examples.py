import runpy
from pathlib import Path

import pytest
from support.recordings import doubts

import sampler

pytestmark = pytest.mark.gpu
EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("example", "module"), [("cupy", "cupy"), ("pytorch", "torch"), ("triton", "triton")]
)
def test_example_reads_its_known_answers(example, module, real_gpu, keep):
    pytest.importorskip(module)
    names = runpy.run_path(str(EXAMPLES / f"with_{example}.py"), run_name="__main__")
    rec = sampler.last()
    keep(rec)
    assert not doubts(rec)
    regions = rec.regions
    assert regions.loc["copy", "dram_read_bytes"] == pytest.approx(names["source"].nbytes, rel=0.06)
    assert regions.loc["arithmetic", "sm_active_pct"] > 80
    assert regions.loc["short", "gpu_time_ns"] < 20_000
    assert rec.kernels.query("region == 'two streams'")["stream"].nunique() == 2
