"""What the rest of faultscope needs from a file, wherever it lies."""

import re
from pathlib import Path
from typing import Protocol

from faultscope.base.errors import SourceError


class NotFoundError(SourceError):
    """A server says that it has no such file."""


class UnreachableError(SourceError):
    """A server gave no usable answer, and might on another try."""


class ChangedError(SourceError):
    """A file is no longer the version that was opened, so nothing more can be learned from it."""


def is_url(name: str) -> bool:
    return name.lower().startswith(("http://", "https://"))


def public_name(name: str) -> str:
    """A model's name, without the parts of a URL that can hold a password or a signature."""
    if not is_url(name):
        return name
    return re.sub(r"(?<=//)[^/]*@", "", re.split("[?#]", name)[0], count=1)


def without_secrets(message: str) -> str:
    return re.sub(r"https?://\S*[^\s'\").,:]", lambda url: public_name(url[0]), message, flags=re.IGNORECASE)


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
