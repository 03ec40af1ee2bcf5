import pytest
from support.recordings import codes, doubts

import sampler

pytestmark = pytest.mark.gpu


def spin_under_torch(torch, gpu):
    with torch.profiler.profile() as profile:
        gpu.spin(1_000_000)
        gpu.synchronize()
    return [event.device_time_total for event in profile.events() if event.name == "sampler_spin"]


def test_the_two_take_turns(torch, gpu, keep):
    for _ in range(3):
        with sampler.record() as rec:
            for index in range(20):
                with sampler.region(str(index)):
                    gpu.spin(1_000_000)
        keep(rec)
        assert not doubts(rec)
        assert rec.kernels["duration_ns"].tolist() == pytest.approx([1e6] * 20, rel=0.01)
        assert rec.kernels["region"].tolist() == [str(index) for index in range(20)]
        assert rec.kernels["sm_active_pct"].min() > 95
        assert spin_under_torch(torch, gpu) == pytest.approx([1000], rel=0.01)


def test_recording_inside_it_is_refused_and_leaves_it_whole(torch, gpu):
    with torch.profiler.profile() as profile:
        with pytest.raises(sampler.CountersBusyError, match=r"torch\.profiler"):
            sampler.start()
        gpu.empty()
        gpu.synchronize()
    assert [event.name for event in profile.events()].count("sampler_empty") == 1


def test_starting_it_inside_a_recording_is_reported(torch, gpu):
    with pytest.warns(sampler.SamplerWarning), sampler.record() as rec:
        spin_under_torch(torch, gpu)
        gpu.empty()
    assert "other_profiler" in codes(rec)
    with sampler.record() as later:
        gpu.empty()
    assert len(later.kernels) == 1
    assert not doubts(later)
