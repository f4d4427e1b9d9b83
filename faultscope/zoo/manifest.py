"""Which models the zoo knows by name: its own, and those that users add."""

import os
import re
from importlib import resources
from pathlib import Path
from typing import Literal

import msgspec

from faultscope.base.errors import InputError
from faultscope.base.files import StrPath, expanded, read_text

MANIFEST_VARIABLE = "FAULTSCOPE_ZOO_MANIFEST"

# Names become file names.
MAX_NAME_LENGTH = 80
_NAME = re.compile(r"[a-z0-9][a-z0-9._-]*")


class ManifestEntry(
    msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True
):
    """A checkpoint or an unquantized GGUF: on Hugging Face at one commit, or on this machine."""

    repo: str | None = None
    revision: str | None = None
    path: str | None = None
    description: str = ""
    file: str | None = None
    """The GGUF in `repo`, if it isn't the checkpoint that is meant."""

    @property
    def is_gguf(self) -> bool:
        return Path(self.path).is_file() if self.path else bool(self.file)

    @property
    def source(self) -> str:
        """What names it without a manifest."""
        if self.file:
            return f"hf:{self.repo}@{self.revision}/{self.file}"
        return self.path or f"{self.repo}@{self.revision}"


class _Manifest(msgspec.Struct, forbid_unknown_fields=True):
    version: Literal[1] = 1
    models: dict[str, ManifestEntry] = {}


def built_in_entries() -> dict[str, ManifestEntry]:
    built_in = resources.files("faultscope.zoo") / "manifest.toml"
    return msgspec.toml.decode(built_in.read_bytes(), type=_Manifest).models


def read_manifests(manifest: StrPath | None = None) -> dict[str, ManifestEntry]:
    """The built-in entries, then the environment's, then `manifest`'s. The last of one name holds."""
    entries = built_in_entries()
    for path in (*os.environ.get(MANIFEST_VARIABLE, "").split(os.pathsep), manifest):
        if path:
            entries |= _read(expanded(path))
    return entries


def _read(path: Path) -> dict[str, ManifestEntry]:
    try:
        models = msgspec.toml.decode(read_text(path), type=_Manifest).models
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{path} is no zoo manifest: {error}.") from error
    return {name.lower(): _checked(path, name.lower(), entry) for name, entry in models.items()}


def _checked(manifest: Path, name: str, entry: ManifestEntry) -> ManifestEntry:
    where = f"{manifest}: the model {name!r}"
    if not _NAME.fullmatch(name) or len(name) > MAX_NAME_LENGTH:
        raise InputError(
            f"{where} needs a name of up to {MAX_NAME_LENGTH} letters, digits, dots, dashes and underscores."
        )
    if bool(entry.path) == bool(entry.repo) or (entry.path and (entry.revision or entry.file)):
        raise InputError(f"{where} needs either `repo` and `revision`, or `path`.")
    if entry.path:
        path = manifest.parent / expanded(entry.path)
        return msgspec.structs.replace(entry, path=str(path.absolute()))
    if not re.fullmatch("[0-9a-f]{40}", entry.revision or ""):
        raise InputError(
            f"{where} needs a `revision` of 40 hexadecimal digits, since branches and tags move."
        )
    return entry
