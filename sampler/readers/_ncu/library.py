"""Finding NVIDIA's `ncu_report` module, and having it read a report."""

from __future__ import annotations

import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

from sampler.errors import FileFormatError, LibraryError
from sampler.readers._ncu import worker
from sampler.readers._ncu.results import SERIES_NAME, Result, Series

INSTALL_ROOTS = (Path("/opt/nvidia"), Path("/usr/local"), Path("/usr/local/cuda"), Path("/usr/lib"))
_INSTALL_PATTERNS = ("nsight-compute*", "nsight-compute/*", "NVIDIA-Nsight-Compute*")
_MODULE = "extras/python/ncu_report.py"
_ADVICE = "Run `pip install ncu-report`, or put Nsight Compute's `ncu` on PATH."


def module_folder(path: Path) -> Path:
    """The folder to import `ncu_report` from: the package's, or else Nsight Compute's."""
    spec = importlib.util.find_spec("ncu_report")
    if spec is not None and spec.origin is not None:
        return Path(spec.origin).parents[1 if spec.submodule_search_locations else 0]
    for folder in installations():
        if (folder / _MODULE).is_file():
            return (folder / _MODULE).parent
    raise LibraryError(f"Reading {path} needs NVIDIA's ncu_report module. {_ADVICE}")


def installations() -> list[Path]:
    """That of the `ncu` on PATH, and then the others, newest first."""
    found = shutil.which("ncu")
    own = list(Path(found).resolve().parents[:3]) if found else []
    homes = [Path(home) for name in ("CUDA_HOME", "CUDA_PATH") if (home := os.environ.get(name))]
    others = [
        folder
        for root in (*own[1:2], *homes, *INSTALL_ROOTS)
        for pattern in _INSTALL_PATTERNS
        for folder in root.glob(pattern)
    ]
    return own + sorted(others, key=_version, reverse=True)


def _version(folder: Path) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", folder.name)]


def read_results(report: Path, scratch: Path, path: Path) -> list[Result]:
    """The results in `report`, a stream at a time. Errors name `path`."""
    folder, output = module_folder(path), scratch / "results.jsonl"
    arguments = [worker.__file__, folder, report, output, SERIES_NAME.pattern]
    run = subprocess.run(
        [sys.executable, "-I", "-S", "-B", *map(str, arguments)],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
    cause = (run.stderr.strip().splitlines() or [f"exit status {run.returncode}"])[-1]
    if run.returncode == worker.UNUSABLE_MODULE:
        raise LibraryError(f"The ncu_report module in {folder} does not load ({cause}). {_ADVICE}")
    if run.returncode:
        raise FileFormatError(
            f"{path}: it is damaged or too new: NVIDIA's ncu_report failed on it ({cause}). "
            "Copy it again, or run `pip install --upgrade ncu-report`."
        )
    with output.open() as lines:
        return [_result(line) for line in lines]


def _result(line: str) -> Result:
    fields = json.loads(line)
    for part in ("values", "units"):  # thousands of names, the same in every result
        fields[part] = {sys.intern(name): value for name, value in fields[part].items()}
    fields["series"] = {
        name: Series(np.array(times, np.int64), np.array(values, np.float64))
        for name, (times, values) in fields["series"].items()
    }
    fields["groups"] = {int(group): names for group, names in fields["groups"].items()}
    fields["ranges"] = tuple(fields["ranges"])
    return Result(**fields)
