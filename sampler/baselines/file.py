"""The baseline file. Users keep these, so every version ever written must stay readable."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from sampler.baselines.entry import Entry, Key, checked_object
from sampler.errors import FileFormatError
from sampler.model.atomic import replacing

FORMAT = "sampler-baseline"
VERSION = 1
_REMEDY = "Restore it, or delete it and save it again."


def named(name: str, root: Path) -> Path:
    return root / "gpu-baselines" / f"{name}.json"


def read(path: Path) -> list[Entry]:
    try:
        document = json.loads(path.read_bytes(), object_pairs_hook=_object, parse_constant=_refuse)
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise FileFormatError(
                f"{path}: this is not a baseline. Name a file that `pytest --gpu-save` wrote."
            )
        version = document.get("version")
        if type(version) is not int or version < 1:
            raise ValueError("its version must be a whole number, 1 or more")
        if version > VERSION:
            raise FileFormatError(
                f"{path}: this baseline has format version {version}, and this release reads up "
                f"to {VERSION}. Upgrade gpu-sampler."
            )
        return _entries(checked_object(document, "it", ("format", "version", "results"), ()))
    except (ValueError, RecursionError) as error:
        raise FileFormatError(f"{path}: this baseline is damaged: {error}. {_REMEDY}") from None


def merge(path: Path, entries: Iterable[Entry]) -> None:
    """Replace the entries of the same name and conditions, and keep all the others."""
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    with _locked(path.parent):
        kept = read(path) if path.exists() else []
        merged = {entry.key: entry for entry in (*kept, *entries)}
        results = [merged[key].to_json() for key in sorted(merged)]
        text = _layout({"format": FORMAT, "version": VERSION, "results": results}, 0)
        with replacing(path) as file:
            file.write(f"{text}\n".encode())


def _entries(document: dict[str, Any]) -> list[Entry]:
    if not isinstance(document["results"], list):
        raise ValueError("results must be a list")
    entries: dict[Key, Entry] = {}
    for number, given in enumerate(document["results"], 1):
        try:
            entry = Entry.from_json(given)
        except ValueError as error:
            raise ValueError(f"in result {number}, {error}") from None
        if entries.setdefault(entry.key, entry) is not entry:
            raise ValueError(f"it holds {entry.name!r} twice under the same conditions")
    return list(entries.values())


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):  # as a careless merge leaves it
        raise ValueError("an object has the same key twice")
    return fields


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")


def _layout(value: Any, depth: int) -> str:
    """Indented, with a figure to a line, so that a diff shows what moved."""
    members = value.values() if isinstance(value, dict) else value if type(value) is list else ()
    if depth and not any(isinstance(member, dict) for member in members):
        return json.dumps(value, allow_nan=False)
    labels = [f"{json.dumps(key)}: " if isinstance(value, dict) else "" for key in value]
    lines = [
        f"{'  ' * (depth + 1)}{label}{_layout(member, depth + 1)}"
        for label, member in zip(labels, members, strict=True)
    ]
    opening, closing = "{}" if isinstance(value, dict) else "[]"
    return "\n".join([opening, ",\n".join(lines), f"{'  ' * depth}{closing}"])


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Test runs that save at once must not lose each other's entries."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # some network file systems cannot lock a folder
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
