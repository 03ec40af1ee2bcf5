"""Sampled values beside Nsight Compute's own: whether they agree, and why when they do not."""
