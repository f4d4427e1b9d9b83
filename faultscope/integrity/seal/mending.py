"""Comparing a model with its seal, and working out the changes that would restore it."""

import hashlib
from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from faultscope.container.overlay import NO_CHANGES, Changes, View
from faultscope.integrity.seal.cauchy import Bytes
from faultscope.integrity.seal.codes import checksums, double_flip, restored, single_flips
from faultscope.integrity.seal.file import Seal
from faultscope.integrity.seal.geometry import FOLDS, MAX_PARITY, PAGE_BYTES
from faultscope.integrity.seal.stripes import Folds, sector_batches
from faultscope.progress import progress_bar


@dataclass(frozen=True)
class Diagnosis:
    intact: bool = False
    """Every sealed byte is as it was, by SHA-256. A file may still be longer or shorter than it was."""
    foreign: bool = False
    """Most of the model is other data, neither zeroed nor flipped here and there."""
    changes: Changes = NO_CHANGES
    """What the seal would undo. Only the SHA-256 of the result proves it right."""
    lost: tuple[tuple[int, int], ...] = ()
    """Spans of damaged sectors that the seal can't restore."""


def diagnose(view: View, seal: Seal) -> Diagnosis:
    geometry = seal.geometry
    digests = [hashlib.sha256() for _ in view.files]
    damaged: dict[range, tuple[NDArray[np.intp], NDArray[np.uint32]]] = {}
    garbled, blank = 0, checksums(np.zeros((1, geometry.sector_bytes), np.uint8))
    with progress_bar("verifying", total=geometry.n_bytes, unit="B") as bar:
        for stripe in geometry.stripes():
            parts = []
            for sectors in sector_batches(view, geometry, stripe, digests):
                parts.append(checksums(sectors))
                bar.update(sectors.size)
            found = np.concatenate(parts)
            syndromes = found ^ seal.checksums(stripe)
            if len(wrong := np.flatnonzero(syndromes)):
                damaged[stripe] = wrong, syndromes[wrong]
                flips = single_flips(syndromes[wrong], geometry.sector_bytes)
                garbled += int(np.count_nonzero((flips < 0) & (found[wrong] != blank)))
    if tuple(digest.hexdigest() for digest in digests) == seal.sha256:
        return Diagnosis(intact=True)
    if garbled > max(geometry.n_sectors // 2, MAX_PARITY):
        return Diagnosis(foreign=True)
    menders = (_Mender(view, seal, stripe, *found) for stripe, found in damaged.items())
    changes, lost = [], []
    for mender in menders:
        lost += mender.mend()
        changes += mender.changes
    whole = Changes.joined(changes).within(0, geometry.n_bytes)
    if _replaces_the_file(view, whole):
        return Diagnosis(foreign=True)
    return Diagnosis(changes=whole, lost=_spans(lost, geometry.sector_bytes, geometry.n_bytes))


def _replaces_the_file(view: View, changes: Changes) -> bool:
    """The seal of a tiny model holds enough parity to turn any file into that model, which is no repair."""
    most = max(sum(view.sizes) // 4, PAGE_BYTES)
    if len(changes.offsets) <= most:
        return False
    found = np.frombuffer(view.read(0, sum(view.sizes)), np.uint8)
    return int(np.count_nonzero(found[changes.offsets])) > most


def _spans(sectors: list[int], sector_bytes: int, n_bytes: int) -> tuple[tuple[int, int], ...]:
    ordered = np.sort(sectors)
    runs = np.split(ordered, np.flatnonzero(np.diff(ordered) > 1) + 1) if sectors else []
    return tuple((int(run[0]) * sector_bytes, min(int(run[-1] + 1) * sector_bytes, n_bytes)) for run in runs)


class _Mender:
    """Mends one stripe: single flips by their checksums, and then the other sectors from parity."""

    def __init__(
        self, view: View, seal: Seal, stripe: range, wrong: NDArray[np.intp], syndromes: NDArray[np.uint32]
    ) -> None:
        self._seal, self._stripe, self._geometry = seal, stripe, seal.geometry
        size = seal.geometry.sector_bytes
        flips = single_flips(syndromes, size)
        single = flips >= 0
        self.changes = [Changes.of_bits(8 * size * (stripe.start + wrong[single]) + flips[single])]
        self._view = view.changed(self.changes[0])
        self._lanes: dict[int, dict[int, int]] = defaultdict(dict)
        for sector, syndrome in zip(wrong[~single].tolist(), syndromes[~single].tolist(), strict=True):
            self._lanes[sector % seal.geometry.lanes][sector] = syndrome
        self._folds = Folds(seal.geometry)

    def mend(self) -> list[int]:
        """Add to `changes`, and return the sectors of the model that stay damaged."""
        # Past this, even sectors that hold only two flips each would take long to try, for little hope.
        hopeful = {lane: left for lane, left in self._lanes.items() if len(left) <= 4 * MAX_PARITY}
        for sectors in sector_batches(self._view, self._geometry, self._stripe) if hopeful else ():
            self._folds.extend(sectors)
        for lane, left in hopeful.items():
            self._mend_lane(lane, left)
        return [self._stripe.start + sector for left in self._lanes.values() for sector in left]

    def _mend_lane(self, lane: int, left: dict[int, int]) -> None:
        certain, pairs = None, None
        while left:
            if any(self._peel(lane, fold, left) for fold in range(len(FOLDS))):
                continue
            # Parity is stuck. Taking some sectors for two flips can free it, but may be wrong.
            if certain is None or pairs is None:
                certain, pairs = (len(self.changes), dict(left)), self._pairs(left)
            sector = next((sector for sector in pairs if sector in left), None)
            if sector is None:
                del self.changes[certain[0] :]
                left.update(certain[1])
                return
            self._correct(sector, pairs[sector], left)

    def _peel(self, lane: int, fold: int, left: dict[int, int]) -> bool:
        """Restore a fold's damaged classes, and with them each sector that is alone in its class."""
        classes = {sector: sector // self._geometry.lanes % FOLDS[fold] for sector in left}
        members = Counter(classes.values())
        if len(members) > self._geometry.parity or 1 not in members.values():
            return False
        found = self._folds.lane(fold, lane)
        errors = found ^ restored(found, self._seal.parity(self._stripe, lane, fold), list(members))
        for sector, row in classes.items():
            if members[row] == 1:
                self._correct(sector, errors[row], left)
        return True

    def _pairs(self, left: dict[int, int]) -> dict[int, Bytes]:
        size = self._geometry.sector_bytes
        pairs = {}
        for sector, syndrome in left.items():
            # A lost page, which shows as zeros, is the likeliest thing to pass for a pair of flips.
            wiped = bytes(64) in self._view.read((self._stripe.start + sector) * size, size)
            if not wiped and (bits := double_flip(syndrome, size)):
                pairs[sector] = np.packbits(np.isin(np.arange(8 * size), bits), bitorder="little")
        return pairs

    def _correct(self, sector: int, error: Bytes, left: dict[int, int]) -> None:
        self.changes.append(Changes.of_xor(error, (self._stripe.start + sector) * len(error)))
        self._folds.add(sector, error[None])
        del left[sector]
