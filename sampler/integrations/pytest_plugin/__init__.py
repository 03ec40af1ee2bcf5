"""The pytest plugin. Its entry point is `pytest_gpu_sampler`, which loads this on first use."""
