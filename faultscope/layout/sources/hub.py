"""Files on Hugging Face, downloaded by its own client into its own cache."""

import contextlib
import errno
import os
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from urllib.parse import quote, unquote

from faultscope.base.errors import SourceError
from faultscope.base.files import expanded, shard_name
from faultscope.base.progress import log
from faultscope.layout.sources.base import NotFoundError, UnreachableError, root_cause
from faultscope.layout.sources.local import LocalFile

_SET_CACHE = "Set HF_HOME to a folder that you can write to."
SIGN_IN = "Check its name; if it is private or gated, ask for access and set HF_TOKEN."

_HOST = r"(hf\.co|huggingface\.co)/"
_NAME = re.compile(
    rf"(hf:(//)?(models/)?|(hf:)?{_HOST})(?!{_HOST})(?P<repo>[\w.-]+/[\w.-]+)"
    r"(@(?P<revision>refs/(pr|convert)/[\w.-]+|[\w.%-]+))?"
    r"(/(?P<file>.+)|:(?P<quant>[\w.-]+))?",
    re.ASCII,
)
# A file's page or its download link, as copied from a browser.
_LINK = re.compile(rf"^({_HOST}[^/]+/[^/]+)/(?:blob|resolve)/([^?]+).*")
# Files that carry a quant's name but only accompany the model.
_COMPANION = re.compile("mmproj|mtp-|eagle3-|dflash-|dspark-")
_QUANT_WORD = re.compile(r"(^|[-_./])[it]?q\d", re.IGNORECASE)
# What llama.cpp looks for, in this order, when no quant is named.
_DEFAULT_QUANTS = ("Q4_K_M", "Q8_0")
_FILES_SHOWN = 30


def is_hub_name(name: str) -> bool:
    """Whether it starts with `hf:`, or with the hub's host as in Ollama and is no path that exists."""
    return name.startswith("hf:") or (bool(re.match(_HOST, name)) and not os.path.lexists(name))


@dataclass(frozen=True)
class HubName:
    repo: str
    revision: str | None
    file: str

    @staticmethod
    def parse(text: str) -> "HubName":
        """A name that gives a quant or nothing in place of a file is looked up in the repository."""
        text = _LINK.sub(r"\1@\3", text)
        match = _NAME.fullmatch(text)
        if not match or {"", ".", ".."} & set(re.split("[/@]", unquote(text[match.start("repo") :]))):
            raise SourceError(
                f"{text} names no file. Write hf:owner/repo/file.gguf, hf:owner/repo:Q4_K_M or "
                "hf:owner/repo@revision/file.gguf."
            )
        name = HubName(match["repo"], match["revision"] and unquote(match["revision"]), match["file"] or "")
        if name.file:
            return name
        return (
            _with_default(name) if match["quant"] in (None, "latest") else _with_quant(name, match["quant"])
        )

    def __str__(self) -> str:
        revision = self.revision or ""
        if not revision.startswith(("refs/pr/", "refs/convert/")):
            revision = quote(revision, safe="")
        return f"hf:{self.repo}{revision and f'@{revision}'}{self.file and f'/{self.file}'}"

    def url(self) -> str:
        from huggingface_hub import hf_hub_url

        with _explained(str(self)):
            return hf_hub_url(self.repo, self.file, revision=self.revision)


@dataclass(frozen=True)
class HubFile(LocalFile):
    """A downloaded file, whose sibling shards are downloaded from its commit when they are asked for."""

    hub_name: HubName
    cached_only: bool

    @property
    def commit(self) -> str:
        """The commit that the file is of. The cache keeps its files in a folder of that name."""
        return self.path.parents[len(PurePosixPath(self.hub_name.file).parts) - 1].name

    def sibling(self, file_name: str) -> "HubFile | None":
        beside = replace(self.hub_name, file=str(PurePosixPath(self.hub_name.file).with_name(file_name)))
        with contextlib.suppress(NotFoundError):
            return download_file(beside, commit=self.commit, cached_only=self.cached_only)
        return None


def parse_repository(text: str) -> HubName:
    """A name that stands for a whole repository, as a checkpoint's does."""
    match = _NAME.fullmatch(text.rstrip("/"))
    if not match or match["file"] or match["quant"]:
        raise SourceError(f"{text} names no repository. Write hf:owner/repo or hf:owner/repo@revision.")
    return HubName(match["repo"], match["revision"] and unquote(match["revision"]), "")


def _with_default(repo: HubName) -> HubName:
    """The model that llama.cpp's -hf takes: the first in a default quant, or else the first of all."""
    models = _models_in(repo)
    name = replace(repo, file=next((m for q in _DEFAULT_QUANTS for m in _in_quant(models, q)), models[0]))
    log.info("%s stands for %s", repo, name)
    return name


def _with_quant(repo: HubName, quant: str) -> HubName:
    models = _models_in(repo)
    matches = _in_quant(models, quant)
    if len(matches) == 1:
        return replace(repo, file=matches[0])
    choices = ", ".join(f"{repo}/{file}" for file in (matches or models)[:_FILES_SHOWN])
    found = f"{len(matches):,} models" if matches else "no model"
    raise SourceError(f"{repo} has {found} in {quant}. Name one of {choices}.")


def _in_quant(models: list[str], quant: str) -> list[str]:
    """Those with the quant as a whole word. llama.cpp passes over those named `imatrix`, so they yield."""
    word = re.compile(rf"(^|[-_./]){re.escape(quant)}([-./]|$)", re.IGNORECASE)
    matches = [file for file in models if word.search(file)]
    return [file for file in matches if "imatrix" not in PurePosixPath(file).name] or matches


def _models_in(repo: HubName) -> list[str]:
    """Each model's first file. A name with `imatrix` is the matrix itself, unless it also has a quant."""
    models = {
        str(file.with_name(shard_name(file.name)))
        for file in map(PurePosixPath, _files_in(repo))
        if file.suffix.lower() == ".gguf"
        and not _COMPANION.search(file.name)
        and ("imatrix" not in file.name or _QUANT_WORD.search(file.name))
    }
    if not models:
        raise NotFoundError(f"{repo} holds no GGUF model. Check its name, or convert it with zoo build.")
    return sorted(models)


def _files_in(repo: HubName) -> list[str]:
    from huggingface_hub import HfApi, errors

    with _explained(str(repo)):
        try:
            return HfApi().list_repo_files(repo.repo, revision=repo.revision)
        except Exception as error:
            status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
            snapshots = _snapshots(repo.repo, repo.revision).values()
            if status in (401, 403, 404) or not snapshots:
                raise
    log.warning("Hugging Face can't be asked, so only the cached files of %s are considered", repo)
    return [path.relative_to(snapshot).as_posix() for snapshot in snapshots for path in snapshot.rglob("*")]


def _snapshots(repo: str, revision: str | None) -> dict[Path, Path]:
    """The caches that hold a revision, and its folder in each. llama.cpp's is laid out as the client's."""
    from huggingface_hub import constants, file_download

    found, revision = {}, revision or "main"
    for cache in map(expanded, filter(None, (os.environ.get("LLAMA_CACHE"), constants.HF_HUB_CACHE))):
        folder = cache / file_download.repo_folder_name(repo_id=repo, repo_type="model")
        ref = folder / "refs" / revision
        snapshot = folder / "snapshots" / (ref.read_text().strip() if ref.is_file() else revision)
        if snapshot.is_dir():
            found[cache] = snapshot
    return found


def download_file(name: HubName, *, commit: str | None = None, cached_only: bool = False) -> HubFile:
    """A file from the cache that has it, or else downloaded. `commit` takes the place of a branch."""
    from huggingface_hub import hf_hub_download

    revision = commit or name.revision
    with _explained(str(name)):
        snapshots = _snapshots(name.repo, revision)
        cache = next((cache for cache, folder in snapshots.items() if (folder / name.file).exists()), None)
        path = hf_hub_download(
            name.repo, name.file, revision=revision, cache_dir=cache, local_files_only=cached_only
        )
    local = LocalFile.open(path)
    return HubFile(str(name), local.path, local.version, name, cached_only)


def download_snapshot(repo: str, revision: str, patterns: Sequence[str], usual_file: str) -> Path:
    """The folder that holds a commit's files of those patterns.

    Offline, and with no cached list of the commit's files, the client returns whatever part it has.
    `usual_file` must then be there, since nothing shows that the commit goes without it.
    """
    from huggingface_hub import errors, get_cached_repo_tree, snapshot_download

    name = f"hf:{repo}@{revision}"
    with _explained(name):
        folder = Path(snapshot_download(repo, revision=revision, allow_patterns=list(patterns)))
        with contextlib.suppress(errors.CachedRepoTreeNotFoundError):
            get_cached_repo_tree(repo, revision=revision)
            return folder
    if not (folder / usual_file).is_file():
        raise UnreachableError(
            f"The cached copy of {name} lacks {usual_file}, and Hugging Face can't be asked for it. "
            "Try again online, or give the folder as a `path` in a manifest if it is complete."
        )
    log.warning("Hugging Face can't be asked whether the cached copy of %s is complete", name)
    return folder


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    """Our errors for the client's, and its progress bars only on a terminal."""
    from huggingface_hub.utils.tqdm import (
        are_progress_bars_disabled,
        disable_progress_bars,
        enable_progress_bars,
    )

    hidden = not sys.stderr.isatty() and not are_progress_bars_disabled()
    if hidden:
        disable_progress_bars()
    try:
        yield
    # The client lets through the errors of its HTTP library, which changes between its releases.
    except Exception as error:
        raise _our_error(name, error) from error
    finally:
        if hidden:
            enable_progress_bars()


def _our_error(name: str, error: Exception) -> SourceError:
    from huggingface_hub import constants, errors

    # A user in a container has no home folder, which leaves `~` as it is, or one that can't be written to.
    if constants.HF_HUB_CACHE.startswith("~") and isinstance(error, RuntimeError):
        return SourceError(f"There is no home folder to download {name} into. {_SET_CACHE}")
    if isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EROFS) and error.filename:
        return SourceError(f"Can't keep {name} in {error.filename}: {error.strerror}. {_SET_CACHE}")
    # With nothing cached to fall back on, the client wraps the server's answer.
    not_cached = isinstance(error, errors.LocalEntryNotFoundError)
    answer = error.__cause__ if not_cached else error
    status = answer.response.status_code if isinstance(answer, errors.HfHubHTTPError) else None
    if status in (401, 403):
        return SourceError(f"Access to {name} was refused (HTTP {status}). {SIGN_IN}")
    if status == 404:
        return NotFoundError(f"{name} was not found (HTTP 404). Check its name.")
    if not_cached:
        return UnreachableError(f"{name} is not cached and can't be fetched: {root_cause(error)}.")
    return SourceError(f"Can't fetch {name}: {root_cause(error)}.")
