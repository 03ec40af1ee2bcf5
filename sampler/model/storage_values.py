"""Python values as strict JSON, exactly. What JSON cannot say becomes an object tagged "$"."""

from __future__ import annotations

import json
import math
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from sampler.errors import UsageError

T = TypeVar("T")


def to_json(value: Any) -> Any:
    if isinstance(value, np.bool_ | np.integer | np.floating):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"$": "float", "value": repr(value)}
    if value is None or isinstance(value, str | int | float):
        return value
    if value is pd.NA:
        return {"$": "NA"}
    if isinstance(value, list):
        return [to_json(item) for item in value]
    if isinstance(value, tuple):
        return {"$": "tuple", "value": to_json(list(value))}
    if isinstance(value, dict):
        if all(isinstance(key, str) and key != "$" for key in value):
            return {key: to_json(item) for key, item in value.items()}
        return {"$": "dict", "value": to_json([list(pair) for pair in value.items()])}
    raise UsageError(
        f"a value of type {type(value).__name__} cannot be stored. Convert it to text or a number."
    )


def from_json(value: Any) -> Any:
    if isinstance(value, list):
        return [from_json(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "$" not in value:
        return {key: from_json(item) for key, item in value.items()}
    if value["$"] == "NA":
        return pd.NA
    return {"float": float, "tuple": tuple, "dict": dict}[value["$"]](from_json(value["value"]))


def dump(document: Any) -> bytes:
    """ASCII with escapes, so that even a name that is not valid Unicode survives."""
    return json.dumps(document, allow_nan=False, separators=(",", ":")).encode("ascii")


def expect(value: Any, kind: type[T], what: str) -> T:
    """Check the type of something read from a file."""
    if not isinstance(value, kind):
        raise ValueError(f"{what} is {type(value).__name__}, not {kind.__name__}")
    return value
