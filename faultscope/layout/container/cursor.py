"""Reading a header piece by piece, checking every size before it is used."""

import struct
from typing import Any, NoReturn

from faultscope.base.errors import FormatError
from faultscope.layout.sources import Source

MAX_HEADER_BYTES = 1 << 30
_WINDOW_BYTES = 1 << 20


class Cursor:
    """A position in one file, with a window of its bytes, so that memory doesn't grow with the header."""

    def __init__(self, source: Source, offset: int = 0, *, big_endian: bool = False) -> None:
        self.source = source
        self.offset = offset
        self.order = ">" if big_endian else "<"
        self.subject = "the header"
        self._window = b""
        self._window_start = offset

    def fail(self, finding: str) -> NoReturn:
        raise FormatError(
            f"{self.source.name} has a damaged header: {self.subject} {finding} (near byte {self.offset:,}). "
            "Download it again."
        )

    def require(self, n_bytes: int) -> None:
        if self.offset + n_bytes > self.source.n_bytes:
            raise FormatError(
                f"{self.source.name} is truncated, or its header damaged: {self.subject} runs to byte "
                f"{self.offset + n_bytes:,} but the file has {self.source.n_bytes:,}. Download it again."
            )
        if self.offset + n_bytes > MAX_HEADER_BYTES:
            self.fail(f"runs past the limit of {MAX_HEADER_BYTES:,} bytes for a header")

    def skip(self, n_bytes: int) -> None:
        self.require(n_bytes)
        self.offset += n_bytes

    def take(self, n_bytes: int) -> bytes:
        at = self._load(n_bytes)
        self.offset += n_bytes
        return self._window[at : at + n_bytes]

    def scalar(self, code: str) -> Any:
        return struct.unpack(self.order + code, self.take(struct.calcsize(self.order + code)))[0]

    def count(self, code: str, limit: int, what: str) -> int:
        claimed: int = self.scalar(code)
        if claimed > limit:
            self.fail(f"claims {claimed:,} {what}, and the limit is {limit:,}")
        return claimed

    def string(self, max_bytes: int) -> bytes:
        return self.take(self.count("Q", max_bytes, "bytes of text"))

    def strings(self, count: int, max_bytes: int, into: list[bytes] | None = None) -> None:
        """Pass over strings, collecting them if asked. Vocabularies make this the header's hot loop."""
        length_at = struct.Struct(self.order + "Q").unpack_from
        while count:
            at = self._load(8)
            window, last = self._window, len(self._window) - 8
            for left in range(count, 0, -1):
                end = at + 8 + length_at(window, at)[0]
                if end > last:
                    count = left
                    break
                if into is not None:
                    into.append(window[at + 8 : end])
                at = end
            else:
                count = 0
            self.offset = self._window_start + at
            if count:
                straddling = self.string(max_bytes)
                count -= 1
                if into is not None:
                    into.append(straddling)

    def _load(self, n_bytes: int) -> int:
        self.require(n_bytes)
        if self.offset + n_bytes > self._window_start + len(self._window):
            self._window_start = self.offset
            self._window = self.source.read(self.offset, max(n_bytes, _WINDOW_BYTES))
        return self.offset - self._window_start
