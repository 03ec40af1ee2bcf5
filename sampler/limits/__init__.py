"""Limits on GPU time, launches and counters, and the verdicts on them."""
