"""From what a user types to a source."""

from faultscope.files import StrPath
from faultscope.sources.base import Source
from faultscope.sources.local import LocalFile


def open_source(name: StrPath, *, header_only: bool = False) -> Source:
    """Open a model by name. With `header_only`, a remote file is read in ranges instead of downloaded."""
    return LocalFile.open(name)
