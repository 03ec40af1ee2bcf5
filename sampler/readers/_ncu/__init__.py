"""From an Nsight Compute report to plain results, and from those to a recording."""
