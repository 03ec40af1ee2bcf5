"""Questions asked of the model, in NumPy and pandas alone."""
