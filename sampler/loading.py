"""`sampler.load`: any file that sampler can read, recognised by its contents."""

from __future__ import annotations

import os
import stat
from pathlib import Path
from tempfile import TemporaryDirectory

from sampler import readers
from sampler.errors import FileFormatError, UsageError
from sampler.model.cleaning import drop_impossible
from sampler.model.data import RecordingData
from sampler.model.findings import warn_about
from sampler.readers import _compressed
from sampler.recording import Recording


def load(path: str | os.PathLike[str]) -> Recording:
    """Read a .sampler file or another profiler's report, whatever its name.

    It may be compressed with gzip, xz or bzip2. Contents that cannot be read raise
    `FileFormatError`, and each finding that puts numbers in doubt raises a `SamplerWarning`.
    """
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"load() takes the path of a file, not a {type(path).__name__}.")
    recording = Recording(drop_impossible(_read(Path(path).expanduser())))
    warn_about(recording.findings, stacklevel=2)
    return recording


def _read(path: Path) -> RecordingData:
    head = _head(path)
    if not _compressed.is_compressed(head):
        return _read_plain(head, path)
    with TemporaryDirectory(prefix="sampler-") as folder:
        unpacked = Path(folder, path.stem if path.stem.strip(".") else "unpacked")
        _compressed.unpack(head, path, unpacked)
        try:
            return _read_plain(_head(unpacked), unpacked)
        except FileFormatError as error:
            raise FileFormatError(str(error).replace(str(unpacked), str(path))) from error.__cause__


def _head(path: Path) -> bytes:
    mode = path.stat().st_mode
    if stat.S_ISDIR(mode):
        raise FileFormatError(f"{path}: it is a directory. Give the path of one file in it.")
    if not stat.S_ISREG(mode):
        raise FileFormatError(f"{path}: it is a pipe or a device. Save it to a file and load that.")
    with path.open("rb") as file:
        head = file.read(readers.HEAD_BYTES)
    if not head:
        raise FileFormatError(f"{path}: the file is empty. Check that whatever wrote it finished.")
    return head


def _read_plain(head: bytes, path: Path) -> RecordingData:
    reader = readers.find_reader(head, path)
    if reader is not None:
        return reader.read(path)
    if head.startswith(b"version https://git-lfs"):
        raise FileFormatError(f"{path}: it is a Git LFS pointer. Fetch the file: `git lfs pull`.")
    raise FileFormatError(
        f"{path}: its format is not one that sampler reads, which are .sampler files and those of "
        "Nsight Compute, Nsight Systems and nvprof (.nvvp). Check that this is the right file."
    )
