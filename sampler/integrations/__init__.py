"""sampler inside other tools."""
