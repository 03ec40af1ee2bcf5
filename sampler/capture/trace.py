"""From the native core's activity records to the model's kernels, transfers and calls."""

from __future__ import annotations

import re
from collections import Counter
from typing import Any

import numpy as np
import pandas as pd

from sampler import _native, units
from sampler.capture.clock import ANCHOR_CALL, Clock, Stamps
from sampler.model import tables
from sampler.model.findings import Finding
from sampler.model.names import demangle, short_name

Records = dict[str, Stamps]

_RUNTIME_VERSION_TAG = re.compile(r"_v\d{4,}$")
_KERNEL_LAUNCH = re.compile(r"cu(da)?Launch(Cooperative)?Kernel")
_EARLY_START_NS = 100_000  # more than CUPTI's own error in placing GPU times on the host's clock


class Trace:
    def __init__(self, clock: Clock) -> None:
        self.kernel_count = 0
        self.devices: set[int] = set()  # that ran a kernel
        self._was_reset = False
        self.lost: Counter[str] = Counter()
        self._clock = clock
        self._names: list[str] = []
        self._called: set[str] = set()
        self._waiting: list[dict[str, Records]] = []
        self._earliest_lead_ns = 0

    def receive(self, anchor_thread: int | None, sampling_thread: int | None, final: bool) -> None:
        """Fetch what CUPTI has delivered, and hand the anchors among it to the clock."""
        delivery = _native.take_trace()
        self._names += [name.decode(errors="backslashreplace") for name in delivery["new_names"]]
        self.lost["dropped"] += delivery["dropped"]
        self._was_reset |= delivery["was_reset"]
        batch = {
            table: dict(zip(columns, rows.T, strict=True))
            for table, (columns, rows) in delivery["tables"].items()
        }
        calls = batch["calls"]
        ours = calls["thread"] == anchor_thread
        anchor_names = [index for index, name in enumerate(self._names) if name == ANCHOR_CALL]
        anchors = np.flatnonzero(ours & np.isin(calls["name"], anchor_names))
        anchors = anchors[np.argsort(calls["start"][anchors])]
        self._clock.learn(calls["start"][anchors], calls["end"][anchors], final)
        batch["calls"] = _rows(calls, ~ours & (calls["thread"] != sampling_thread))
        self._waiting.append(batch)

    def take(self) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
        """The kernels, transfers and calls received since the last call."""
        kernels, transfers, calls = map(self._on_our_clock, ("kernels", "transfers", "calls"))
        self._waiting.clear()
        self.kernel_count += len(kernels["name"])
        self.devices.update(np.unique(kernels["device"]).tolist())
        self._note_early_starts(kernels, calls)

        mangled = self._text(kernels.pop("name"))
        full = _renamed(mangled, demangle)
        names = {"name": _renamed(full, short_name), "full_name": full, "mangled_name": mangled}
        kinds = {"kind": self._text(transfers.pop("name"))}
        called = _renamed(self._text(calls["name"]), lambda n: _RUNTIME_VERSION_TAG.sub("", n))
        self._called.update(called.categories)
        return (
            tables.KERNELS.frame(kernels | names | _graph_columns(kernels)),
            tables.TRANSFERS.frame(transfers | kinds | _graph_columns(transfers)),
            tables.CALLS.frame(calls | {"name": called}),
        )

    @property
    def kernels_went_missing(self) -> bool:
        """Whether kernels were launched, not into a graph, and not one record of them came."""
        launched = any(map(_KERNEL_LAUNCH.match, self._called))
        captured = any("BeginCapture" in name for name in self._called)
        return launched and not captured and not self.kernel_count and not self.lost["kernels"]

    def findings(self) -> list[Finding]:
        findings = []
        causes = [f"CUPTI dropped {self.lost['dropped']:,}"] if self.lost["dropped"] else []
        causes += [
            f"{count:,} {table} had no times, or times outside the recording"
            for table, count in self.lost.items()
            if count and table != "dropped"
        ]
        if self._was_reset:
            causes.append("CUPTI discarded those that it held when sampling was started again")
        if causes:
            message = (
                f"Activity records are missing from every count and total: {'; '.join(causes)}. "
                "Work still running at the end does this (keep sync=True), and so do very long "
                "bursts of launches or graph replays (synchronise now and then)."
            )
            findings.append(Finding("records_lost", message))
        if self._earliest_lead_ns > _EARLY_START_NS:
            message = (
                f"A kernel is stamped {units.format_duration(self._earliest_lead_ns)} before the "
                "call that launched it, so GPU times are off against calls and telemetry. "
                "Durations and regions are not affected. `sampler selftest` measures the offset."
            )
            findings.append(Finding("clock_mismatch", message))
        return findings

    def _on_our_clock(self, table: str) -> Records:
        batches = [batch[table] for batch in self._waiting]
        records = {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
        start = records["start_ns"] = self._clock.convert(records.pop("start"))
        end = records["end_ns"] = self._clock.convert(records.pop("end"))
        usable = self._clock.holds(start) & self._clock.holds(end) & (end >= start)
        self.lost[table] += int(np.count_nonzero(~usable))
        return _rows(records, usable)

    def _note_early_starts(self, kernels: Records, calls: Records) -> None:
        launched = pd.Series(calls["start_ns"]).groupby(calls["correlation_id"]).min()
        leads = launched.reindex(kernels["correlation_id"]).to_numpy() - kernels["start_ns"]
        self._earliest_lead_ns = int(np.nanmax(np.append(leads, self._earliest_lead_ns)))

    def _text(self, indices: Stamps) -> pd.Categorical[Any]:
        codes, used = pd.factorize(indices)
        return _categorical(codes, [self._names[index] for index in used])


def _rows(records: Records, mask: Any) -> Records:
    return records if mask.all() else {name: column[mask] for name, column in records.items()}


def _renamed(text: pd.Categorical[Any], rename: Any) -> pd.Categorical[Any]:
    return _categorical(text.codes, [rename(name) for name in text.categories])


def _categorical(codes: Any, labels: list[str]) -> pd.Categorical[Any]:
    """Like `Categorical.from_codes`, but labels may repeat."""
    distinct = pd.Categorical(labels)
    return distinct.take(codes)


def _graph_columns(records: Records) -> dict[str, Any]:
    """CUPTI writes 0 for work that is in no graph."""
    no_graph = records["graph_id"] == 0
    names = {"graph_id", "graph_node_id"} & set(records)
    return {name: pd.arrays.IntegerArray(records[name].copy(), no_graph.copy()) for name in names}
