"""How long a large Nsight Systems export takes to read, against only fetching its rows.

Usage: python benchmarks/nsys_load.py [LAUNCHES]
"""

import sqlite3
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from sampler.readers import nsys

THREAD = 100 << 24 | 100
SHAPE = ", ".join(f"32 AS {shape}{axis}" for shape in ("grid", "block") for axis in "XYZ")
# By table: its columns, of launch n, and the launches that get a row.
TABLES = {
    "CUPTI_ACTIVITY_KIND_KERNEL": (
        f"n * 10000 + 50 AS start, n * 10000 + 9000 AS end, 0 AS deviceId, 7 AS streamId, "
        f"n AS correlationId, {100 << 24} AS globalPid, n % 100 AS demangledName, {SHAPE}, "
        "n % 100 AS mangledName, 32 AS registersPerThread, 0 AS staticSharedMemory, "
        "0 AS dynamicSharedMemory",
        "1",
    ),
    "CUPTI_ACTIVITY_KIND_RUNTIME": (
        f"n * 10000 AS start, n * 10000 + 40 AS end, {THREAD} AS globalTid, n AS correlationId, "
        "1 AS nameId",
        "1",
    ),
    "NVTX_EVENTS": (
        f"n * 10000 AS start, n * 10000 + 95000 AS end, 59 AS eventType, {THREAD} AS globalTid, "
        "'layer ' || (n % 1000) AS text",
        "n % 10 = 0",
    ),
    "StringIds": ("n - 1 AS id, 'kernel_' || n AS value", "n <= 100"),
}


def main(launches: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "large.sqlite")
        with closing(sqlite3.connect(path)) as database:
            for table, (columns, condition) in TABLES.items():
                database.execute(
                    f"CREATE TABLE {table} AS WITH RECURSIVE launch(n) AS "
                    f"(SELECT 1 UNION ALL SELECT n + 1 FROM launch WHERE n < {launches}) "
                    f"SELECT {columns} FROM launch WHERE {condition}"
                )
            started = time.process_time()
            for table in TABLES:
                database.execute(f"SELECT * FROM {table}").fetchall()
            fetching = time.process_time() - started
        started = time.process_time()
        data = nsys.read(path)
        reading = time.process_time() - started
    print(
        f"{len(data.kernels):,} launches, {len(data.calls):,} calls, {len(data.spans):,} ranges: "
        f"{reading:.1f} s of CPU, {reading / fetching:.2f} times a bare fetch of the rows"
    )


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000)
