"""From what a user names to the checkpoint or GGUF that a model is built from."""

import os
import re
from pathlib import Path

from faultscope.base.errors import InputError, SourceError, option
from faultscope.base.files import StrPath, expanded
from faultscope.base.progress import log
from faultscope.layout.sources.base import NotFoundError
from faultscope.layout.sources.hub import HubFile, HubName, download_file
from faultscope.zoo.manifest import MAX_NAME_LENGTH, ManifestEntry, read_manifests
from faultscope.zoo.unquantized import open_unquantized

_REPOSITORY = re.compile(
    r"(hf:(//(models/)?)?|(https://)?(hf|huggingface)\.co/)?(?P<repo>\w[\w.-]*/\w[\w.-]*)"
    r"(@(?P<revision>refs/\w+/[\w.-]+|\w[\w.-]*))?/?",
    re.ASCII,
)
_COMMIT = re.compile("[0-9a-f]{40}")
_FORMAT_SUFFIX = re.compile(r"([-._:](b?f16|f32|fp16|fp32))?(-\d{5}-of-\d{5})?(\.gguf)?$")


def resolve(given: StrPath, manifest: StrPath | None) -> tuple[str, ManifestEntry]:
    """The name that a model's files get, and its entry. A branch is replaced by its present commit."""
    text, entries = os.fspath(given), read_manifests(manifest)
    if isinstance(given, str) and text.lower() in entries:
        return text.lower(), entries[text.lower()]
    path = expanded(text).absolute()
    repository = _REPOSITORY.fullmatch(text)
    if text and path.is_dir():
        return _file_stem(path.resolve().name), ManifestEntry(path=str(path))
    if isinstance(given, str) and repository and not path.exists() and not text.lower().endswith(".gguf"):
        name, entry = _pinned_repository(repository["repo"], repository["revision"])
    elif path.is_file() or re.search(r"[/:]|\.gguf$", text):
        name, entry = _gguf(text)
    else:
        raise InputError(
            f"The zoo has no model {text!r}. Name one of {', '.join(entries)}, a Hugging Face repository as "
            f"OWNER/REPO, a checkpoint's folder or an unquantized GGUF, or add it with {option('manifest')}."
        )
    # Under a listed model's name, its cached files serve.
    listed = (item for item in entries.items() if item[1].source.lower() == entry.source.lower())
    return next(listed, (name, entry)) if entry.repo else (name, entry)


def _pinned_repository(repo: str, revision: str | None) -> tuple[str, ManifestEntry]:
    if not _COMMIT.fullmatch(revision or ""):
        named = f"{repo}@{revision}" if revision else repo
        try:
            revision = download_file(HubName(repo, revision, "config.json")).commit
        except NotFoundError:
            raise SourceError(
                f"{named} is no folder here, and Hugging Face has no config.json under that name. Check it. "
                f"If the repository holds GGUF files, name its unquantized one as hf:{named}/FILE.gguf. "
                "If it holds a LoRA adapter, merge that into its base model first."
            ) from None
        log.info("%s is at commit %s", named, revision)
    return _file_stem(repo.partition("/")[2]), ManifestEntry(repo=repo, revision=revision)


def _gguf(text: str) -> tuple[str, ManifestEntry]:
    model = open_unquantized(text)
    first = model.sources[0]
    if isinstance(first, HubFile):
        hub_name = first.hub_name
        entry = ManifestEntry(repo=hub_name.repo, revision=first.commit, file=hub_name.file)
        return _file_stem(first.file_name), entry
    return _file_stem(Path(text.removeprefix("ollama:")).name), ManifestEntry(path=str(model.paths[0]))


def _file_stem(name: str) -> str:
    stem = _FORMAT_SUFFIX.sub("", name.lower(), count=1)
    return re.sub(r"[^a-z0-9._]+", "-", stem)[:MAX_NAME_LENGTH].strip("-._") or "model"
