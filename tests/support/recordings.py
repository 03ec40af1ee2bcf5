def codes(recording):
    return {finding.code for finding in recording.findings}


def doubts(recording):
    """The findings that question the recording itself, not the machine that it ran on."""
    harmless = {"simulated_device", "throttled"}
    return [str(f) for f in recording.findings if f.casts_doubt and f.code not in harmless]
