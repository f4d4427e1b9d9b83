"""Naming a file for what it is: no GGUF at all, one piece of one, or one that was handled as text."""

import re

from faultscope.layout.sources import Source

_PIECE = re.compile(r"(?:\.part(?P<index>\d+)of\d+|-split-(?P<letter>[a-z]))$", re.IGNORECASE)
_LEGACY = {b"tjgg": "GGJT", b"lmgg": "GGML", b"fmgg": "GGMF", b"algg": "GGLA"}
_ARCHIVES = {
    b"PK\x03\x04": "a zip archive or a PyTorch checkpoint",
    b"\x1f\x8b": "gzip-compressed",
    b"\x28\xb5\x2f\xfd": "zstd-compressed",
    b"\xfd7zXZ": "xz-compressed",
    b"7z\xbc\xaf": "a 7z archive",
}
JOIN_PIECES = "Join the pieces in order (concatenate them with cat) and use the result."
_SAMPLE_BYTES = 4 << 20
_FEWEST_LINE_FEEDS = 8
# Among arbitrary bytes, a given pair comes once in 65,536, and CRLF as often as its reverse.
_MOST_LOST_SHARE = 1 / 8192
_FEWEST_REVERSED_PAIRS = 16


def piece_number(file_name: str) -> int | None:
    """Which piece of a file cut up for upload this name stands for, from 1."""
    match = _PIECE.search(file_name)
    if not match:
        return None
    return int(match["index"]) if match["index"] else ord(match["letter"].lower()) - ord("a") + 1


def describe_text_transfer(source: Source, *, n_bytes_short: int = 0) -> str | None:
    """Finish the sentence that starts with the name of a broken GGUF, if handling it as text broke it."""
    if source.path is None:
        return None
    sample = source.read(max(source.n_bytes - _SAMPLE_BYTES, 0), _SAMPLE_BYTES)
    n_feeds, n_pairs, n_reversed = (sample.count(part) for part in (b"\n", b"\r\n", b"\n\r"))
    slightly_short = 0 < n_bytes_short < _MOST_LOST_SHARE * source.n_bytes
    if n_pairs == n_feeds >= _FEWEST_LINE_FEEDS:
        found = "every line feed in it has become CRLF"
    elif slightly_short and n_pairs <= 1 and n_reversed >= _FEWEST_REVERSED_PAIRS:
        found = "every CRLF in it has become a line feed"
    elif 30 * sample.count("\ufffd".encode()) > len(sample) > 0:
        found = "its bytes were decoded as UTF-8 and written again"
    else:
        return None
    return (
        f"was transferred in text mode: {found}. Transfer it again in binary mode, and keep Git from "
        "converting its line endings."
    )


def describe_foreign(source: Source) -> str:
    """Finish the sentence that starts with the name of a file without GGUF's magic."""
    start = source.read(0, 4096)
    if not start:
        return "is empty (0 bytes). Download it again."
    if (piece_number(source.file_name) or 0) > 1:
        return f"is a later piece of a file that was cut up for upload. {JOIN_PIECES}"
    if b"GGUF".startswith(start):
        return f"is truncated: it ends after {len(start)} bytes. Download it again."
    if not any(start[:24]):
        return (
            "starts with zeros where the header belongs: an interrupted quantizer or download. Make it again."
        )
    if start[:4] in _LEGACY:
        return f"is in {_LEGACY[start[:4]]}, a legacy format from before GGUF. Convert the model again."
    if start[8:9] == b"{" and int.from_bytes(start[:8], "little") < 1 << 32:
        return "is a safetensors file, not a GGUF. Convert it first."
    for magic, kind in _ARCHIVES.items():
        if start.startswith(magic):
            return f"is {kind}, not a GGUF. Unpack or convert it first."
    if (int.from_bytes(start[:4]) ^ int.from_bytes(b"GGUF")).bit_count() <= 2 and b"\0" in start[4:8]:
        return f"has a damaged magic number: {start[:4]!r} instead of b'GGUF'. Download it again."
    return _describe_text(start) or f"is not a GGUF: it starts with the bytes {start[:8].hex(' ')}."


def _describe_text(start: bytes) -> str | None:
    text = start.decode("utf-8-sig", errors="replace").strip()
    if not text or "\0" in text or text.count("\ufffd") > 1 + len(text) // 20:
        return None
    if text.startswith("version ") and "oid sha256:" in text:
        return "is a Git LFS pointer, not the model. Run `git lfs pull`, or download the file itself."
    if re.search(r"<(!doctype html|html|head|body)\b", text, re.IGNORECASE):
        return "is a web page (HTML), not a model. Download the file itself, not the page about it."
    return f"is text, not a GGUF. Its first line is {text.splitlines()[0][:200]!r}."
