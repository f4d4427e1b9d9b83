"""ISA-L's Cauchy Reed-Solomon code in numpy, for systems that PyECLib has no wheel for.

Over GF(256) with the polynomial 0x11D, parity row i is the sum over j of row j / ((n_rows + i) XOR j).
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]


@cache
def _tables() -> tuple[Bytes, Bytes]:
    """Every product, and every inverse."""
    doubled = np.arange(256)
    products = np.zeros((256, 256), np.uint8)
    for bit in range(8):
        products[np.arange(256) >> bit & 1 == 1] ^= doubled.astype(np.uint8)
        doubled = doubled << 1 ^ (doubled >> 7) * 0x11D
    return products, (products == 1).argmax(axis=1).astype(np.uint8)


def _matrix(n_rows: int, n_parity: int) -> Bytes:
    divisors = np.arange(n_rows, n_rows + n_parity)[:, None] ^ np.arange(n_rows)
    matrix: Bytes = _tables()[1][divisors]
    return matrix


def parity_of(rows: Bytes, n_parity: int) -> Bytes:
    parity = np.zeros((n_parity, rows.shape[1]), np.uint8)
    for factors, row in zip(_matrix(len(rows), n_parity).T, rows, strict=True):
        parity ^= _tables()[0][factors].take(row, axis=1)
    return parity


def restored(rows: Bytes, parity: Bytes, lost: Sequence[int]) -> Bytes:
    """Solve for the errors of the lost rows by elimination. No pivot of a Cauchy matrix is ever zero."""
    products, inverses = _tables()
    n_lost = len(lost)
    system = np.hstack([_matrix(len(rows), n_lost)[:, lost], parity_of(rows, n_lost) ^ parity[:n_lost]])
    for index in range(n_lost):
        pivot = products[inverses[system[index, index]], system[index]]
        system ^= products[system[:, index]].take(pivot, axis=1)
        system[index] = pivot
    mended = rows.copy()
    mended[lost] ^= system[:, n_lost:]
    return mended
