"""What the zoo's commands return."""

import contextlib

import msgspec

from faultscope.base.errors import SourceError
from faultscope.zoo.cache import BuildRecord, ZooShelf, stored_records
from faultscope.zoo.manifest import ManifestEntry
from faultscope.zoo.recipe import QUANTS, VARIANTS


class ZooModel(msgspec.Struct, frozen=True):
    name: str
    checkpoint: ManifestEntry
    files: list[str]
    """Those in the cache."""


class ZooListing(msgspec.Struct, frozen=True):
    models: list[ZooModel]
    files: list[str]
    """Every model's cached files."""
    quants: list[str]
    variants: dict[str, str]


class ZooBuild(msgspec.Struct, frozen=True):
    files: list[str]
    records: list[BuildRecord]
    """How each of `files` was made."""


def list_models(entries: dict[str, ManifestEntry]) -> ZooListing:
    """The manifests' models, then any other that has files in the cache, under the name that builds it."""
    models = [ZooModel(name, entry, _cached(name, entry)) for name, entry in entries.items()]
    shown = {file for model in models for file in model.files}
    for name, entry in dict.fromkeys((record.model, record.checkpoint) for record in stored_records()):
        if files := [file for file in _cached(name, entry) if file not in shown]:
            models.append(ZooModel(entry.source, entry, files))
            shown.update(files)
    return ZooListing(models, [file for m in models for file in m.files], list(QUANTS), dict(VARIANTS))


def _cached(name: str, entry: ManifestEntry) -> list[str]:
    # A checkpoint folder that is gone should not hide the other models.
    with contextlib.suppress(SourceError):
        return [str(path) for path in sorted(ZooShelf(name, entry).folder.glob(f"{name}-*.gguf"))]
    return []
