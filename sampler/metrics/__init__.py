"""Portable metric names, and the search for a set of counters that fits one pass."""
