"""A Cauchy Reed-Solomon code over GF(256) with the polynomial 0x11D, the same as ISA-L's.

Parity row i is the sum over j of row j / ((n_rows + i) XOR j). Each column of bytes is a codeword of its own.
"""

from functools import cache

import numpy as np

from faultscope.base.arrays import Bytes


@cache
def _tables() -> tuple[Bytes, Bytes]:
    """Every product, and every inverse."""
    doubled = np.arange(256)
    products = np.zeros((256, 256), np.uint8)
    for bit in range(8):
        products[np.arange(256) >> bit & 1 == 1] ^= doubled.astype(np.uint8)
        doubled = doubled << 1 ^ (doubled >> 7) * 0x11D
    return products, (products == 1).argmax(axis=1).astype(np.uint8)


def factors(n_rows: int, n_parity: int) -> Bytes:
    """The matrix that turns rows into parity. Every square part of it can be inverted."""
    divisors = np.arange(n_rows, n_rows + n_parity)[:, None] ^ np.arange(n_rows)
    matrix: Bytes = _tables()[1][divisors]
    return matrix


def product(matrix: Bytes, rows: Bytes) -> Bytes:
    # Transposed, one look-up fetches a byte's products with a whole column of the matrix.
    total = np.zeros((rows.shape[1], len(matrix)), np.uint8)
    for column, row in zip(matrix.T, rows, strict=True):
        total ^= _tables()[0].take(column, axis=1).take(row, axis=0)
    return np.ascontiguousarray(total.T)


def parity_of(rows: Bytes, n_parity: int) -> Bytes:
    return product(factors(len(rows), n_parity), rows)


def eliminated(left: Bytes, right: Bytes) -> tuple[Bytes, int]:
    """`right` after the row operations that bring `left` to reduced echelon form, and the rank of `left`."""
    products, inverses = _tables()
    system, rank = np.hstack([left, right]), 0
    for column in range(left.shape[1]):
        if len(usable := np.flatnonzero(system[rank:, column])):
            system[[rank, rank + usable[0]]] = system[[rank + usable[0], rank]]
            pivot = products[inverses[system[rank, column]], system[rank]]
            system ^= products[system[:, column]].take(pivot, axis=1)
            system[rank] = pivot
            rank += 1
    return system[:, left.shape[1] :], rank


def errors_of(wrong_rows: list[int], n_rows: int, mismatch: Bytes) -> Bytes:
    """What those rows are off by, if no others are. `mismatch` is the XOR of the stored and found parity."""
    n_wrong = len(wrong_rows)
    inverse, _ = eliminated(factors(n_rows, n_wrong)[:, wrong_rows], np.eye(n_wrong, dtype=np.uint8))
    return product(inverse, mismatch[:n_wrong])
