"""The commands that findings advise. Each runs as printed, and writes a copy beside the model."""

import shlex
from collections.abc import Mapping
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
    """A name for a changed copy. Beside a blob or a cached file, its owner would delete or mistake it."""
    file = Path(path)
    name = f"{file.stem}-{label}.gguf"
    if file.name.startswith("sha256") or "blobs" in file.parts or "snapshots" in file.parts:
        return f"./model-{label}.gguf"
    return str(file.with_name(name))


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


def with_special_token(job: str, token: Token, remedies: Remedies) -> str:
    if not remedies.path:
        return ""
    words = ["gguf-new-metadata", remedies.path, copy_path(remedies.path, "fixed")]
    return f"For a fixed copy, run {quoted_command(*words, '--special-token-by-id', job, str(token.id))}."
