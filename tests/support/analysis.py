"""Small recordings written by hand, and random ones whose truth is known."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from sampler.metrics.catalogue import describe
from sampler.model import tables
from sampler.model.data import Device, RecordingData
from sampler.model.metric import Domain, Kind, Metric
from sampler.recording import Recording

US = 1000
HIT_RATE = {
    "hits": Metric("hits", Kind.AMOUNT, Domain.CACHE, hidden=True),
    "lookups": Metric("lookups", Kind.AMOUNT, Domain.CACHE, hidden=True),
    "l2_hit_pct": replace(
        describe("l2_hit_pct"), numerator="hits", denominator="lookups", scale=100
    ),
}


def grid(interval_us=100, **columns):
    """Contiguous samples from time 0."""
    frame = pd.DataFrame(columns)
    starts = np.arange(len(frame)) * interval_us * US
    return frame.assign(start_ns=starts, end_ns=starts + interval_us * US)


def timed(*brackets_us, **columns):
    """A row per (start, end) in µs."""
    starts, ends = (np.array(brackets_us).reshape(-1, 2).T * US).astype(np.int64)
    return pd.DataFrame({"start_ns": starts, "end_ns": ends, **columns})


def launches(*brackets_us, **columns):
    return timed(*brackets_us, **{"name": [f"k{n}" for n in range(len(brackets_us))], **columns})


def build(samples=None, kernels=None, metrics=None, peaks=None, **fields):
    """A recording straight from the model, which raises no warnings."""
    fields |= {"samples": samples, "kernels": kernels}
    for name in ("samples", "kernels", "transfers", "calls", "spans", "telemetry"):
        frame, schema = fields.pop(name, None), getattr(tables, name.upper())
        if frame is not None:
            needs_device = schema.dtypes.get("device") == "int64" and "device" not in frame
            fields[name] = schema.frame(frame.assign(device=0) if needs_device else frame)
    names = [name for name in fields.get("samples", ()) if name not in tables.SAMPLES.dtypes]
    if names:
        fields["samples"] = fields["samples"].astype(dict.fromkeys(names, float))
    fields.setdefault("devices", (Device(0, peaks=peaks or {}),))
    described = {name: describe(name) for name in names} | (metrics or {})
    return Recording(RecordingData("frames", metrics=described, **fields))


def codes(rec):
    return [finding.code for finding in rec.findings]


@dataclass
class World:
    samples: pd.DataFrame
    kernels: pd.DataFrame  # with each launch's true values as true_<metric>
    transfers: pd.DataFrame

    def recording(self, rng=None):
        """With `rng`, every table is shuffled first."""
        frames = self.samples, self.kernels, self.transfers
        if rng is not None:
            frames = [frame.iloc[rng.permutation(len(frame))] for frame in frames]
        return build(frames[0], frames[1], HIT_RATE, transfers=frames[2])


def random_world(seed, background=0.0, holes=False):
    """Streams of light and 50 times heavier kernels, some bursty, beside copies, on two devices."""
    rng = np.random.default_rng(seed)
    parts = [_random_device(rng, device, background, holes) for device in (0, 1)]
    return World(*(pd.concat(frames, ignore_index=True) for frames in zip(*parts, strict=True)))


def _random_device(rng, device, background, holes):
    streams = int(rng.integers(1, 4))
    kernels = pd.concat(
        [_random_stream(rng, 25).assign(stream=stream) for stream in range(streams)],
        ignore_index=True,
    )
    transfers = _random_stream(rng, int(rng.integers(0, 5)), gap_ns=2e6)
    transfers["kind"] = rng.choice(["HtoD", "DtoH"], len(transfers))
    transfers["bytes"] = (transfers.end_ns - transfers.start_ns) * 25

    last = max([kernels.end_ns.max(), *transfers.end_ns]) + 1000 * US
    interval = rng.choice([10, 40]) * US
    edges = np.cumsum(rng.integers(interval // 2, interval * 3 // 2, 2 * last // interval))
    edges = np.append(0, edges[edges < last])

    def counted(work, totals, bursty=False):
        """Per sample, of totals that accrue evenly, or mostly in the first or last tenth."""
        starts, ends = work.start_ns.to_numpy(), work.end_ns.to_numpy()
        done = np.clip((edges[:, None] - starts) / (ends - starts), 0, 1)
        power = rng.choice([0.1, 1, 1, 10], len(work)) if bursty else 1
        return np.diff(done**power, axis=0) @ np.asarray(totals, dtype=float)

    size, ns, sample_ns = len(kernels), kernels.end_ns - kernels.start_ns, np.diff(edges)
    heavy = rng.choice([1, 50], size)
    kernels = kernels.assign(
        name=rng.choice(list("abcd"), size),
        true_dram_read_bytes=ns * heavy * rng.uniform(5, 10, size),
        true_sm_active_pct=heavy * rng.uniform(1, 2, size) / streams,
        true_l2_hit_pct=rng.uniform(5, 95, size),
    )
    lookups = ns * rng.choice([1, 50], size)
    samples = pd.DataFrame({"start_ns": edges[:-1], "end_ns": edges[1:]}).assign(
        dram_read_bytes=counted(kernels, kernels.true_dram_read_bytes, bursty=True)
        + counted(transfers, transfers.bytes * (transfers.kind == "DtoH"))
        + background * sample_ns,
        sm_active_pct=counted(kernels, kernels.true_sm_active_pct * ns) / sample_ns,
        hits=counted(kernels, lookups * kernels.true_l2_hit_pct / 100),
        lookups=counted(kernels, lookups),
    )
    samples["l2_hit_pct"] = 100 * samples.hits / samples.lookups
    if holes:
        samples.loc[rng.random(len(samples)) < 0.01, "dram_read_bytes"] = np.nan
        samples = samples[rng.random(len(samples)) > 0.01]
    return tuple(frame.assign(device=device) for frame in (samples, kernels, transfers))


def _random_stream(rng, size, gap_ns=3e5):
    lengths = (10 ** rng.uniform(3, 6.2, size)).astype(np.int64)
    gaps = (rng.exponential(gap_ns, size) * (rng.random(size) < 0.6)).astype(np.int64)
    ends = np.cumsum(lengths + gaps)
    return pd.DataFrame({"start_ns": ends - lengths, "end_ns": ends})
