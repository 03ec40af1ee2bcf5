"""From the regions that were opened to the model's table of spans."""

from __future__ import annotations

import time

import pandas as pd

from sampler.capture.regions import Span
from sampler.capture.streams import EventTimer
from sampler.model import tables


def spans_table(spans: list[Span], origin_ns: int, events: EventTimer | None) -> pd.DataFrame:
    """A span that began before the recording, or is still open, is cut to it."""
    now = time.time_ns()
    columns: dict[str, object] = {
        "id": [span.id for span in spans],
        "path": [span.path for span in spans],
        "start_ns": [max(span.start - origin_ns, 0) for span in spans],
        "end_ns": [(span.end or now) - origin_ns for span in spans],
        "thread": [span.thread for span in spans],
    }
    if events:
        edges = [[events.time_ns(mark) for mark in span.marks] for span in spans]
        whole = [[t - origin_ns for t in times if t is not None] for times in edges]
        for side, name in enumerate(("gpu_start_ns", "gpu_end_ns")):
            columns[name] = pd.array([t[side] if len(t) == 2 else None for t in whole], "Int64")
        columns["device"] = [events.device] * len(spans)
    return tables.SPANS.frame(columns)
