"""The report that `print(rec)` and `sampler report` show."""

from __future__ import annotations

import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence

import pandas as pd
from rich.console import Console
from rich.text import Text

from sampler.analysis.summary import UNTRACED
from sampler.render import cells, hardware
from sampler.render.source import Source, device_title
from sampler.render.terminal import Column, printable, table
from sampler.units import format_duration

ROWS = 25
_REGIONS = 10
_WIDTH_WITHOUT_TERMINAL = 120
_WIDEST_PROSE = 100
_NOT_KERNELS = (UNTRACED, hardware.TRANSFERS, hardware.OUTSIDE)
_QUALITIES = {
    "mixed": "an estimate, from samples shared with other work or idle time",
    "partial": "samples are missing, so some totals are blank and rates cover the part seen",
    "none": "not sampled",
}


def render(rec: Source, width: int | None = None) -> str:
    return "\n".join(line.plain for line in report(rec, width or terminal_width()))


def show(rec: Source) -> None:
    """Print the report, in colour on a terminal."""
    write(report(rec, terminal_width()))


def terminal_width() -> int:
    return shutil.get_terminal_size((_WIDTH_WITHOUT_TERMINAL, 24)).columns


def write(lines: Iterable[Text]) -> None:
    console = Console(force_jupyter=False)
    with console.capture() as captured:  # rich would turn a closed pipe into an exit of its own
        console.print(Text("\n").join(lines), soft_wrap=True)
    text, encoding = captured.get(), console.encoding
    if not encoding.startswith("utf"):
        text = text.replace("µ", "u").replace("…", "~")
    sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding))


def report(
    rec: Source, width: int, by: Sequence[str] = ("name",), limit: int = ROWS
) -> Iterator[Text]:
    """What was recorded, the `limit` longest groups, the regions, and the findings."""
    everything = hardware.hardware_table(rec, by)
    yield from _prose(_overview(rec), width, "bold")
    yield Text()
    if len(everything):
        yield from _groups(rec, everything, by, width, limit)
    if rec.data.kernels.empty:
        yield from _prose("No kernel launch was recorded.", width)
    for sentence in hardware.not_measured(rec):
        yield from _prose(sentence, width, "dim")
    if len(rec.data.spans) and "region" not in by:
        regions = rec.regions.reset_index()
        shown = ["region", "count", "host_time_ns", "kernels", "gpu_time_ns"]
        if (regions["timing_source"] != "kernels").any():
            shown.append("timing_source")
        longest = regions.sort_values(["gpu_time_ns", "host_time_ns"], ascending=False)
        yield Text()
        yield from _frame(longest[:_REGIONS].sort_index()[shown], ["region"], width)
        yield from _more(len(regions) - _REGIONS, "shorter region", " in the regions table", width)
    yield from _findings(rec, width)


def listing(rec: Source, frame: pd.DataFrame, width: int, limit: int = ROWS) -> Iterator[Text]:
    """The first rows of any table, numbered, then the findings."""
    if frame.empty:
        yield Text("This table has no rows.")
    else:
        some = frame[:limit].drop(columns=["full_name", "mangled_name"], errors="ignore")
        keys = [name for name in frame.columns[:2] if frame[name].dtype.kind == "O"][:1]
        numbers = Column(("",), [str(row) for row in range(len(some))])
        yield from _frame(some, keys, width, [numbers])
        yield from _more(len(frame) - limit, "more row", ". --limit 0 shows all", width)
    yield from _findings(rec, width)


def _overview(rec: Source) -> str:
    data = rec.data
    ordinals = {*data.kernels["device"].unique(), *data.samples["device"].unique()}
    ordinals = ordinals or {device.ordinal for device in data.devices}
    facts = [_count(len(data.kernels), "launch", "es")]
    if total_ns := int((data.kernels["end_ns"] - data.kernels["start_ns"]).sum()):
        facts[-1] += f" totalling {format_duration(total_ns)}"
    if len(data.transfers):
        facts.append(_count(len(data.transfers), "transfer"))
    facts.append(_count(len(data.samples), "sample"))
    if len(data.samples):
        some = data.samples.iloc[:: 1 + len(data.samples) // 100_000]
        facts[-1] += f" of {format_duration((some['end_ns'] - some['start_ns']).median())}"
    devices = "".join(f"{device_title(data, ordinal)}. " for ordinal in sorted(ordinals))
    return f"{devices}{', '.join(facts)} ({data.source})."


def _groups(
    rec: Source, everything: pd.DataFrame, by: Sequence[str], width: int, limit: int
) -> Iterator[Text]:
    of_kernels = ~(everything[by[-1]].isin(_NOT_KERNELS) | everything[by[0]].isin(_NOT_KERNELS))
    time_ns = everything["total_ns"].where(of_kernels).astype(float)
    share = (100 * time_ns / time_ns.sum()).rename("time_pct")
    left_out = of_kernels & (of_kernels.cumsum() > limit)
    rows = pd.concat([everything.drop(columns="time_pct", errors="ignore"), share], axis=1)
    rows = rows[~left_out]
    times = ["count", "total_ns", "time_pct"]
    if (rows["count"] > 1).any():
        times += ["mean_ns", "min_ns", "max_ns"]
    # What a user asked for is shown. Another tool's report can hold hundreds of series.
    others = [name for name in rec.metrics if name not in cells.METRIC_COLUMNS]
    asked_for = others if rec.data.source in ("live", "frames") else []
    metrics = [name for name in (*cells.METRIC_COLUMNS, *asked_for) if name in rows]
    metrics = [name for name in metrics if rows[name].count()]
    judged = ["quality"] if len(rec.data.samples) else []
    if judged and (rows["quality"] == "partial").any():
        metrics.insert(0, "coverage")

    keys = [cells.key_column(rows, name) for name in by]
    time_columns, quality, counters = (
        [cells.column(rows, name) for name in names if name not in by and rows[name].count()]
        for names in (times, judged, metrics)
    )
    yield from table(keys, [time_columns, counters], width, quality)
    rest = f", with {share[left_out].sum():.1f}% of the time, in the summary table"
    yield from _more(int(left_out.sum()), "shorter row", rest, width)
    yield Text()
    for grade, meaning in _QUALITIES.items():
        if judged and (rows["quality"] == grade).any():
            yield from _prose(f"{grade}: {meaning}.", width, "dim")
    if len(others) > len(asked_for):
        more = _count(len(others), "more metric")
        yield from _prose(f"The summary table has {more}.", width, "dim")
    if not rec.data.reference.empty:
        yield from _prose("The reference table has Nsight Compute's own values.", width, "dim")


def _frame(
    frame: pd.DataFrame, keys: Sequence[str], width: int, before: Sequence[Column] = ()
) -> Iterator[Text]:
    filled = [name for name, count in frame.count().items() if count and name not in keys]
    columns = [cells.column(frame, name) for name in filled]
    return table([*before, *(cells.key_column(frame, key) for key in keys)], [columns], width)


def _findings(rec: Source, width: int) -> Iterator[Text]:
    if findings := sorted(rec.findings, key=lambda finding: not finding.casts_doubt):
        yield Text()
    for finding in findings:
        mark, style = ("!", "yellow") if finding.casts_doubt else ("-", "")
        yield from _prose(f"{mark} {finding}", width, style)


def _more(count: int, noun: str, rest: str, width: int) -> Iterator[Text]:
    if count > 0:
        yield from _prose(f"… and {_count(count, noun)}{rest}.", width, "dim")


def _count(count: int, noun: str, plural: str = "s") -> str:
    return f"{count:,} {noun}{'' if count == 1 else plural}"


def _prose(text: str, width: int, style: str = "") -> Iterator[Text]:
    wrapper = textwrap.TextWrapper(
        min(width, _WIDEST_PROSE),
        subsequent_indent="  ",
        break_long_words=False,
        break_on_hyphens=False,
    )
    return (Text(line, style) for line in wrapper.wrap(printable(text)))
