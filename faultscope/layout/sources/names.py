"""From what a user types to a source."""

import contextlib
import os

from faultscope.base.errors import SourceError
from faultscope.base.files import StrPath
from faultscope.base.progress import log
from faultscope.layout.sources import ollama
from faultscope.layout.sources.base import Source, UnreachableError, is_url, public_name
from faultscope.layout.sources.hub import HubName, download_file, is_hub_name
from faultscope.layout.sources.local import LocalFile


def is_path(name: str) -> bool:
    return not (name.startswith(ollama.PREFIX) or is_hub_name(name) or is_url(name))


def open_source(name: StrPath, *, header_only: bool = False, read_ahead: bool = True) -> Source:
    """Open a model by name. With `header_only`, a remote file is read in ranges instead of downloaded.

    `read_ahead` suits a header. Without it, little more is fetched than is asked for.
    """
    text = os.fspath(name)
    if header_only and is_hub_name(text):
        return _hub_header(HubName.parse(text), read_ahead)
    if header_only and is_url(text):
        from faultscope.layout.sources.remote import open_url

        return open_url(text, public_name(text), read_ahead)
    return open_local(name)


def open_local(name: StrPath) -> LocalFile:
    """A file on this machine, downloaded if need be. One that is open already keeps its version."""
    if isinstance(name, LocalFile):
        return name
    text = os.fspath(name)
    if text.startswith(ollama.PREFIX):
        part, index = ollama.find_part(text)
        return part.open(index)
    if is_hub_name(text):
        return download_file(HubName.parse(text))
    if is_url(text):
        raise SourceError(
            f"{public_name(text)} is a URL, of which only the header is read, and this job needs the whole "
            "file. Download it first, or name it as hf:owner/repo/file.gguf."
        )
    return _open_path(text)


def _open_path(name: str) -> LocalFile:
    file = LocalFile.open(name)
    if listed := ollama.part_at(file.path):
        part, index = listed
        return part.open(index, name)
    return file


def _hub_header(name: HubName, read_ahead: bool) -> Source:
    from huggingface_hub import is_offline_mode

    from faultscope.layout.sources.remote import open_url

    if is_offline_mode():
        return download_file(name, cached_only=True)
    try:
        return open_url(name.url(), str(name), read_ahead)
    except UnreachableError:
        with contextlib.suppress(SourceError):
            cached = download_file(name, cached_only=True)
            log.warning("Hugging Face can't be reached, so this is the cached copy of %s", name)
            return cached
        raise
