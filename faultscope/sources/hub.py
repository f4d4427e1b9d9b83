"""Files on Hugging Face, downloaded by its own client into its own cache."""

import contextlib
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from urllib.parse import quote, unquote

from faultscope.errors import SourceError
from faultscope.files import shard_name
from faultscope.progress import log
from faultscope.sources.base import ChangedError, NotFoundError, UnreachableError, root_cause
from faultscope.sources.local import LocalFile

SIGN_IN = "Check its name; if it is private or gated, ask for access and set HF_TOKEN."

_NAME = re.compile(
    r"hf:(//)?(models/)?(?P<repo>[\w.-]+/[\w.-]+)"
    r"(@(?P<revision>refs/(pr|convert)/[\w.-]+|[\w.%-]+))?"
    r"(/(?P<file>.+)|:(?P<quant>[\w.-]+))",
    re.ASCII,
)
# Files that carry a quant's name but only accompany the model.
_COMPANION = re.compile("mmproj|imatrix|mtp-|eagle3-|dflash-|dspark-")
_FILES_SHOWN = 30


@dataclass(frozen=True)
class HubName:
    repo: str
    revision: str | None
    file: str

    @staticmethod
    def parse(text: str) -> "HubName":
        """A name that gives a quant in place of a file is looked up in the repository."""
        match = _NAME.fullmatch(text)
        if not match or {"", ".", ".."} & set(re.split("[/@]", unquote(text[match.start("repo") :]))):
            raise SourceError(
                f"{text} names no file. Write hf:owner/repo/file.gguf, hf:owner/repo:Q4_K_M or "
                "hf:owner/repo@revision/file.gguf."
            )
        name = HubName(match["repo"], match["revision"] and unquote(match["revision"]), match["file"] or "")
        return _with_quant(name, match["quant"]) if match["quant"] else name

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
    """A downloaded file, whose sibling shards are downloaded when they are asked for."""

    hub_name: HubName
    cached_only: bool

    def sibling(self, file_name: str) -> "HubFile | None":
        beside = replace(self.hub_name, file=str(PurePosixPath(self.hub_name.file).with_name(file_name)))
        try:
            sibling = download_file(beside, cached_only=self.cached_only)
        except NotFoundError:
            return None
        if sibling.path.parent != self.path.parent:
            raise ChangedError(f"{self.name} got a new commit while its shards were fetched. Try again.")
        return sibling


def _with_quant(repo: HubName, quant: str) -> HubName:
    """The one model whose name has the quant as a whole word, in any letter case."""
    ggufs = [PurePosixPath(file) for file in _files_in(repo) if file.lower().endswith(".gguf")]
    models = sorted({str(f.with_name(shard_name(f.name))) for f in ggufs if not _COMPANION.search(f.name)})
    word = re.compile(rf"(^|[-_./]){re.escape(quant)}[-./]", re.IGNORECASE)
    matches = [file for file in models if word.search(file)]
    if len(matches) == 1:
        return replace(repo, file=matches[0])
    if not models:
        raise NotFoundError(f"{repo} holds no GGUF model. Check its name.")
    choices = ", ".join(f"{repo}/{file}" for file in (matches or models)[:_FILES_SHOWN])
    found = f"{len(matches):,} models" if matches else "no model"
    raise SourceError(f"{repo} has {found} in {quant}. Name one of {choices}.")


def _files_in(repo: HubName) -> list[str]:
    from huggingface_hub import HfApi, constants, errors, file_download

    with _explained(str(repo)):
        try:
            return HfApi().list_repo_files(repo.repo, revision=repo.revision)
        except Exception as error:
            refused = isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (
                401,
                403,
                404,
            )
            folder = Path(
                constants.HF_HUB_CACHE, file_download.repo_folder_name(repo_id=repo.repo, repo_type="model")
            )
            revision = repo.revision or "main"
            ref = folder / "refs" / revision
            snapshot = folder / "snapshots" / (ref.read_text().strip() if ref.is_file() else revision)
            if refused or not snapshot.is_dir():
                raise
    log.warning("Hugging Face can't be asked, so only the cached files of %s are considered", repo)
    return [str(path.relative_to(snapshot)) for path in snapshot.rglob("*")]


def download_file(name: HubName, *, cached_only: bool = False) -> HubFile:
    from huggingface_hub import hf_hub_download

    with _explained(str(name)):
        path = hf_hub_download(name.repo, name.file, revision=name.revision, local_files_only=cached_only)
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
    from huggingface_hub import errors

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
