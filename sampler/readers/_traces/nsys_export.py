"""Turns a .nsys-rep report into SQLite with NVIDIA's own `nsys`, the only documented way in."""

from __future__ import annotations

import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sampler.errors import FileFormatError, LibraryError

REPORT_MAGIC = b"NVIDIA Tegra Profiler Report"

_TIMEOUT_S = 3600
_INSTALLED = ("usr/local/cuda*/bin/nsys", "opt/nvidia/nsight-systems*/*/bin/nsys")
_IN_NSIGHT_COMPUTE = ("host/target-linux-x64/nsys", "nsight-compute*/host/target-linux-x64/nsys")


def find_nsys() -> Path | None:
    """`nsys` from PATH, a usual place, or the Nsight Compute whose `ncu` is on PATH."""
    if on_path := shutil.which("nsys"):
        return Path(on_path)
    places = [(Path("/"), pattern) for pattern in _INSTALLED]
    if ncu := shutil.which("ncu"):
        roots = Path(ncu).resolve().parents[:2]
        places += [(root, pattern) for root in roots for pattern in _IN_NSIGHT_COMPUTE]
    for root, pattern in places:
        if found := sorted(root.glob(pattern)):
            return found[-1]
    return None


@contextmanager
def exported(report: Path) -> Iterator[Path]:
    """A temporary SQLite export of `report`."""
    nsys = find_nsys()
    if nsys is None:
        target = report.with_suffix(".sqlite")
        command = shlex.join(["nsys", "export", "--type", "sqlite", "-o", str(target), str(report)])
        raise LibraryError(
            f"{report} is an Nsight Systems report, which only nsys can open, and there is no "
            f"nsys on PATH. Install Nsight Systems, or load the file that this makes: {command}"
        )
    with tempfile.TemporaryDirectory(prefix="sampler-nsys-") as folder:
        # nsys goes by the extension, and expands % in paths.
        Path(folder, "report.nsys-rep").symlink_to(report.resolve())
        arguments = ["export", "--type=sqlite", "--output=report.sqlite", "report.nsys-rep"]
        try:
            result = subprocess.run(
                [nsys.absolute(), *arguments],
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                timeout=_TIMEOUT_S,
                check=False,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise LibraryError(
                f"{nsys} did not export {report} ({error}). Export it to SQLite yourself."
            ) from error
        database = Path(folder, "report.sqlite")
        if result.returncode or not database.exists():
            said = " ".join(result.stdout.decode(errors="replace").split("\r")[-1].split())[-400:]
            raise FileFormatError(
                f"{nsys} cannot export {report}: {said or f'exit code {result.returncode}'}. "
                "The report is damaged, or needs an nsys as new as the one that recorded it."
            )
        yield database
