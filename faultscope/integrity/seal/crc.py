"""A sector's CRC-32, and the flips that a wrong one points at. A syndrome is a stored CRC XOR a found one."""

from functools import cache

import numpy as np
from numpy.typing import NDArray
from zlib_ng.zlib_ng import crc32

from faultscope.base.arrays import Bytes


def checksums(sectors: Bytes) -> NDArray[np.uint32]:
    """The CRC-32 of each row."""
    data, step = sectors.reshape(-1).data, sectors.shape[1]
    return np.array([crc32(data[at : at + step]) for at in range(0, len(data), step)], np.uint32)


def syndromes_of(errors: Bytes) -> NDArray[np.uint32]:
    """What each row would do to a sector's CRC if it were XORed into it, whatever the sector holds."""
    return checksums(errors) ^ np.uint32(crc32(bytes(errors.shape[1])))


@cache
def _flip_syndromes(sector_bytes: int) -> tuple[NDArray[np.uint32], NDArray[np.intp]]:
    """What each single flip does to a sector's CRC, whatever the sector holds: sorted, and whose they are."""
    zeros = bytes(sector_bytes)
    syndromes = np.array(
        [
            crc32(zeros[byte + 1 :], crc32(bytes([1 << bit]))) ^ crc32(zeros[byte:])
            for byte in range(sector_bytes)
            for bit in range(8)
        ],
        np.uint32,
    )
    order = np.argsort(syndromes)
    return syndromes[order], order


def single_flips(
    syndromes: NDArray[np.uint32], sector_bytes: int
) -> tuple[NDArray[np.bool_], NDArray[np.intp]]:
    """For each syndrome: whether one flip explains it and, where one does, which bit of the sector."""
    known, bits = _flip_syndromes(sector_bytes)
    at = np.searchsorted(known, syndromes) % len(known)
    return known[at] == syndromes, bits[at]


def double_flip(syndrome: int, sector_bytes: int) -> list[int]:
    """The two bits that explain a syndrome, if exactly one pair does. Heavier damage can pass for a pair."""
    explained, partners = single_flips(_flip_syndromes(sector_bytes)[0] ^ np.uint32(syndrome), sector_bytes)
    found: list[int] = partners[explained].tolist()
    return found if len(found) == 2 else []
