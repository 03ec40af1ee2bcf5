"""GPU hardware counters per kernel, from one ordinary run, as DataFrames."""

from __future__ import annotations

from importlib import import_module

from sampler.errors import (
    CounterPermissionError,
    CountersBusyError,
    FileFormatError,
    LibraryError,
    MetricError,
    NoDeviceError,
    SamplerError,
    SamplerWarning,
)

TYPE_CHECKING = False  # importing `typing` would cost more than the rest of this file
if TYPE_CHECKING:
    from sampler.capture.regions import region
    from sampler.live import last, record, start, stop
    from sampler.loading import load
    from sampler.model.findings import Finding
    from sampler.planning import list_metrics, plan
    from sampler.recording import Recording

__version__ = "0.1.0"

__all__ = [
    "CounterPermissionError",
    "CountersBusyError",
    "FileFormatError",
    "Finding",
    "LibraryError",
    "MetricError",
    "NoDeviceError",
    "Recording",
    "SamplerError",
    "SamplerWarning",
    "last",
    "list_metrics",
    "load",
    "plan",
    "record",
    "region",
    "start",
    "stop",
]

# Loaded on first use, so that `import sampler` touches neither CUDA nor pandas.
_MODULE_OF = {
    "Finding": "model.findings",
    "Recording": "recording",
    "last": "live",
    "list_metrics": "planning",
    "load": "loading",
    "plan": "planning",
    "record": "live",
    "region": "capture.regions",
    "start": "live",
    "stop": "live",
}


def __getattr__(name: str) -> object:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'sampler' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"sampler.{_MODULE_OF[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
