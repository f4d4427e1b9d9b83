"""A path, an `hf:` or `ollama:` name or a URL as bytes."""

from faultscope.layout.sources.base import ChangedError, Source
from faultscope.layout.sources.local import LocalFile
from faultscope.layout.sources.names import is_path, open_local, open_source
from faultscope.layout.sources.origin import (
    Digest,
    as_argument,
    expected_digest,
    given_digests,
    refetch_command,
)

__all__ = [
    "ChangedError",
    "Digest",
    "LocalFile",
    "Source",
    "as_argument",
    "expected_digest",
    "given_digests",
    "is_path",
    "open_local",
    "open_source",
    "refetch_command",
]
