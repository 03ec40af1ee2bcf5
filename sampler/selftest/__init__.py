"""Experiments that show whether sampler can be trusted on the GPU at hand."""
