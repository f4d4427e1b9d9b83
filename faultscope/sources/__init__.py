"""A path, an `hf:` name or a URL as bytes."""

from faultscope.sources.base import ChangedError, Source
from faultscope.sources.local import LocalFile
from faultscope.sources.names import open_source

__all__ = ["ChangedError", "LocalFile", "Source", "open_source"]
