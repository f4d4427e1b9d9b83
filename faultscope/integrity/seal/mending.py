"""Comparing a model with its seal, and working out the changes that would restore it."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from faultscope.base.files import StrPath
from faultscope.base.progress import progress_bar
from faultscope.integrity.seal.cauchy import parity_of
from faultscope.integrity.seal.crc import checksums, double_flip, single_flips
from faultscope.integrity.seal.file import Seal
from faultscope.integrity.seal.geometry import FOLDS, PAGE_BYTES, Geometry
from faultscope.integrity.seal.peeling import plan_for
from faultscope.integrity.seal.place import is_meant_for
from faultscope.integrity.seal.strand import Strand
from faultscope.integrity.seal.stripes import Folds, sector_batches
from faultscope.layout.container.model import sha256_of
from faultscope.layout.container.overlay import NO_CHANGES, ByteSpans, Changes, View
from faultscope.layout.container.shards import view_as
from faultscope.layout.sources import Source

Sectors = NDArray[np.intp]


@dataclass(frozen=True)
class Diagnosis:
    intact: bool = False
    """Every sealed byte is as it was, by SHA-256. A file may still be longer or shorter than it was."""
    foreign: bool = False
    """Most of the model is other data, neither zeroed nor flipped here and there."""
    changes: Changes = NO_CHANGES
    """What the seal would undo. Checksums and parity agree on it; the result's SHA-256 is the proof."""
    lost: ByteSpans = ()
    """Spans of damaged sectors that the seal can't restore."""
    damaged: ByteSpans = ()
    """Spans of all the sectors that fail their checksums."""


@dataclass(frozen=True)
class SealedModel:
    """A model held against a seal. Its files are read only once something asks for the `diagnosis`."""

    source: Source
    seal: Seal
    named: StrPath | None = None
    """The seal, or the folder of seals, that the user gave."""

    @cached_property
    def is_meant(self) -> bool:
        return is_meant_for(self.seal, self.source, self.named)

    @cached_property
    def view(self) -> View:
        """The stored files, at their sealed sizes."""
        return view_as(self.source, self.seal.geometry.shard_bytes, f"The seal {self.seal.file.name}")

    @cached_property
    def diagnosis(self) -> Diagnosis:
        return _diagnose(self.view, self.seal)

    @property
    def mended(self) -> View:
        return self.view.changed(self.diagnosis.changes)

    def has_sizes_of(self, view: View) -> bool:
        return self.seal.geometry.shard_bytes == view.sizes

    def can_mend(self) -> bool:
        """Whether a repair would succeed, proved by the SHA-256 of its result."""
        if self.diagnosis.intact or self.diagnosis.foreign or self.diagnosis.lost:
            return self.diagnosis.intact
        return tuple(map(sha256_of, self.mended.files)) == self.seal.sha256


class _Wrong(NamedTuple):
    """The sectors of one stripe that fail their checksums, counted within it."""

    stripe: range
    sectors: Sectors
    syndromes: NDArray[np.uint32]
    single: NDArray[np.bool_]
    """Whether one flip would explain each."""
    flips: NDArray[np.intp]
    """Where one would, that bit of the model."""


def _diagnose(view: View, seal: Seal) -> Diagnosis:
    geometry = seal.geometry
    digests = [hashlib.sha256() for _ in view.files]
    blank = checksums(np.zeros((1, geometry.sector_bytes), np.uint8))
    stripes: list[_Wrong] = []
    n_filled = n_garbled = 0
    with progress_bar("verifying", total=geometry.n_bytes, unit="B") as bar:
        for stripe in geometry.stripes():
            parts = []
            for sectors in sector_batches(view, geometry, stripe, digests):
                parts.append(checksums(sectors))
                bar.update(sectors.size)
            found = np.concatenate(parts)
            filled, syndromes = found != blank, found ^ seal.checksums(stripe)
            n_filled += int(filled.sum())
            if syndromes.any():
                stripes.append(wrong := _wrong_sectors(geometry, stripe, syndromes))
                n_garbled += int(filled[wrong.sectors[~wrong.single]].sum())
    if tuple(digest.hexdigest() for digest in digests) == seal.sha256:
        return Diagnosis(intact=True)
    changes: list[Changes] = []
    lost: list[Sectors] = []
    for wrong in stripes:
        _StripeMender(view, seal, wrong).mend(changes, lost)
    whole = Changes.joined(changes).within(0, geometry.n_bytes)
    # A cut or a garbled page spoils a few sectors of however small a remnant.
    few = PAGE_BYTES // geometry.sector_bytes + 2 * len(view.files)
    if (lost and n_garbled > max(n_filled // 2, few)) or _replaces_the_file(view, geometry, whole):
        return Diagnosis(foreign=True)
    damaged = [wrong.stripe.start + wrong.sectors for wrong in stripes]
    return Diagnosis(changes=whole, lost=_spans(lost, geometry), damaged=_spans(damaged, geometry))


def foreign_message(view: View, seal: Seal) -> str:
    return (
        f"Most of {view.files[0].name} differs from the seal {seal.file.name}, so the seal is of another "
        "file, or this one was replaced. Use the seal that was made from it."
    )


def _wrong_sectors(geometry: Geometry, stripe: range, syndromes: NDArray[np.uint32]) -> _Wrong:
    sectors = np.flatnonzero(syndromes)
    explained, within = single_flips(syndromes[sectors], geometry.sector_bytes)
    bits = 8 * geometry.sector_bytes * (stripe.start + sectors) + within
    # The last sector's padding is not stored, so it can't have flipped.
    single = explained & (bits < 8 * geometry.n_bytes)
    return _Wrong(stripe, sectors, syndromes[sectors], single, bits)


def _replaces_the_file(view: View, geometry: Geometry, changes: Changes) -> bool:
    """The seal of a tiny model holds enough parity to turn any file into that model, which is no repair."""
    most = geometry.most_garbled_bytes + geometry.n_sectors
    if len(changes.offsets) <= most:
        return False
    found = np.frombuffer(view.read(0, geometry.n_bytes), np.uint8)
    return int(np.count_nonzero(found[changes.offsets])) > most


def _spans(parts: list[Sectors], geometry: Geometry) -> ByteSpans:
    if not parts:
        return ()
    sectors = np.sort(np.concatenate(parts))
    breaks = np.diff(sectors) > 1
    starts = sectors[np.append(True, breaks)] * geometry.sector_bytes
    ends = np.minimum((sectors[np.append(breaks, True)] + 1) * geometry.sector_bytes, geometry.n_bytes)
    return tuple(zip(starts.tolist(), ends.tolist(), strict=True))


class _StripeMender:
    """Undoes single flips by their checksums, and then asks each strand's parity about the rest."""

    def __init__(self, view: View, seal: Seal, wrong: _Wrong) -> None:
        self._view, self._seal, self._geometry, self._wrong = view, seal, seal.geometry, wrong

    def mend(self, changes: list[Changes], lost: list[Sectors]) -> None:
        """Add each strand's damage to one or the other. A flip that parity can't confirm counts as lost."""
        stripe, sectors, syndromes, single, flips = self._wrong
        strands = sectors % self._geometry.strands
        for strand in np.unique(strands).tolist():
            ours = strands == strand
            wrong = _Wrong(stripe, sectors[ours], syndromes[ours], single[ours], flips[ours])
            errors = self._errors(strand, wrong)
            if errors is None:
                lost.append(stripe.start + sectors[ours])
            else:
                changes += [Changes.of_bits(flips[ours & single]), *errors]

    @cached_property
    def _folds(self) -> Folds:
        flips, folds = self._wrong.flips[self._wrong.single], Folds(self._geometry)
        unflipped = self._view.changed(Changes.of_bits(flips))
        for sectors in sector_batches(unflipped, self._geometry, self._wrong.stripe):
            folds.extend(sectors)
        return folds

    def _errors(self, strand: int, wrong: _Wrong) -> list[Changes] | None:
        size, parity = self._geometry.sector_bytes, self._geometry.parity
        members = wrong.stripe[strand :: self._geometry.strands]
        places, single = wrong.sectors // self._geometry.strands, wrong.single
        garbled = dict(zip(places[~single].tolist(), wrong.syndromes[~single].tolist(), strict=True))

        def pair_at(place: int) -> list[int]:
            # A lost page, which shows as zeros, is the likeliest thing to pass for a pair of flips.
            if place not in garbled or bytes(64) in self._view.read(members[place] * size, size):
                return []
            return double_flip(garbled[place], size)

        # A hopeless strand is not worth a second pass over the stripe.
        if plan_for(garbled, parity, pair_at) is None:
            return None
        mismatch = {
            n_rows: parity_of(self._folds.strand(fold, strand), parity)
            ^ self._seal.parity(wrong.stripe, strand, fold)
            for fold, n_rows in enumerate(FOLDS)
        }
        errors = Strand(len(members), parity, garbled, places[single].tolist(), mismatch, pair_at).errors()
        if errors is None:
            return None
        return [Changes.of_xor(error, members[place] * size) for place, error in errors.items()]
