"""Kernels with known answers, for the demo and the self-test."""
