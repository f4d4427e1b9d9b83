"""Strict JSON."""

import json
import math
import os
from typing import Any

import msgspec


def to_json(result: object) -> str:
    """One ASCII document, in which a number that is not finite is null."""
    plain = msgspec.to_builtins(result, enc_hook=os.fspath, str_keys=True)
    try:
        text = json.dumps(plain, allow_nan=False)
    except ValueError:
        text = json.dumps(plain := _finite(plain))
    # json's own indenting is slow, but only it takes a file name that is no Unicode.
    try:
        return msgspec.json.format(text, indent=2)
    except msgspec.DecodeError:
        return json.dumps(plain, indent=2)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
