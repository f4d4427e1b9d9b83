"""Changed bytes, from a reference or a seal, told as one finding for each block that they lie in."""

from collections.abc import Iterator
from typing import Any, Literal

import msgspec
import numpy as np

from faultscope.integrity.findings import MAX_LISTED, Finding
from faultscope.layout.bitmap import Region, regions
from faultscope.layout.container import Model
from faultscope.layout.container.model import overlapping
from faultscope.layout.container.overlay import Changes, View

MAX_LISTED_BITS = 1 << 21

BaselineKind = Literal["reference", "seal"]


class BitMeaning(msgspec.Struct, frozen=True):
    field: str
    field_bit: int
    bit_class: str
    rank: int


class Difference(Finding, frozen=True, kw_only=True):
    baseline: BaselineKind
    region: str
    """The kind of region of the file that it lies in, such as `metadata` or `tensor`."""
    key: str | None
    type: str | None


class Changed(Difference, frozen=True, kw_only=True):
    kind: str = "changed"
    meaning: BitMeaning | None
    """Of the bit, if there is only one and it lies in a block."""


class ChangedSpan(Difference, frozen=True, kw_only=True):
    kind: str = "changed_span"
    n_bits: int | None = None
    """How many differ, where that is known but they are too many to list."""


class WrongLength(Finding, frozen=True, kw_only=True):
    """A file that is not as long as its baseline's: `missing_shard`, `truncated` or `surplus_bytes`."""

    file: str
    baseline: BaselineKind
    n_bytes_found: int
    n_bytes_expected: int


class Differences:
    """Places changes in the terms of a sound model's layout, or by offset alone if there is none."""

    def __init__(self, layout: Model | None, baseline: BaselineKind) -> None:
        self._regions = regions(layout) if layout else []
        self._baseline = baseline
        self._listed = self._listed_bits = 0

    def _parts(self, start: int, end: int) -> Iterator[tuple[Region | None, int, int]]:
        for region in self._regions[overlapping(self._regions, start, end)]:
            yield region, max(start, region.start), min(end, region.end)
        if end > (covered := self._regions[-1].end if self._regions else 0):
            yield None, max(start, covered), end

    def of_changes(self, changes: Changes) -> Iterator[Finding]:
        if not len(changes.offsets):
            return
        for region, start, end in self._parts(int(changes.offsets[0]), int(changes.offsets[-1]) + 1):
            part = changes.within(start, end)
            if not len(part.offsets):
                continue
            cuts = np.flatnonzero(np.diff((part.offsets - _origin(region)) // _unit_bytes(region))) + 1
            if self._listed + len(cuts) >= MAX_LISTED or self._listed_bits + part.n_bits > MAX_LISTED_BITS:
                yield ChangedSpan(**self._place(region, *_extent(part)), n_bits=part.n_bits)
                continue
            self._listed += len(cuts) + 1
            self._listed_bits += part.n_bits
            for block in map(Changes, np.split(part.offsets, cuts), np.split(part.masks, cuts)):
                yield self._of_block(region, block)

    def of_span(self, start: int, end: int) -> Iterator[Finding]:
        """Damage that is known only to lie somewhere in a span."""
        for region, first, last in self._parts(start, end):
            if not region or region.kind != "padding" or (first, last) == (start, end):
                yield ChangedSpan(**self._place(region, first, last))

    def _of_block(self, region: Region | None, changes: Changes) -> Finding:
        bits, meaning = tuple(changes.bits.tolist()), None
        if len(bits) == 1 and region and region.tensor and region.bit_class is None:
            layout = region.tensor.type.layout
            stored = (bits[0] - 8 * region.tensor.byte_offset) % (8 * layout.n_bytes)
            bit = layout.bits[layout.position(stored, big_endian=region.tensor.big_endian)]
            meaning = BitMeaning(bit.field, bit.field_bit, str(bit.bit_class), bit.rank)
        return Changed(**self._place(region, *_extent(changes)), bits=bits, meaning=meaning)

    def _place(self, region: Region | None, start: int, end: int) -> dict[str, Any]:
        tensor = region.tensor if region else None
        in_blocks = region is not None and region.bit_class is None
        return {
            "baseline": self._baseline,
            "region": region.kind if region else "file",
            "key": region.entry.key if region and region.entry else None,
            "tensor": tensor.name if tensor else None,
            "type": tensor.type.name if tensor else None,
            "block": (start - _origin(region)) // _unit_bytes(region) if in_blocks else None,
            "byte_offset": start,
            "n_bytes": end - start,
        }


def wrong_lengths(view: View, baseline: BaselineKind) -> Iterator[Finding]:
    for file in view.files:
        if file.stored is None:
            kind = "missing_shard"
        elif file.n_bytes_stored != file.n_bytes:
            kind = "truncated" if file.n_bytes_stored < file.n_bytes else "surplus_bytes"
        else:
            continue
        yield WrongLength(
            kind=kind,
            file=file.name,
            baseline=baseline,
            n_bytes_found=file.n_bytes_stored,
            n_bytes_expected=file.n_bytes,
            byte_offset=file.start + min(file.n_bytes, file.n_bytes_stored),
            n_bytes=abs(file.n_bytes - file.n_bytes_stored),
        )


def _extent(changes: Changes) -> tuple[int, int]:
    return int(changes.offsets[0]), int(changes.offsets[-1]) + 1


def _origin(region: Region | None) -> int:
    return region.tensor.byte_offset if region and region.tensor and region.kind == "tensor" else 0


def _unit_bytes(region: Region | None) -> int:
    """The size of the unit by which changes are grouped: a block, or outside blocks a page."""
    return region.tensor.type.layout.n_bytes if region and region.tensor and not region.bit_class else 4096
