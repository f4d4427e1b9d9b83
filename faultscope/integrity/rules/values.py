"""Stored numbers that can't be right: not finite, or implausible among their neighbours."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from faultscope.integrity.findings import Finding
from faultscope.integrity.rules.floats import first_non_finite, form_of, magnitudes
from faultscope.integrity.rules.scales import Suspect, implausible_scales, is_unordered
from faultscope.integrity.rules.shared_row import rescaled_blocks
from faultscope.integrity.rules.tiles import Tile
from faultscope.integrity.rules.zeros import ByteRun
from faultscope.layout.container import Model
from faultscope.layout.quants import Number
from faultscope.llamacpp.codec import can_decode

# Trained weights have heavy tails, and norms and biases reach the thousands, so an unquantized weight must
# stand far above even the large ones around it. The second pair holds when many are damaged at once.
_WEIGHT_LIMITS = ((0.99, 2.0**10), (0.75, 2.0**30))
_ALWAYS_PLAUSIBLE = 32.0
_MIN_WEIGHTS = 16

ValueKind = Literal["non_finite", "scale_outlier", "weight_outlier"]


class BadValue(Finding, frozen=True, kw_only=True):
    """A stored float that is implausible."""

    kind: ValueKind
    type: str
    field: str | None
    """The scale's name. None for an unquantized weight."""
    value: float
    log2_excess: float | None = None
    """How much larger an outlier is than its neighbours predict. Negative if it is too small."""
    likely_value: float | None = None
    exponent_bit: int | None = None
    """With `likely_value`, what `likely_bit` is to the number."""


class Overflow(Finding, frozen=True, kw_only=True):
    """A half-precision infinity that no flip explains: the value was too large when the file was made."""

    kind: str = "non_finite"
    type: str
    field: str | None


class Garbled(Finding, frozen=True, kw_only=True):
    kind: str = "garbled"
    n_blocks: int


def holds_weights(model: Model) -> bool:
    """Whether the values are weights, unlike an importance matrix's sums, which can be of any size."""
    return model.get("general.type") != "imatrix"


def value_findings(
    model: Model, tile: Tile, blocks: NDArray[np.uint8], *, room: int, told: Sequence[ByteRun]
) -> Iterator[Finding]:
    """One finding for each suspect block of a tile, in order, or one for all if they exceed the room.

    Blocks in the runs that are `told` already get none.
    """
    ggml_type = tile.tensor.type
    columns = {number.positions: magnitudes(number, blocks) for number in ggml_type.layout.floats}
    suspects: list[Suspect] = []
    for number in ggml_type.layout.floats:
        patterns, form = columns[number.positions], form_of(number)
        largest = int(patterns.max())
        if largest >= first_non_finite(form):
            broken = np.flatnonzero(patterns >= first_non_finite(form))
            suspects += [Suspect(block, number, math.inf) for block in broken.tolist()]
        if ggml_type.quantized:
            if can_decode(ggml_type):
                suspects += implausible_scales(tile, blocks, number, patterns)
                if tile.tensor is model.head and number.field == "d":
                    suspects += rescaled_blocks(tile, blocks, number)
        elif not form.decode(largest) <= _ALWAYS_PLAUSIBLE and holds_weights(model):
            suspects += _implausible_weights(tile, number, patterns)
    worst: dict[int, Suspect] = {}
    for suspect in sorted(suspects, key=lambda suspect: (suspect.block, -abs(suspect.lift))):
        start, end = tile.offset_of(suspect.block), tile.offset_of(suspect.block + 1)
        if not any(run.start < end and start < run.end for run in told):
            worst.setdefault(suspect.block, suspect)
    if len(worst) > max(room, 0):
        yield _summary(tile, list(worst))
        return
    for block, suspect in worst.items():
        yield _finding(tile, blocks[block], suspect, columns[suspect.number.positions])


def _summary(tile: Tile, blocks: list[int]) -> Finding:
    start, end = tile.offset_of(blocks[0]), tile.offset_of(blocks[-1] + 1)
    return Garbled(
        n_blocks=len(blocks),
        tensor=tile.tensor.name,
        block=tile.first_block + blocks[0],
        byte_offset=start,
        n_bytes=end - start,
    )


def _implausible_weights(tile: Tile, number: Number, patterns: NDArray[Any]) -> Iterator[Suspect]:
    form = form_of(number)
    finite = patterns < first_non_finite(form)
    live = np.sort(patterns[finite & (patterns > 0)])
    if len(live) < _MIN_WEIGHTS:
        return
    limit = min(
        float(form.decode(live[int(share * len(live)) - 1])) * ratio for share, ratio in _WEIGHT_LIMITS
    )
    sizes, typical = form.decode(patterns), math.log2(form.decode(live[len(live) // 2]))
    if is_unordered(tile.tensor):
        limit = min(limit, _limit_under_wide_damage(form.decode(live)))
    for block in np.flatnonzero(finite & (sizes > max(limit, _ALWAYS_PLAUSIBLE))).tolist():
        yield Suspect(block, number, math.log2(sizes[block]) - typical)


def _limit_under_wide_damage(sizes: NDArray[Any]) -> float:
    """The limit for a matrix's ascending sizes, when damage to over 1% has set their 99th percentile."""
    share, ratio = _WEIGHT_LIMITS[0]
    n_plausible = int(np.searchsorted(sizes, _ALWAYS_PLAUSIBLE, side="right"))
    if not _MIN_WEIGHTS <= n_plausible < share * len(sizes):
        return math.inf
    return float(sizes[n_plausible // 2]) * ratio


def _likely_rank(suspect: Suspect, patterns: NDArray[Any]) -> int | None:
    """The exponent bit whose flip brings a number nearest to the size expected, if any comes near."""
    form, pattern = form_of(suspect.number), int(patterns[suspect.block])
    ranks = range(form.mantissa_bits, form.mantissa_bits + form.exponent_bits)
    with np.errstate(divide="ignore", invalid="ignore"):
        undone = np.log2(form.decode([pattern ^ 1 << rank for rank in ranks]))
        if math.isinf(suspect.lift):
            around = np.sort(patterns[max(suspect.block - 32, 0) : suspect.block + 32])
            expected = np.log2(form.decode(around[len(around) // 2]))
        else:
            expected = np.log2(form.decode(pattern)) - suspect.lift
        misses = np.nan_to_num(np.abs(undone - expected), nan=np.inf)
    # Single weights vary far more than scales do, above all towards zero.
    tolerance = 3 if len(suspect.number.weights) > 1 else 12
    return ranks[int(misses.argmin())] if misses.min() <= tolerance else None


def _overflowed(suspect: Suspect, patterns: NDArray[Any]) -> bool:
    """One flip makes an infinity only of an exact power of two, such as 1. Of any other it makes a NaN."""
    form = form_of(suspect.number)
    infinity = first_non_finite(form)
    if (form.n_bits, form.exponent_bits) != (16, 5) or patterns[suspect.block] != infinity:
        return False
    around = patterns[max(suspect.block - 32, 0) : suspect.block + 32]
    # Arbitrary bytes hold a thousand NaNs for each infinity.
    return not (around > infinity).any() and not (form.decode(around) == 1).any()


def _finding(tile: Tile, block: NDArray[np.uint8], suspect: Suspect, patterns: NDArray[Any]) -> Finding:
    tensor, number = tile.tensor, suspect.number
    form, layout, byte_offset = form_of(number), tensor.type.layout, tile.offset_of(suspect.block)
    facts: dict[str, Any] = {
        "tensor": tensor.name,
        "block": tile.first_block + suspect.block,
        "byte_offset": byte_offset,
        "n_bytes": layout.n_bytes,
        "type": tensor.type.name,
        "field": number.field if tensor.type.quantized else None,
    }
    if _overflowed(suspect, patterns):
        return Overflow(**facts)
    if (rank := _likely_rank(suspect, patterns)) is not None:
        position = layout.position(number.positions[rank], big_endian=tensor.big_endian)
        facts["likely_bit"] = 8 * byte_offset + position
        facts["likely_value"] = float(form.decode(int(number.raw(block)) ^ 1 << rank))
        facts["exponent_bit"] = rank - form.mantissa_bits
    value = float(number.value(block))
    if math.isinf(suspect.lift):
        return BadValue(kind="non_finite", value=value, **facts)
    kind: ValueKind = "scale_outlier" if tensor.type.quantized else "weight_outlier"
    return BadValue(kind=kind, value=value, log2_excess=suspect.lift, **facts)
