"""The seal's own protection: it lies on the same disk as the model, and must outlast the same damage.

Its content is cut into cells, each followed by a CRC-32 that names a single flipped bit. The cells are dealt
in turn to nine classes, and nine last cells make each class XOR to zero. A lost page touches at most nine
cells in a row, so each class restores its one.
"""

from dataclasses import dataclass
from typing import IO

import numpy as np

from faultscope.base.arrays import Bytes
from faultscope.integrity.seal.crc import checksums, single_flips
from faultscope.layout.container.overlay import Changes, View
from faultscope.layout.sources import Source

CELL_BYTES = 512
CONTENT_BYTES = CELL_BYTES - 4
N_CLASSES = 9
_BATCH_CELLS = 256 * N_CLASSES


def armoured_bytes(n_content_bytes: int) -> int:
    return (-(-n_content_bytes // CONTENT_BYTES) + N_CLASSES) * CELL_BYTES


def _cell_checksums(contents: Bytes, first: int) -> np.ndarray:
    """Each is mixed with its cell's number, so that a page from elsewhere in the seal fails too."""
    numbers = np.arange(first, first + len(contents), dtype=np.uint32)
    return (checksums(np.ascontiguousarray(contents)) ^ numbers).astype("<u4")


def _fold_into(classes: Bytes, contents: Bytes, first: int) -> None:
    for offset in range(N_CLASSES):
        classes[(first + offset) % N_CLASSES] ^= np.bitwise_xor.reduce(contents[offset::N_CLASSES])


class ArmourWriter:
    """Writes content to a file in cells, as it comes."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._pending = bytearray()
        self._n_cells = 0
        self._classes = np.zeros((N_CLASSES, CONTENT_BYTES), np.uint8)

    def write(self, content: bytes) -> None:
        self._pending += content
        if len(self._pending) >= _BATCH_CELLS * CONTENT_BYTES:
            self._write_whole_cells()

    def finish(self) -> None:
        self._pending += bytes(-len(self._pending) % CONTENT_BYTES)
        self._write_whole_cells()
        self._pending += np.roll(self._classes, -self._n_cells, axis=0).tobytes()
        self._write_whole_cells()

    def _write_whole_cells(self) -> None:
        n_bytes = len(self._pending) // CONTENT_BYTES * CONTENT_BYTES
        contents = np.frombuffer(self._pending[:n_bytes], np.uint8).reshape(-1, CONTENT_BYTES)
        del self._pending[:n_bytes]
        tails = _cell_checksums(contents, self._n_cells).view(np.uint8).reshape(-1, 4)
        self._file.write(np.hstack([contents, tails]).tobytes())
        _fold_into(self._classes, contents, self._n_cells)
        self._n_cells += len(contents)


@dataclass(frozen=True)
class ArmouredContent:
    """The content of an armoured file, with whatever damage could be mended undone."""

    cells: View
    n_bad_cells: int

    def read(self, byte_offset: int, n_bytes: int) -> bytes:
        first, skipped = divmod(byte_offset, CONTENT_BYTES)
        n_cells = -(-(skipped + n_bytes) // CONTENT_BYTES)
        cells = _read_cells(self.cells, first, n_cells)
        return cells[:, :CONTENT_BYTES].tobytes()[skipped : skipped + n_bytes]


def _read_cells(view: View, first: int, n_cells: int) -> Bytes:
    return np.frombuffer(view.read(first * CELL_BYTES, n_cells * CELL_BYTES), np.uint8).reshape(
        -1, CELL_BYTES
    )


def open_armour(file: Source) -> ArmouredContent:
    """Mend what can be mended. Only the content's own digest can tell whether that was all."""
    n_cells = file.n_bytes // CELL_BYTES
    view = View({file.file_name: file}, [n_cells * CELL_BYTES])
    classes = np.zeros((N_CLASSES, CONTENT_BYTES), np.uint8)
    changes, lost, n_bad = [], {}, 0
    for first in range(0, n_cells, _BATCH_CELLS):
        cells = _read_cells(view, first, _BATCH_CELLS).copy()
        contents = cells[:, :CONTENT_BYTES]
        syndromes = _cell_checksums(contents, first) ^ cells.view("<u4")[:, -1]
        n_bad += int(np.count_nonzero(syndromes))
        # A syndrome of one bit is a flip in the checksum itself.
        wrong = np.flatnonzero(np.bitwise_count(syndromes) > 1)
        if len(wrong):
            single, bits = single_flips(syndromes[wrong], CONTENT_BYTES)
            flips = 8 * CELL_BYTES * wrong[single] + bits[single]
            cells.reshape(-1)[flips // 8] ^= (1 << flips % 8).astype(np.uint8)
            changes.append(Changes.of_bits(8 * CELL_BYTES * first + flips))
            lost.update({cell % N_CLASSES: cell for cell in (first + wrong[~single][::-1]).tolist()})
        _fold_into(classes, contents, first)
    changes += [Changes.of_xor(classes[kind], cell * CELL_BYTES) for kind, cell in lost.items()]
    return ArmouredContent(view.changed(Changes.joined(changes)), n_bad)
