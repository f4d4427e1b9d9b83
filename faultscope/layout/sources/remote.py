"""A file on a web server, of which only the parts asked for are fetched."""

import contextlib
import re
import weakref
from urllib.parse import quote, unquote, urlsplit

from faultscope.base.errors import SourceError
from faultscope.layout.sources.base import NotFoundError
from faultscope.layout.sources.ranges import RangeReader, on_hub, retrying_session

MAX_KEPT_BYTES = 64 << 20

_FIRST_BYTES = 1 << 16
_MAX_AHEAD_BYTES = 8 << 20


class _Visit:
    """What the shards of a set share: connections, and room for the starts of their files."""

    def __init__(self, ahead_bytes: int) -> None:
        self.session = retrying_session()
        self.room_bytes = MAX_KEPT_BYTES
        self.ahead_bytes = ahead_bytes
        weakref.finalize(self, self.session.close)


class RemoteFile:
    """A file at a URL. Its start is fetched ahead and kept, since a header is read more than once."""

    path = None

    def __init__(self, visit: _Visit, url: str, name: str) -> None:
        self.name = name
        self._visit = visit
        self.file_name = unquote(urlsplit(url).path.rpartition("/")[2])
        self._reader = RangeReader(visit.session, url, name)
        self._start = bytearray()
        self._extend(_FIRST_BYTES)
        self.n_bytes = self._reader.n_bytes or 0
        self.claimed_sha256 = self._reader.claimed_sha256

    def read(self, byte_offset: int, n_bytes: int) -> bytes:
        end, kept = min(byte_offset + n_bytes, self.n_bytes), len(self._start)
        if end <= byte_offset:
            return b""
        if end > kept:
            # Doubling keeps the round trips few, and what is fetched beyond the header less than the header.
            ahead = max(end, kept + min(kept, self._visit.ahead_bytes))
            if byte_offset > kept + self._visit.ahead_bytes or ahead - kept > self._visit.room_bytes:
                return self._reader.read(byte_offset, end)
            self._extend(ahead)
        return bytes(self._start[byte_offset:end])

    def sibling(self, file_name: str) -> "RemoteFile | None":
        own = urlsplit(self._reader.url)
        url = own._replace(path=f"{own.path.rpartition('/')[0]}/{quote(file_name)}")
        with contextlib.suppress(NotFoundError):
            return RemoteFile(self._visit, url.geturl(), f"{self.name.rpartition('/')[0]}/{file_name}")
        return None

    def _extend(self, end: int) -> None:
        data = self._reader.read(len(self._start), end)
        self._start += data
        self._visit.room_bytes -= len(data)


def open_url(url: str, name: str, read_ahead: bool) -> RemoteFile:
    if on_hub(url):
        # The address in the browser's bar is that of a page about the file.
        url = re.sub(r"^(\w+://[^/]+/[^/]+/[^/]+)/blob/", r"\1/resolve/", url)
    try:
        urlsplit(url)
    except ValueError:
        raise SourceError(f"{name} is no valid http(s) address.") from None
    return RemoteFile(_Visit(_MAX_AHEAD_BYTES if read_ahead else 0), url, name)
