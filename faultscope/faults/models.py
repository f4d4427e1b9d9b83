"""Fault models: how an upset at one site, or a rate of them, becomes flipped bits."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from faultscope.base.arrays import Ints
from faultscope.base.errors import InputError
from faultscope.faults.fault import Fault
from faultscope.layout.bitmap import BitSet
from faultscope.layout.container import Model

MAX_FAULT_BITS = 1 << 24


class _Impact(NamedTuple):
    """An upset at one bit of a medium: a file, or one token's activations or cached values."""

    site: int
    rng: np.random.Generator
    read: Callable[[int, int], bytes]
    n_bytes: int
    extent: tuple[int, int]
    """The start and the end of the part in which words and pages around the site are counted."""
    pick: Callable[[Ints, int], Ints]
    """Draws so many of some bits. Each medium keeps its way, since stored runs resume by it."""

    def clipped(self, bits: Ints) -> Ints:
        return bits[bits < 8 * self.n_bytes]

    def aligned(self, n_bytes: int) -> Ints:
        """The bits of the aligned span around the site."""
        first, end = self.extent
        start = self.site // 8 - (self.site // 8 - first) % n_bytes
        return np.arange(8 * start, 8 * min(start + n_bytes, end))

    def holding(self, value: int, bits: Ints) -> Ints:
        """Those of some consecutive bits that hold a value."""
        first = int(bits[0]) // 8
        data = np.frombuffer(self.read(first, int(bits[-1]) // 8 - first + 1), np.uint8)
        return np.extract(np.unpackbits(data, bitorder="little")[bits - 8 * first] == value, bits)


def _burst(impact: _Impact, n_bits: int) -> Ints:
    return impact.clipped(impact.site + np.arange(n_bits))


def _multi(impact: _Impact, n_bits: int, n_bytes: int) -> Ints:
    others = np.setdiff1d(impact.aligned(n_bytes), impact.site)
    return np.append(impact.pick(others, min(n_bits - 1, len(others))), impact.site)


def _garble(impact: _Impact, n_bytes: int) -> Ints:
    page = impact.aligned(n_bytes)
    return page[impact.rng.random(len(page)) < 0.5]


def _row(impact: _Impact, n_bytes: int, stride_bytes: int) -> Ints:
    row = impact.aligned(n_bytes)
    return row[(impact.site - row[0]) % (8 * stride_bytes) :: 8 * stride_bytes]


def _column(impact: _Impact, n_rows: int, stride_bytes: int) -> Ints:
    return impact.clipped(impact.site + 8 * stride_bytes * np.arange(n_rows))


def _error_rate(impact: _Impact, rate: float) -> Ints:
    return _places_at_rate(8 * impact.n_bytes, rate, impact.rng)


def _places_at_rate(n_bits: int, rate: float, rng: np.random.Generator) -> Ints:
    if rate * n_bits > MAX_FAULT_BITS:
        raise InputError(
            f"A rate of {rate:g} flips about {rate * n_bits:,.0f} bits, "
            f"and the limit for one fault is {MAX_FAULT_BITS:,}."
        )
    return rng.choice(n_bits, rng.binomial(n_bits, rate), replace=False, shuffle=False)


def strike_at_rate(exposed: BitSet, rate: float, *, rng: np.random.Generator) -> Fault:
    """Each of the exposed bits flips with probability `rate`."""
    return Fault.of(exposed.addresses(np.sort(_places_at_rate(exposed.size, rate, rng))))


class _FaultKind(NamedTuple):
    bits: Callable[..., Ints]
    defaults: dict[str, int]
    meaning: str


KINDS = {
    "flip": _FaultKind(lambda impact: np.array([impact.site]), {}, "the site's bit flips"),
    "multi": _FaultKind(
        _multi, {"BITS": 2, "BYTES": 8}, "BITS bits flip within the site's aligned word of BYTES"
    ),
    "burst": _FaultKind(_burst, {"BITS": 8}, "BITS adjacent bits flip, from the site on"),
    "stuck0": _FaultKind(
        lambda impact, n: impact.holding(1, _burst(impact, n)),
        {"BITS": 1},
        "BITS bits from the site on read 0",
    ),
    "stuck1": _FaultKind(
        lambda impact, n: impact.holding(0, _burst(impact, n)),
        {"BITS": 1},
        "BITS bits from the site on read 1",
    ),
    "zero-page": _FaultKind(
        lambda impact, n: impact.holding(1, impact.aligned(n)), {"BYTES": 4096}, "the site's page reads zeros"
    ),
    "garble-page": _FaultKind(_garble, {"BYTES": 4096}, "the site's page reads random bytes"),
    "row": _FaultKind(
        _row, {"BYTES": 8192, "STRIDE": 8}, "one bit every STRIDE bytes flips across the site's memory row"
    ),
    "column": _FaultKind(
        _column, {"ROWS": 64, "STRIDE": 8192}, "the same bit flips in ROWS memory rows, STRIDE bytes apart"
    ),
    "ber": _FaultKind(_error_rate, {"RATE": 0}, "every bit of the file flips with probability RATE"),
}


def usage(kind: str) -> str:
    return ":".join(filter(None, (kind, ",".join(KINDS[kind].defaults))))


@dataclass(frozen=True)
class FaultModel:
    kind: str = "flip"
    arguments: tuple[float, ...] = ()

    def __str__(self) -> str:
        """The form that `parse_fault_model` reads, with every default spelled out."""
        return ":".join(filter(None, (self.kind, ",".join(map(str, self.arguments)))))

    @property
    def has_site(self) -> bool:
        """False for a fault over the whole file, which ignores its site."""
        return self.kind != "ber"

    @property
    def is_random(self) -> bool:
        """Whether one site can give different faults."""
        return self.kind in ("multi", "garble-page", "ber")

    def strike(self, model: Model, site: int, *, rng: np.random.Generator) -> Fault:
        """The bits that change. There may be none: a bit can be stuck at the value it has."""
        if not 0 <= site < 8 * model.n_bytes:
            raise InputError(f"Bit {site:,} is outside {model.name}, which has {8 * model.n_bytes:,} bits.")
        extent = next((shard.start, shard.end) for shard in model.shards if site < 8 * shard.end)
        impact = _Impact(
            site,
            rng,
            model.read,
            model.n_bytes,
            extent,
            pick=lambda bits, n: rng.choice(bits, n, replace=False),
        )
        return self._fault(impact)

    def strike_values(self, data: bytes, site: int, *, rng: np.random.Generator) -> Fault:
        """The same in one token's activations or cached values."""
        impact = _Impact(
            site,
            rng,
            read=lambda byte_offset, n_bytes: data[byte_offset : byte_offset + n_bytes],
            n_bytes=len(data),
            extent=(0, len(data)),
            pick=lambda bits, n: rng.permutation(bits)[:n],
        )
        return self._fault(impact)

    def _fault(self, impact: _Impact) -> Fault:
        return Fault.of(KINDS[self.kind].bits(impact, *self.arguments))


def parse_fault_model(text: str) -> FaultModel:
    """Read `KIND` or `KIND:ARGUMENT,...`, such as `burst:16` or `ber:1e-7`."""
    kind, _, rest = text.strip().lower().replace("_", "-").partition(":")
    if kind not in KINDS:
        raise InputError(f"{text!r} is no fault model. The models are {', '.join(map(usage, KINDS))}.")
    given = [part.strip() for part in rest.split(",")] if rest else []
    defaults = tuple(KINDS[kind].defaults.values())
    try:
        numbers = (*map(float if kind == "ber" else int, given), *defaults[len(given) :])
    except ValueError:
        numbers = (0,)
    largest = 1 if kind == "ber" else MAX_FAULT_BITS // 8
    if len(numbers) != len(defaults) or not all(0 < number <= largest for number in numbers):
        allowed = "a rate above 0 and at most 1" if kind == "ber" else f"whole numbers from 1 to {largest:,}"
        raise InputError(
            f"{text!r} doesn't fit {usage(kind)}, which takes {allowed if defaults else 'nothing'}."
        )
    # No list has a number such as 096, and no stride is longer than its row.
    if any(re.match(r"0\d", part) for part in given[1:]) or (
        kind == "row" and given[1:] and numbers[1] > numbers[0]
    ):
        raise InputError(f"{text!r} doesn't fit {usage(kind)}. Write each number without commas in it.")
    if kind == "multi" and numbers[0] > 8 * numbers[1]:
        raise InputError(f"{text!r} asks for more bits than a word of {numbers[1]} bytes has.")
    return FaultModel(kind, numbers)
