"""Turns a user's own DataFrames into the model, refusing what would give wrong numbers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from sampler.errors import UsageError
from sampler.metrics.catalogue import describe, weight_of
from sampler.metrics.spelling import weigh
from sampler.model import tables
from sampler.model.cleaning import EPOCH_NS, drop_impossible
from sampler.model.data import Device, RecordingData
from sampler.model.metric import Kind, Metric

_TIMES = ("start_ns", "end_ns")
_EXACT_FLOATS = 2**53
_COPIES_ON_WRITE = int(pd.__version__.partition(".")[0]) >= 3
# Columns that a Recording adds. They are computed again, so its tables can be passed back in.
_ADDED_TO_SAMPLES = ("kernel", "duration_ns")
_ADDED_TO_WORK = ("duration_ns", "quality", "coverage")


def detached(frame: pd.DataFrame) -> pd.DataFrame:
    """A copy that shares no changes with `frame`. From pandas 3 on, that costs nothing."""
    return frame.copy(deep=not _COPIES_ON_WRITE)


def data_from_frames(
    samples: pd.DataFrame,
    kernels: pd.DataFrame,
    transfers: pd.DataFrame | None,
    devices: Sequence[Device],
) -> RecordingData:
    samples = _table("samples", samples, tables.SAMPLES, _TIMES, _ADDED_TO_SAMPLES)
    names = [name for name in samples.columns if name not in tables.SAMPLES.dtypes]
    samples = samples.assign(**{name: _metric_column(samples, name) for name in names})
    computed = (*_ADDED_TO_WORK, *names)
    work = {"kernels": _table("kernels", kernels, tables.KERNELS, ("name", *_TIMES), computed)}
    if transfers is not None:
        needed = ("kind", *_TIMES)
        work["transfers"] = _table("transfers", transfers, tables.TRANSFERS, needed, computed)
        _check_kinds(work["transfers"])
    metrics = {name: describe(name) for name in names}
    samples = samples.assign(**_ratio_parts(samples, metrics))
    frames: dict[str, Any] = {"samples": samples, **work}
    _check_one_clock(frames)

    ordinals = {int(n) for frame in frames.values() for n in _distinct(frame["device"])}
    described = {device.ordinal: device for device in devices}
    data = RecordingData(
        "frames",
        devices=tuple(described.get(n, Device(n)) for n in sorted(ordinals | described.keys())),
        metrics=metrics,
        **frames,
    )
    data = drop_impossible(data)
    _check_disjoint(data.samples)
    return _from_origin(data, list(frames))


def _table(
    what: str, frame: object, schema: tables.Schema, needed: Sequence[str], ignored: Sequence[str]
) -> pd.DataFrame:
    if not isinstance(frame, pd.DataFrame):
        raise UsageError(f"`{what}` must be a pandas DataFrame, not a {type(frame).__name__}.")
    if frame.columns.empty and frame.empty:
        return schema.empty()
    if not frame.columns.is_unique or not all(isinstance(name, str) for name in frame.columns):
        raise UsageError(f"The columns of `{what}` need distinct names that are strings.")
    if absent := [name for name in needed if name not in frame]:
        raise UsageError(
            f"`{what}` has no column {' or '.join(map(repr, absent))}. It needs "
            f"{', '.join(needed)}, and has {', '.join(frame.columns) or 'none'}."
        )
    frame = detached(frame).drop(columns=list(ignored), errors="ignore")
    whole = {name: _integers(what, frame[name]) for name in (*_TIMES, "device") if name in frame}
    frame = frame.assign(device=0).assign(**whole)
    for name, dtype in schema.dtypes.items():
        if name in frame and dtype == "Int64":
            try:
                frame[name] = frame[name].astype(pd.Int64Dtype())
            except (TypeError, ValueError, OverflowError):
                raise UsageError(f"`{what}.{name}` must hold whole numbers.") from None
    return schema.frame(frame)


def _integers(what: str, column: pd.Series[Any]) -> pd.Series[int]:
    where = f"`{what}.{column.name}`"
    column = column.infer_objects()
    if column.dtype == np.int64 or column.empty:
        return column.astype(np.int64)
    if column.isna().any():
        raise UsageError(f"{where} has missing values. Drop those rows first.")
    if column.dtype.kind not in "iuf":
        raise UsageError(f"{where} must hold integers, not {column.dtype}. Convert it to int64.")
    if column.dtype.kind == "u" and column.max() > np.iinfo(np.int64).max:
        raise UsageError(f"{where} does not fit int64. Drop the rows that have no real stamp.")
    if column.dtype.kind == "f":
        exact = _EXACT_FLOATS if column.to_numpy().itemsize >= 8 else 2**24
        if column.abs().max() > exact:
            raise UsageError(
                f"{where} is {column.dtype}, which has already rounded numbers this large. "
                "Read it as int64, or subtract an origin before it becomes a float."
            )
        if (column % 1 != 0).any():
            raise UsageError(f"{where} has fractions. Times are whole nanoseconds: round them.")
    return column.astype(np.int64)


def _metric_column(samples: pd.DataFrame, name: str) -> pd.Series[float]:
    if name in tables.KERNELS.dtypes or name in (*_ADDED_TO_WORK, "region"):
        raise UsageError(f"`samples.{name}` cannot be a metric: kernels have a column so named.")
    column = samples[name].infer_objects()
    if column.dtype.kind not in "iuf" and not column.isna().all():
        raise UsageError(
            f"`samples.{name}` holds {column.dtype}, not numbers. Every column but start_ns, "
            "end_ns and device is a metric: convert this one, or drop it."
        )
    if column.dtype != np.float64:
        column = pd.Series(column.to_numpy(dtype=np.float64, na_value=np.nan))
    least = np.fmin.reduce(column.to_numpy(), initial=0)
    if -np.inf < least < 0 and describe(name).kind is not Kind.LEVEL:
        raise UsageError(f"`samples.{name}` holds {least:g}. Set counts that are negative to NaN.")
    return column


def _ratio_parts(samples: pd.DataFrame, metrics: dict[str, Metric]) -> dict[str, Any]:
    """Hidden columns for ratios over active cycles, if those are given. Updates `metrics`."""
    columns: dict[str, Any] = {}
    for name, metric in list(metrics.items()):
        weight = "sm_active_pct" if name == "occupancy_pct" else weight_of(name)
        if weight in metrics:
            cycles = samples[weight].to_numpy()
            if metrics[weight].kind is Kind.RATE:
                cycles = cycles * (samples["end_ns"] - samples["start_ns"]).to_numpy()
            above, below = f"{name}.numerator", f"{name}.denominator"
            columns |= {above: weigh(samples[name].to_numpy(), cycles), below: cycles}
            metrics[name] = replace(metric, numerator=above, denominator=below)
            for part in (above, below):
                metrics[part] = Metric(part, Kind.AMOUNT, metric.domain, hidden=True)
    return columns


def _distinct(column: pd.Series[int]) -> Sequence[int]:
    same = len(column) and column.min() == column.max()
    return [column.iloc[0]] if same else column.unique().tolist()


def _check_kinds(transfers: pd.DataFrame) -> None:
    kinds = ("HtoD", "DtoH", "DtoD", "HtoH", "PtoP", "memset")
    if unknown := [kind for kind in transfers["kind"].unique() if kind not in kinds]:
        raise UsageError(f"`transfers.kind` holds {unknown[0]!r}. Use one of {', '.join(kinds)}.")


def _check_one_clock(frames: dict[str, pd.DataFrame]) -> None:
    latest = {what: frame["end_ns"].max() for what, frame in frames.items() if len(frame)}
    epoch = [what for what, time in latest.items() if time >= EPOCH_NS]
    relative = [what for what, time in latest.items() if 0 != time < EPOCH_NS]
    if epoch and relative:
        raise UsageError(
            f"`{epoch[0]}` has epoch times and `{relative[0]}` does not. Put them on one clock."
        )


def _check_disjoint(samples: pd.DataFrame) -> None:
    starts, ends, device = (samples[name].to_numpy() for name in (*_TIMES, "device"))
    clashes = np.flatnonzero((starts[1:] < ends[:-1]) & (device[1:] == device[:-1]))
    if len(clashes):
        row = clashes[0]
        raise UsageError(
            f"Samples overlap on device {device[row]}: one ends at {ends[row]} and the next starts "
            f"at {starts[row + 1]}. Drop duplicates, or give each GPU its own `device`."
        )


def _from_origin(data: RecordingData, names: Sequence[str]) -> RecordingData:
    """Epoch times count from the first of them. Any others stay as they were given."""
    frames = {name: frame for name in names if len(frame := getattr(data, name))}
    origin = min((int(frame["start_ns"].min()) for frame in frames.values()), default=0)
    if origin < EPOCH_NS:
        return data
    moved = {
        name: frame.assign(**{time: frame[time] - origin for time in _TIMES})
        for name, frame in frames.items()
    }
    return replace(data, origin_ns=origin, **moved)
