"""The commands that findings advise. Each runs as printed, and writes a copy beside the model."""

import itertools
import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from faultscope.container.vocabulary import Token
from faultscope.integrity.findings import Remedies

_LONGEST_TOKEN_SHOWN = 80


def quoted_token(token: Token) -> str:
    if token.text is None:
        return f"token {token.id}"
    return f"token {token.id} {token.text[:_LONGEST_TOKEN_SHOWN]!r}"


def quoted_command(*words: str) -> str:
    return f"`{shlex.join(words)}`"


def copy_path(path: str, label: str) -> str:
    """A free name for a changed copy. It stays out of caches, whose owners would delete it."""
    file = Path(path)
    cached = file.name.startswith("sha256") or "blobs" in file.parts or "snapshots" in file.parts
    stem = f"./model-{label}" if cached else str(file.with_name(f"{file.stem}-{label}"))
    names = (f"{stem}{f'-{number}' if number > 1 else ''}.gguf" for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))


def with_keys(values: Mapping[str, int], remedies: Remedies) -> str:
    """A sentence on making a copy in which keys that exist have these values. Empty for a set of shards."""
    if not remedies.path:
        return ""
    copy = copy_path(remedies.path, "fixed")
    steps = [shlex.join(["install", "-m", "644", remedies.path, copy])]
    steps += [shlex.join(["gguf-set-metadata", "--force", copy, k, str(v)]) for k, v in values.items()]
    return f"For a fixed copy, run `{' && '.join(steps)}`."


def by_setting(values: Mapping[str, int], remedies: Remedies) -> str:
    """For values that llama.cpp's loader has accepted."""
    settings = " and ".join(f"{key} = {value}" for key, value in values.items())
    return f"With {settings} it loads. {with_keys(values, remedies) or 'Convert it again.'}"


def with_new_metadata(options: Sequence[str], remedies: Remedies) -> str:
    """The same for a copy that gguf-new-metadata writes with these options."""
    if not remedies.path:
        return ""
    words = ["gguf-new-metadata", remedies.path, copy_path(remedies.path, "fixed"), *options]
    return f"For a fixed copy, run {quoted_command(*words)}."
