"""Where the launch starts and ends in each of its passes."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from sampler.readers._ncu.activity import Activity, any_activity, sm_activity
from sampler.readers._ncu.passes import Pass, Span

# The most by which gpu__time_duration.sum exceeds a bracket through launch overhead alone.
OVERHEAD_NS = 12_000
_SWITCH_TO_START_NS = 3_000  # a kernel starts 2 to 5 µs after its context gets the GPU
_SLACK_NS = 2_000  # blocks are counted just before the SMs wake, and their caches just after
_SHORTEST_REPLAY = 0.9  # of the duration: activity that stops sooner may only have paused


@dataclass(frozen=True)
class Bracket:
    samples: Pass  # with the time of other contexts cut out of the launch
    start: int
    end: int
    inferred: bool = False
    preempted: bool = False

    @property
    def is_whole(self) -> bool:
        edges = self.samples.edges
        inside = list(self.samples.rows(self.start, self.end).columns.values())
        has_holes = np.isnan(inside).all(axis=0).any()
        return bool(edges[0] <= self.start and self.end <= edges[-1]) and not has_holes

    def window(self, duration_ns: int) -> Span:
        """The stretch of this pass that stands for the launch's `duration_ns`.

        The duration includes launch overhead that a bracket leaves out. Nsight Compute's own
        percentages are over that time too, so the idle samples after the bracket make it up.
        """
        end = min(self.start + duration_ns, self.end + OVERHEAD_NS, int(self.samples.edges[-1]))
        switches_out = [until for _, until in self.samples.residencies if until >= self.end]
        return self.start, max(self.end, min([end, *switches_out]))


def find_brackets(passes: list[Pass], duration_ns: int | None) -> list[Bracket | None]:
    """A bracket for each pass, or None where nothing shows when the launch ran."""
    found = [
        _stated(each, each.workload) if each.workload else _from_sm_activity(each, duration_ns)
        for each in passes
    ]
    lead = next((lead for each in found if each and (lead := _early_activity(each))), 0)
    found = [_started_earlier(each, lead) if each else None for each in found]
    guide = next((each for each in found if each), None)
    return [
        _widened(bracket, _SLACK_NS) if bracket else _guided(samples, guide, duration_ns)
        for bracket, samples in zip(found, passes, strict=True)
    ]


def _widened(bracket: Bracket, reach_ns: int) -> Bracket:
    """Take in what the SMs counted just outside, while the launch's context held the GPU."""
    activity = any_activity(bracket.samples)
    if activity is None:
        return bracket
    start, end = activity.widened((bracket.start, bracket.end), reach_ns)
    for since, until in bracket.samples.residencies:
        if since <= bracket.start and bracket.end <= until:
            start, end = max(start, since), min(end, until)
    return replace(bracket, start=start, end=end)


def _stated(samples: Pass, workload: Span) -> Bracket:
    away = [
        span for span in _absences(samples) if workload[0] <= span[0] and span[1] <= workload[1]
    ]
    end = workload[1] - sum(until - since for since, until in away)
    return Bracket(samples.without(away), workload[0], end, preempted=bool(away))


def _early_activity(bracket: Bracket) -> int:
    """How long before its start timestamp the kernel ran, as it can on B200."""
    activity = None if bracket.inferred else sm_activity(bracket.samples)
    if activity is None:
        return 0
    for first, after in zip(*activity.runs(), strict=True):
        # In the sample that holds the timestamp, earlier work is counted anyway.
        if activity.edges[first + 1] <= bracket.start < activity.edges[after]:
            lead = bracket.start - activity.onset(first)
            return lead if lead <= OVERHEAD_NS else 0
    return 0


def _started_earlier(bracket: Bracket, lead: int) -> Bracket:
    if bracket.inferred:
        return bracket
    switches_in = [since for since, _ in bracket.samples.residencies if since <= bracket.start]
    return replace(bracket, start=max([bracket.start - lead, *switches_in]))


def _absences(samples: Pass) -> list[Span]:
    return [(left[1], right[0]) for left, right in pairwise(samples.residencies)]


def _own_time(samples: Pass, duration_ns: int | None) -> tuple[Pass, int | None, list[int]]:
    """The samples from the switch that let the launch run, that switch, and any cuts made."""
    if not samples.residencies:
        return samples, None, []
    switch_in = samples.residencies[0][0]
    held = 0
    for since, until in reversed(samples.residencies):
        held += max(min(until, int(samples.edges[-1])) - since, 0)
        if duration_ns is not None and held >= _SHORTEST_REPLAY * duration_ns:
            switch_in = since
            break
    own = samples.without([span for span in _absences(samples) if span[0] > switch_in])
    *cuts, switch_out = (until for since, until in own.residencies if since >= switch_in)
    own = replace(own.rows(switch_in, switch_out), residencies=((switch_in, switch_out),))
    return (own, switch_in, cuts) if len(own.edges) > 1 else (samples, None, [])


def _from_sm_activity(samples: Pass, duration_ns: int | None) -> Bracket | None:
    own, switch_in, cuts = _own_time(samples, duration_ns)
    activity = sm_activity(own)
    if activity is None:
        return None
    return _inferred(own, _busy_span(activity, duration_ns, switch_in), cuts)


def _guided(samples: Pass, guide: Bracket | None, duration_ns: int | None) -> Bracket | None:
    """Take from another pass the kernel's length, and how long after the switch it starts."""
    delay, length = _SWITCH_TO_START_NS, duration_ns
    if guide is not None:
        length = guide.end - guide.start
        switches = [since for since, _ in guide.samples.residencies if since <= guide.start]
        delay = guide.start - max(switches) if switches else delay
    if length is None:
        return None
    own, switch_in, cuts = _own_time(samples, duration_ns)
    if switch_in is not None:
        start = switch_in + delay
    elif activity := any_activity(own):
        start = activity.onset(activity.likeliest(length)[0])
    else:
        return None
    return _widened(_inferred(own, (start, start + length), cuts), OVERHEAD_NS)


def _inferred(samples: Pass, span: Span, cuts: list[int]) -> Bracket:
    preempted = any(span[0] < cut < span[1] for cut in cuts)
    return Bracket(samples, *span, inferred=True, preempted=preempted)


def _busy_span(activity: Activity, duration_ns: int | None, switch_in: int | None) -> Span:
    first, last = activity.likeliest(duration_ns)
    if duration_ns is None:
        start, end = activity.onset(first), activity.finish(last)
    else:
        start = _start(activity, first, last, duration_ns, switch_in)
        end = _end(activity, first, last, start + duration_ns)
        sampled_until = int(activity.edges[-1])
        if sampled_until + OVERHEAD_NS < start + _SHORTEST_REPLAY * duration_ns:
            end = start + duration_ns
    # Busy in the last sample: the kernel was whole only if something shows that it ended there.
    is_open = activity.outlasts_samples(last) if last - first >= 2 else switch_in is None
    if activity.is_last(last) and is_open:
        end = max(end, int(activity.edges[-1]) + 1)
    return start, max(end, start + 1)


def _start(
    activity: Activity, first: int, last: int, duration_ns: int, switch_in: int | None
) -> int:
    earliest, latest = int(activity.edges[first]), activity.onset(first)
    is_short = last - first < 2  # no sample is busy throughout, so there is no level to go by
    if is_short:
        share = activity.density[first] / activity.density[first : last + 1].sum()
        latest = max(int(activity.edges[first + 1]) - round(duration_ns * float(share)), earliest)
    if switch_in is None or (first > 0 and switch_in < earliest - OVERHEAD_NS):
        is_open = first == 0 and latest == earliest  # it may have begun before sampling did
        return min(latest, activity.finish(last) - duration_ns) if is_open else latest
    if is_short and activity.is_last(last):
        latest = int(activity.edges[first + 1]) - 1
    expected = switch_in + _SWITCH_TO_START_NS
    return min(expected if first == 0 else max(expected, earliest), latest)


def _end(activity: Activity, first: int, last: int, expected: int) -> int:
    if activity.is_last(last) and expected > activity.edges[-1]:
        return expected
    if last - first < 2:
        return int(np.clip(expected, activity.edges[last] + 1, activity.edges[last + 1]))
    return activity.finish(last)
