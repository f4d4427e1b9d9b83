"""What the rest of faultscope needs from a file, wherever it lies."""

from pathlib import Path
from typing import Protocol

from faultscope.errors import SourceError


class NotFoundError(SourceError):
    """A server says that it has no such file."""


class UnreachableError(SourceError):
    """A server gave no usable answer, and might on another try."""


def root_cause(error: BaseException) -> str:
    """The first failure under an HTTP library's wrappers, which repeat the URL with any secret in it."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return text.strip().partition("\n")[0].rstrip(".")[:300]


class Source(Protocol):
    @property
    def name(self) -> str:
        """What messages call it."""

    @property
    def file_name(self) -> str:
        """The last part of its name, from which its sibling shards are named."""

    @property
    def n_bytes(self) -> int: ...

    @property
    def path(self) -> Path | None:
        """Where it lies on this machine, if it does."""

    def read(self, byte_offset: int, n_bytes: int) -> bytes:
        """That many bytes, or fewer only at the end of the file."""

    def sibling(self, file_name: str) -> "Source | None":
        """The file of that name beside this one, if there is one."""
