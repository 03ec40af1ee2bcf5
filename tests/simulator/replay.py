"""Converts a recording into the file that `run --replay` plays."""

import pandas as pd

# A portable column reaches the client through the quantity that its counters are computed from.
# "%" marks a percentage of that quantity's peak. A series with an NVIDIA name is handed on as is.
QUANTITIES = {
    "sm_active_pct": "sm_ns%",
    "sm_issue_pct": "instructions%",
    "tensor_pct": "tensor_ns%",
    "dram_read_bytes": "dram_read_bytes",
    "dram_write_bytes": "dram_write_bytes",
    "blocks_launched": "blocks_launched",
    "sm_clock_hz": "sm_clock_hz",
    "dram_clock_hz": "dram_clock_hz",
}
KINDS = ["kernel", "HtoD", "DtoH", "DtoD", "HtoH", "PtoP", "memset"]  # Operation::Kind
NUMBERS = [
    *("start_ns", "end_ns", "stream", "kind", "bytes"),
    *(f"{shape}_{axis}" for shape in ("grid", "block") for axis in "xyz"),
    *("registers", "shared_bytes"),
]


def write(data, path, device=None):
    """Write one device's part of a `RecordingData`; by default, the first that has samples."""
    if data.samples.empty:
        raise ValueError("the recording has no samples to replay")
    if device is None:
        device = data.samples["device"].min()
    samples = data.samples[data.samples["device"] == device].sort_values("start_ns")
    work = _work(data, device)
    origin = pd.concat([samples["start_ns"], work["start_ns"]]).min()
    names = [name for name in data.metrics if name in QUANTITIES or "__" in name]
    with path.open("w") as file:
        print("columns", *(QUANTITIES.get(name, name) for name in names), sep="\t", file=file)
        for tag, table in ("sample", samples[["start_ns", "end_ns", *names]]), ("work", work):
            rows = table.assign(start_ns=table.start_ns - origin, end_ns=table.end_ns - origin)
            for row in rows.itertuples(index=False):
                print(tag, *row, sep="\t", file=file)


def _work(data, device):
    kernels = data.kernels[data.kernels["device"] == device]
    name = kernels["mangled_name"].astype(object).fillna(kernels["name"].astype(object))
    transfers = data.transfers[data.transfers["device"] == device]
    parts = [
        kernels.assign(kind=0, name=name),
        transfers.assign(kind=[KINDS.index(kind) for kind in transfers["kind"]], name="-"),
    ]
    return pd.concat(
        part.reindex(columns=NUMBERS).fillna(0).astype("int64").assign(name=part["name"])
        for part in parts
    )
