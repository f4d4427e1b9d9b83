"""The commands that findings advise. Each runs as printed, and writes a copy beside the model."""

import itertools
import os
from collections.abc import Mapping
from pathlib import Path

from faultscope.integrity.findings import Remedies
from faultscope.layout.container.vocabulary import Token
from faultscope.report.text import quoted_command

_LONGEST_TOKEN_SHOWN = 80


def quoted_token(token: Token) -> str:
    if token.text is None:
        return f"token {token.id}"
    return f"token {token.id} {token.text[:_LONGEST_TOKEN_SHOWN]!r}"


def copy_path(path: str, label: str) -> str:
    """A free name for a changed copy. It stays out of caches, whose owners would delete it."""
    file = Path(path)
    cached = file.name.startswith("sha256") or "blobs" in file.parts or "snapshots" in file.parts
    stem = f"./model-{label}" if cached else str(file.with_name(f"{file.stem}-{label}"))
    names = (f"{stem}{f'-{number}' if number > 1 else ''}.gguf" for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))


def _spelt(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def with_keys(values: Mapping[str, int], remedies: Remedies) -> str:
    """A sentence on making a copy in which keys have these values. Empty for a set of shards."""
    if not remedies.path:
        return ""
    settings = (f"{key}={_spelt(value)}" for key, value in values.items())
    words = ["faultscope", "set-keys", remedies.path, *settings, "-o", copy_path(remedies.path, "fixed")]
    return f"For a fixed copy, run {quoted_command(*words)}."


def by_setting(values: Mapping[str, int], remedies: Remedies) -> str:
    """Sentences on setting keys to values that llama.cpp's loader has accepted."""
    settings = " and ".join(f"{key} = {value}" for key, value in values.items())
    return f"With {settings} it loads. {with_keys(values, remedies) or 'Convert it again.'}"


def keys_set_lines(output: str, keys: Mapping[str, float], before: Mapping[str, object]) -> list[str]:
    earlier = {key: "absent" if value is None else _spelt(value) for key, value in before.items()}
    return [
        f"wrote {output}",
        *(f"  {key} = {_spelt(value)}, was {earlier[key]}" for key, value in keys.items()),
    ]
