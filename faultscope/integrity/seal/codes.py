"""The two codes of a seal: CRC-32 (zlib-ng) and Cauchy Reed-Solomon (ISA-L, through PyECLib)."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from zlib_ng.zlib_ng import crc32

from faultscope.integrity.seal import cauchy
from faultscope.integrity.seal.cauchy import Bytes


def checksums(sectors: Bytes) -> NDArray[np.uint32]:
    """The CRC-32 of each row."""
    data, step = sectors.reshape(-1).data, sectors.shape[1]
    return np.array([crc32(data[at : at + step]) for at in range(0, len(data), step)], np.uint32)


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


def single_flips(syndromes: NDArray[np.uint32], sector_bytes: int) -> NDArray[np.intp]:
    """For each XOR of a stored and a found CRC, the one bit of the sector that explains it, or else -1."""
    known, bits = _flip_syndromes(sector_bytes)
    at = np.searchsorted(known, syndromes) % len(known)
    return np.where(known[at] == syndromes, bits[at], -1)


def double_flip(syndrome: int, sector_bytes: int) -> list[int]:
    """The two bits that explain a syndrome, if exactly one pair does. Heavier damage can pass for a pair."""
    partners = single_flips(_flip_syndromes(sector_bytes)[0] ^ np.uint32(syndrome), sector_bytes)
    found: list[int] = partners[partners >= 0].tolist()
    return found if len(found) == 2 else []


@cache
def _driver(n_data: int, n_parity: int) -> Any:
    """PyECLib's coder, or None where it or its ISA-L back end is not installed."""
    try:
        from pyeclib.ec_iface import ECDriver, check_backend_available
    except ImportError:
        return None
    if not check_backend_available("isa_l_rs_cauchy"):
        return None
    return ECDriver(k=n_data, m=n_parity, ec_type="isa_l_rs_cauchy")


def parity_of(rows: Bytes, n_parity: int) -> Bytes:
    """Reed-Solomon parity rows. Each column of bytes is a codeword of its own."""
    driver = _driver(len(rows), n_parity)
    if driver is None:
        return cauchy.parity_of(rows, n_parity)
    fragments = driver.encode(rows.tobytes())[len(rows) :]
    return np.stack([np.frombuffer(fragment, np.uint8)[-rows.shape[1] :] for fragment in fragments])


def restored(rows: Bytes, parity: Bytes, lost: Sequence[int]) -> Bytes:
    """The rows as they were when `parity` was made, given which are wrong: at most one for each of parity."""
    driver, width = _driver(len(rows), len(parity)), rows.shape[1]
    if driver is None:
        return cauchy.restored(rows, parity, lost)
    # The library wants each row inside its own framing, which a seal doesn't store, so it makes that anew.
    fragments = driver.encode(rows.tobytes())
    kept = [fragment for index, fragment in enumerate(fragments[: len(rows)]) if index not in lost]
    kept += [old[:-width] + row.tobytes() for old, row in zip(fragments[len(rows) :], parity, strict=True)]
    return np.frombuffer(driver.decode(kept), np.uint8).reshape(rows.shape)
