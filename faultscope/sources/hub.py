"""Files on Hugging Face, downloaded by its own client into its own cache."""

import contextlib
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from faultscope.errors import SourceError
from faultscope.progress import log
from faultscope.sources.base import NotFoundError, UnreachableError, root_cause
from faultscope.sources.local import LocalFile

SIGN_IN = "Check its name; if it is private or gated, ask for access and set HF_TOKEN."

_NAME = re.compile(r"hf:(//)?(?P<repo>[\w.-]+/[\w.-]+)(@(?P<revision>[\w.-]+))?/(?P<file>.+)", re.ASCII)


@dataclass(frozen=True)
class HubName:
    repo: str
    revision: str | None
    file: str

    @staticmethod
    def parse(text: str) -> "HubName":
        match = _NAME.fullmatch(text)
        if not match or {"", ".", ".."} & {match["revision"], *f"{match['repo']}/{match['file']}".split("/")}:
            raise SourceError(
                f"{text} names no file. Write hf:owner/repo/file.gguf or hf:owner/repo@revision/file.gguf."
            )
        return HubName(match["repo"], match["revision"], match["file"])

    def __str__(self) -> str:
        return f"hf:{self.repo}{f'@{self.revision}' if self.revision else ''}/{self.file}"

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
        with contextlib.suppress(NotFoundError):
            return download_file(beside, cached_only=self.cached_only)
        return None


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
