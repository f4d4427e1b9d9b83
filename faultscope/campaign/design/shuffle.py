"""Random orders of very many things, by hashing, so that no upgrade of a library can change a draw."""

import hashlib
import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

from faultscope.base.arrays import Ints

_FEISTEL_ROUNDS = 6


def hashed(values: ArrayLike, *key: object) -> NDArray[np.uint64]:
    """A random 64-bit number for each value, by SplitMix64's mixing function."""
    salt = int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest())
    mixed = np.asarray(values).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(salt)
    mixed = (mixed ^ mixed >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ mixed >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    tickets: NDArray[np.uint64] = mixed ^ mixed >> np.uint64(31)
    return tickets


def shuffled(population: int, first: int, count: int, *key: object) -> Ints:
    """Items `first` to `first + count` of a random order of `range(population)`.

    A Feistel network permutes the next square, and is applied again to whatever lands outside.
    """
    side = np.uint64(math.isqrt(population - 1) + 1)
    items = np.arange(first, min(first + count, population), dtype=np.uint64)
    outside = np.ones(len(items), np.bool_)
    while outside.any():
        left, right = np.divmod(items[outside], side)
        for turn in range(_FEISTEL_ROUNDS):
            left, right = right, (left + hashed(right, *key, turn) % side) % side
        items[outside] = left * side + right
        outside = items >= population
    return items.astype(np.int64)


def lottery(values: Ints, count: int, *key: object) -> Ints:
    """A random `count` of distinct values, in random order.

    A ticket depends on its value alone, so a lottery can be held in parts, and again among their winners.
    """
    tickets = hashed(values, *key)
    winners = np.argpartition(tickets, count)[:count] if count < len(values) else np.arange(len(values))
    return values[winners[np.argsort(tickets[winners])]]
