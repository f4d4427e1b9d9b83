"""Changed bytes, from a reference or a seal, told as one finding for each block that they lie in."""

import bisect
from collections.abc import Iterator

import numpy as np

from faultscope.bitmap import Region, regions
from faultscope.container import Model
from faultscope.container.overlay import Changes
from faultscope.integrity.findings import MAX_LISTED, Finding

MAX_LISTED_BITS = 1 << 21
_BITS_IN_MESSAGE = 4


class Differences:
    """Words changes in the terms of a sound model's layout, or by offset alone if there is none."""

    def __init__(self, layout: Model | None, *, baseline: str, advice: str) -> None:
        self._regions = regions(layout) if layout else []
        self._baseline, self._advice = baseline, advice
        self._listed = self._listed_bits = 0

    def _parts(self, start: int, end: int) -> Iterator[tuple[Region | None, int, int]]:
        first = bisect.bisect_right(self._regions, start, key=lambda region: region.end)
        last = bisect.bisect_left(self._regions, end, key=lambda region: region.start)
        for region in self._regions[first:last]:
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
                found = f"{part.n_bits:,} bits differ from {self._baseline}, too many to list"
                yield self._finding("changed_span", region, *_extent(part), found)
                continue
            self._listed += len(cuts) + 1
            self._listed_bits += part.n_bits
            for block in map(Changes, np.split(part.offsets, cuts), np.split(part.masks, cuts)):
                yield self._of_block(region, block)

    def of_span(self, start: int, end: int) -> Iterator[Finding]:
        """Damage that is known only to lie somewhere in a span."""
        for region, first, last in self._parts(start, end):
            if not region or region.kind != "padding" or (first, last) == (start, end):
                found = f"these {last - first:,} bytes lie in sectors that differ from {self._baseline}"
                yield self._finding("changed_span", region, first, last, found)

    def _of_block(self, region: Region | None, changes: Changes) -> Finding:
        bits = tuple(changes.bits().tolist())
        shown = ", ".join(map(str, bits[:_BITS_IN_MESSAGE])) + (", ..." * (len(bits) > _BITS_IN_MESSAGE))
        found = f"bit {shown} differs" if len(bits) == 1 else f"{len(bits):,} bits ({shown}) differ"
        found += f" from {self._baseline}"
        if len(bits) == 1 and region and region.tensor and region.bit_class is None:
            layout = region.tensor.type.layout
            stored = (bits[0] - 8 * region.tensor.byte_offset) % (8 * layout.n_bytes)
            meaning = layout.bits[layout.position(stored, big_endian=region.tensor.big_endian)]
            found += f" (field {meaning.field}, bit {meaning.field_bit}: {meaning.bit_class})"
        return self._finding("changed", region, *_extent(changes), found, bits)

    def _finding(
        self, kind: str, region: Region | None, start: int, end: int, found: str, bits: tuple[int, ...] = ()
    ) -> Finding:
        in_blocks = region and region.bit_class is None
        block = (start - _origin(region)) // _unit_bytes(region) if in_blocks else None
        return Finding(
            kind=kind,
            message=f"{_place(region, block)} at byte {start:,}: {found}. {self._advice}",
            tensor=region.tensor.name if region and region.tensor else None,
            block=block,
            byte_offset=start,
            n_bytes=end - start,
            bits=bits,
        )


def _extent(changes: Changes) -> tuple[int, int]:
    return int(changes.offsets[0]), int(changes.offsets[-1]) + 1


def _origin(region: Region | None) -> int:
    return region.tensor.byte_offset if region and region.tensor and region.kind == "tensor" else 0


def _unit_bytes(region: Region | None) -> int:
    """Outside blocks, changes are grouped by page."""
    return region.tensor.type.layout.n_bytes if region and region.tensor and not region.bit_class else 4096


def _place(region: Region | None, block: int | None) -> str:
    if region and region.entry:
        return f"The key {region.entry.key}"
    if not region or not region.tensor:
        return f"The {region.kind if region else 'file'}"
    if region.kind == "tensor_table":
        return f"The table entry of {region.tensor.name}"
    return region.tensor.name + ("" if block is None else f", {region.tensor.type.name} block {block:,}")
