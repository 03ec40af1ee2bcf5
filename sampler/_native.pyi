"""The C++ core in csrc/."""

class CuptiError(Exception):
    """A CUPTI call failed. `args` is (call, code, symbolic name of the code)."""

class Cupti:
    """The function table of one libcupti."""

    def __init__(self, path: str) -> None: ...
    @property
    def version(self) -> int: ...
    def supported_chips(self) -> list[str]: ...

class MetricHost:
    """NVIDIA's metric database for one chip. Needs no GPU."""

    def __init__(self, cupti: Cupti, chip: str, availability: bytes = b"") -> None: ...
    def base_metrics(self, metric_type: int) -> list[str]:
        """`metric_type` is 0 for counters, 1 for ratios and 2 for throughputs."""
    def sub_metrics(self, metric_type: int, base: str) -> list[str]: ...
    def properties(self, metric: str) -> tuple[str, str, str]:
        """Description, hardware unit and dimension."""
    def passes(self, metrics: list[str]) -> int:
        """How many passes these need together. Raises `CuptiError` if one is rejected."""
