"""The kernels or transfers that account for a quantity, worst first."""

from __future__ import annotations

import numpy as np
import pandas as pd

from sampler.limits.bounds import transfer_weights
from sampler.limits.figure import KERNELS, TRACED, TRANSFER_QUANTITIES, format_value
from sampler.limits.selection import Selection
from sampler.model.metric import Kind
from sampler.render.terminal import printable
from sampler.units import format_bytes, format_duration

_LONGEST_NAME = 120


def culprits(selection: Selection, quantity: str, is_max: bool, rows: int) -> list[str]:
    """A line per name, with its amounts per call."""
    found = (_transfers if quantity in TRANSFER_QUANTITIES else _work)(selection, quantity)
    found.sort(key=lambda row: -np.nan_to_num(row[0]) * (1 if is_max else -1))
    lines = [f"  {format_value(quantity, value):>10}  {text}" for value, text in found[:rows]]
    return lines + [f"  and {len(found) - rows:,} more"] * (len(found) > rows)


def _work(selection: Selection, quantity: str) -> list[tuple[float, str]]:
    work, chosen = selection.data.kernels, selection.chosen
    if quantity != KERNELS:
        work, chosen = selection.work, selection.work["label"].to_numpy() < selection.size
    kernels = work[chosen]
    codes, names = pd.factorize(kernels["name"], use_na_sentinel=False)
    lengths = (kernels["end_ns"] - kernels["start_ns"]).to_numpy()
    counts = np.bincount(codes, minlength=len(names)) / selection.size
    times = np.bincount(codes, lengths, len(names)) / selection.size
    values = counts if quantity == KERNELS else times
    if quantity not in TRACED:
        attribution, labels = selection.joined, np.full(len(work), len(names))
        labels[chosen] = codes
        metric = attribution.metrics[quantity]
        values = attribution.estimate(attribution.groups(labels, len(names), True), metric).value
        values = values / (selection.size if metric.kind is Kind.AMOUNT else 1)
    return [
        (value, f"{_name(name)} ({count:,.6g} × {format_duration(time / count)})")
        for value, name, count, time in zip(values, names, counts, times, strict=True)
    ]


def _transfers(selection: Selection, quantity: str) -> list[tuple[float, str]]:
    table = selection.data.transfers
    weights = transfer_weights(selection, quantity)
    table = table.assign(weight=weights)[
        (selection.transfer_labels < selection.size) & (weights > 0)
    ]
    return [
        (
            rows["weight"].sum() / selection.size,
            f"{_name(kind)} ({len(rows) / selection.size:,.6g} × "
            f"{format_bytes(rows['bytes'].astype(float).mean())})",
        )
        for kind, rows in table.groupby("kind", observed=True, dropna=False)
    ]


def _name(name: object) -> str:
    text = printable(name)
    return text if len(text) <= _LONGEST_NAME else f"{text[: _LONGEST_NAME - 1]}…"
