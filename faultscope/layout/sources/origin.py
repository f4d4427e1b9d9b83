"""What a file's place tells: its other names, the digest that it should have, and how to fetch it anew."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from faultscope.base.errors import InputError, option
from faultscope.base.files import shard_names
from faultscope.layout.sources import hub_cache, ollama
from faultscope.layout.sources.base import Source
from faultscope.layout.sources.local import LocalFile

_MAX_LINKS = 40
_TYPED_DIGEST = re.compile(r"(?:sha256[-:])?([0-9a-f]{64})")


@dataclass(frozen=True)
class Digest:
    """The SHA-256 that one file should have."""

    sha256: str
    origin: str
    """Finishes the words "the SHA-256 from"."""


def link_chain(path: Path) -> list[Path]:
    """A path and each one that its links lead through, in folders that are spelled without links."""
    chain = [Path(os.path.realpath(path.parent)) / path.name]
    while chain[-1].is_symlink() and len(chain) < _MAX_LINKS:
        target = chain[-1].parent / chain[-1].readlink()
        chain.append(Path(os.path.realpath(target.parent)) / target.name)
    return chain


def names_of(path: Path) -> list[Path]:
    """The paths of one file: the given one, those that it leads through, and a cached blob's links."""
    chain = link_chain(path)
    if not any(map(hub_cache.SnapshotFile.at, chain)):
        links = next(filter(None, map(hub_cache.links_to, chain)), [])
        chain += [name for link in links for name in link_chain(link)]
    return list(dict.fromkeys([path, *chain]))


def best_name(path: Path) -> Path:
    """Whichever name of a file has the most of its set of shards beside it."""

    def set_size(name: Path) -> int:
        return sum(name.with_name(shard).is_file() for shard in shard_names(name.name))

    return max(names_of(path), key=set_size)


def expected_digest(source: Source) -> Digest | None:
    """The digest that one file's name or store vouches for. The file is not read."""
    if not isinstance(source, LocalFile):
        return None
    names = names_of(source.path)
    for name in names:
        if match := ollama.BLOB_NAME.fullmatch(name.name.removesuffix(".gguf")):
            return Digest(match["sha256"].lower(), "its blob's name" if ollama.is_blob(name) else "its name")
        if sha256 := hub_cache.blob_sha256(name):
            return Digest(sha256, "Hugging Face's cache")
    if sha256 := hub_cache.noted_sha256(link_chain(source.path)[-1], source.version.modified_ns / 1e9):
        return Digest(sha256, "Hugging Face's note of its download")
    return None


def claimed_sha256(source: Source) -> str | None:
    """A server's word for a file's SHA-256. Bytes that have it are that file, but it may be another hash."""
    return getattr(source, "claimed_sha256", None)


def given_digests(texts: Iterable[str], n_files: int) -> tuple[Digest, ...]:
    """What a user gave as `sha256`: nothing, or one digest for each of a model's files, in order."""
    digests = []
    for text in texts:
        match = _TYPED_DIGEST.fullmatch(text.strip().lower())
        if not match:
            raise InputError(f"{option('sha256')} takes 64 hexadecimal digits, not {text[:100]!r}.")
        digests.append(Digest(match[1], option("sha256")))
    if len(digests) not in (0, n_files):
        raise InputError(
            f"{option('sha256')} takes one digest for each of the model's files, in order. "
            f"It has {n_files:,}, and {len(digests):,} were given."
        )
    return tuple(digests)


def refetch_command(source: Source, *, alone: bool = False) -> str | None:
    """A shell command that replaces a cached file, and unless `alone` the rest of its set, by a download."""
    if isinstance(source, ollama.Blob):
        return source.part.refetch_command((source.part.blobs[source.index],) if alone else source.part.blobs)
    return refetch_command_at(source.path, alone=alone) if source.path else None


def refetch_command_at(path: Path, *, alone: bool = False) -> str | None:
    for name in names_of(path.absolute()):
        if cached := hub_cache.SnapshotFile.at(name):
            return cached.refetch_command([name.name] if alone else shard_names(name.name))
        if listed := ollama.part_at(name):
            return listed[0].refetch_command((name,) if alone else listed[0].blobs)
    return None


def with_refetch_advice(message: str, source: Source) -> str:
    """Add how to fetch a cached file anew, since the usual way would hand back the same bytes."""
    command = refetch_command(source)
    return f"{message} To fetch it anew, run `{command}`." if command else message


def as_argument(source: Source) -> str:
    """The word that names a source in a printed command."""
    if isinstance(source, ollama.Blob):
        return source.part.argument(source.index)
    return f"./{source.name}" if source.name.startswith("-") else source.name
