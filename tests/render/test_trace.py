import json
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
from support.files import AWKWARD_NAMES, make_data

import sampler
from sampler.model import tables
from sampler.model.data import RecordingData
from sampler.model.findings import Finding


def check_format(events):
    """The Trace Event Format's rules for the phases that sampler writes."""
    slices, flows = defaultdict(list), defaultdict(list)
    for event in events:
        assert [type(event[key]) for key in ("name", "pid", "tid")] == [str, int, int]
        assert event["ts"] >= 0
        start = round(event["ts"] * 1000)
        if event["ph"] == "X":
            assert event["dur"] >= 0
            slices[event["pid"], event["tid"]].append((start, start + round(event["dur"] * 1000)))
        elif event["ph"] == "C":
            assert [type(value) for value in event["args"].values()] == [float]
        elif event["ph"] == "M":
            assert event["name"] in ("process_name", "thread_name")
            assert event["args"]["name"]
        elif event["ph"] == "i":
            assert event["s"] in ("g", "p", "t")
        else:
            flows[event["id"]].append((event["ph"], (event["pid"], event["tid"]), start))
    for thread in slices.values():
        open_until = []
        for start, end in sorted(thread, key=lambda pair: (pair[0], -pair[1])):
            open_until = [other for other in open_until if other > start]
            assert all(end <= other for other in open_until), "slices of a thread must nest"
            open_until.append(end)
    for flow in flows.values():
        assert [phase for phase, _, _ in flow] == ["s", "f"]
        assert flow[0][2] <= flow[1][2]
        assert all(any(a <= at <= b for a, b in slices[thread]) for _, thread, at in flow)
    assert set(slices) == {(e["pid"], e["tid"]) for e in events if e["name"] == "thread_name"}


@pytest.fixture
def trace_of(tmp_path):
    def export(data):
        sampler.Recording(data).export(tmp_path / "t.json")
        trace = json.loads((tmp_path / "t.json").read_text("utf-8"), parse_constant=pytest.fail)
        check_format(trace["traceEvents"])
        return trace

    return export


def select(trace, **wanted):
    return [event for event in trace["traceEvents"] if wanted.items() <= event.items()]


def test_all_work_is_there_in_microseconds(trace_of):
    trace = trace_of(make_data(AWKWARD_NAMES, start=1_000_001))
    kernels = select(trace, cat="kernel")
    assert [event["name"] for event in kernels] == AWKWARD_NAMES
    assert (kernels[1]["ts"], kernels[1]["dur"]) == (1200.001, 100)
    assert {"dram_read_bytes": 1e7, "region": "step"}.items() <= kernels[1]["args"].items()
    assert "registers" not in kernels[1]["args"]
    assert [event["name"] for event in select(trace, cat="transfer")] == ["HtoD"]
    assert [event["name"] for event in select(trace, cat="region")] == ["step"]
    assert len(select(trace, cat="call")) == len(select(trace, ph="f")) == len(kernels)
    assert select(trace, name="dram_read_bytes")[0]["args"] == {"per second": 1e11}
    assert select(trace, name="telemetry power_w")[0]["args"] == {"value": 312.5}
    assert not select(trace, cat="hole")


def test_holes_are_marked_and_get_no_values(trace_of):
    data = make_data(start=1_000_000)
    data.samples.loc[22:24, "sm_active_pct"] = np.nan
    trace = trace_of(replace(data, samples=data.samples.drop([2, 3, *range(45, 60)])))
    times = {event["ts"] for event in select(trace, name="sm_active_pct")}
    assert times == {1000 + 10 * n for n in range(45) if n not in (2, 3, 22, 23, 24)}
    holes = [(e["ts"], e["dur"], e["args"]["metrics"]) for e in select(trace, cat="hole")]
    every = "sm_active_pct, dram_read_bytes, sm_clock_hz"
    assert holes == [(1020, 20, every), (1220, 30, "sm_active_pct"), (1450, 50, every)]


def test_crossing_work_gets_lanes_and_nested_regions_share_one(trace_of):
    data = make_data()
    data.kernels["end_ns"] += 150_000
    spans = {
        "id": [0, 1, 2],
        "path": ["a", "a/b", "c"],
        "start_ns": [0, 0, 5],
        "end_ns": [9, 4, 12],
    }
    trace = trace_of(replace(data, spans=tables.SPANS.frame(spans)))
    first, second, third = (event["tid"] for event in select(trace, cat="kernel"))
    assert first == third != second
    outer, inner, crossing = (event["tid"] for event in select(trace, cat="region"))
    assert outer == inner != crossing


def test_no_arrow_points_back_in_time(trace_of):
    data = make_data()
    data.calls.loc[1, ["start_ns", "end_ns"]] += 6000
    assert len(select(trace_of(data), ph="f")) == 2


def test_names_are_utf8_and_escaped_only_where_they_must_be(trace_of, tmp_path):
    trace = trace_of(make_data(["核"], findings=(Finding("throttled", "\udcff"),)))
    assert "核".encode() in (tmp_path / "t.json").read_bytes()
    assert select(trace, name="throttled")[0]["args"] == {"message": "\udcff"}


def test_negative_times_are_shifted_and_the_origin_says_so(trace_of):
    trace = trace_of(make_data(origin_ns=10**18))
    assert select(trace, cat="kernel")[0]["ts"] == 6
    assert int(trace["otherData"]["origin_ns"]) == 10**18 - 6000


def test_findings_show_even_with_nothing_else(trace_of):
    trace = trace_of(RecordingData("live", findings=(Finding("throttled", "Hot."),)))
    assert select(trace, name="throttled")[0]["args"] == {"message": "Hot."}
