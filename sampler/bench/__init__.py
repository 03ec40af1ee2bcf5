"""Repeat and measure: `sampler.bench` and `sampler.compare`."""
