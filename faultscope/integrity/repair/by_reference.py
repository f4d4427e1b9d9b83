"""A repair from a sound copy, of which as little is fetched as will make each file pass its digest."""

import contextlib
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from faultscope.container import Model, Shard, load_model
from faultscope.container.overlay import View, ViewedFile
from faultscope.container.shards import view_as
from faultscope.errors import FormatError, InputError, option
from faultscope.integrity.check import find_damage
from faultscope.integrity.findings import Finding
from faultscope.integrity.proof import Proof
from faultscope.integrity.reference import FOREIGN_SHARE, is_other_model
from faultscope.integrity.repair.destination import Destination, length_changes, write_file
from faultscope.integrity.repair.records import Repaired
from faultscope.integrity.seal.file import Seal
from faultscope.integrity.seal.geometry import PAGE_BYTES
from faultscope.integrity.seal.mending import diagnose, foreign_message
from faultscope.progress import log, progress_bar
from faultscope.sources import LocalFile, Source
from faultscope.sources.origin import claimed_sha256

Spans = Sequence[tuple[int, int]]

_REQUEST_PAGES = 4096
# Hashing is so much quicker than downloading that it pays to look this often whether the search can stop.
_SEARCH_PARTS = 8


def repair_from_reference(
    source: Source,
    reference: Model,
    seal: Seal | None,
    sha256: Sequence[str],
    to: Destination,
    *,
    seal_named: bool,
) -> Repaired:
    """A seal that was found rather than named is passed over if it is of another file."""
    model = _parsed(source)
    if model and is_other_model(model, reference):
        raise _other_model(source, reference)
    view = view_as(
        source, tuple(each.n_bytes for each in reference.sources), f"The reference {reference.name}"
    )
    to.check(view)
    proof, sealed_damage = Proof.at_hand(view, sha256), None
    if seal:
        sealed_damage = _sealed_damage(view, seal)
        if sealed_damage is not None:
            proof = proof.completed_by(Proof.of_seal(seal))
        elif seal_named:
            raise InputError(foreign_message(view, seal))
    if not to.wants_sound and proof.holds_for(view):
        return Repaired(model=source.name, sha256=proof.sha256, verified=True, proof=proof.name)
    return _Repair(source, reference, view, proof, sealed_damage).run(to)


def _parsed(source: Source) -> Model | None:
    with contextlib.suppress(FormatError):
        return load_model(source)
    return None


def _sealed_damage(view: View, seal: Seal) -> Spans | None:
    if seal.geometry.shard_bytes != view.sizes:
        return None
    diagnosis = diagnose(view, seal)
    return None if diagnosis.foreign else diagnosis.damaged


def _other_model(source: Source, reference: Model) -> InputError:
    return InputError(
        f"The reference {reference.name} is another model or quantization than {source.name}, not a sound "
        "copy of it. Name a copy of the same file."
    )


class _Draft:
    """A copy of one damaged file, into which pages of the reference's file are taken, each at most once."""

    def __init__(self, file: ViewedFile, reference: Source, path: Path) -> None:
        self.file, self.path, self._reference = file, path, reference
        self.sha256 = write_file(file, path)
        self.n_bytes_fetched = self.n_bytes_changed = self.n_bits_changed = 0
        self._taken = np.zeros(-(-file.n_bytes // PAGE_BYTES), bool)

    @property
    def differs(self) -> bool:
        return self.file.differs or self.n_bytes_changed > 0

    def take(self, spans: Spans) -> None:
        """The spans are of the whole model."""
        wanted = np.zeros_like(self._taken)
        for start, end in spans:
            first, last = max(start - self.file.start, 0), max(end - self.file.start, 0)
            wanted[first // PAGE_BYTES : -(-last // PAGE_BYTES)] = True
        wanted &= ~self._taken
        if not wanted.any():
            return
        self._taken |= wanted
        runs = np.flatnonzero(np.diff(wanted, prepend=False, append=False)).reshape(-1, 2).tolist()
        bar = progress_bar("fetching", total=int(wanted.sum()) * PAGE_BYTES, unit="B")
        with bar, self.path.open("rb+") as copy:
            for first, last in runs:
                for page in range(first, last, _REQUEST_PAGES):
                    copy.seek(page * PAGE_BYTES)
                    bar.update(copy.write(self._fetch(page, min(last - page, _REQUEST_PAGES))))
            copy.seek(0)
            self.sha256 = hashlib.file_digest(copy, "sha256").hexdigest()

    def _fetch(self, page: int, n_pages: int) -> bytes:
        span = page * PAGE_BYTES, n_pages * PAGE_BYTES
        theirs = self._reference.read(*span)
        ours = self.file.stored.read(span[0], len(theirs)) if self.file.stored else b""
        xor = np.frombuffer(ours, np.uint8) ^ np.frombuffer(theirs, np.uint8, len(ours))
        self.n_bytes_fetched += len(theirs)
        self.n_bytes_changed += int(np.count_nonzero(xor))
        self.n_bits_changed += int(np.bitwise_count(xor[xor != 0]).sum())
        return theirs


@dataclass(frozen=True)
class _Repair:
    source: Source
    reference: Model
    view: View
    proof: Proof
    """What vouches for the model, as opposed to the reference."""
    sealed_damage: Spans | None

    def run(self, to: Destination) -> Repaired:
        proof = self.proof.completed_by(Proof.at_hand(View.of(self.reference.sources)))
        drafts: list[_Draft] = []
        with to.drafts(self.view) as paths:
            for index, (target, path) in enumerate(list(paths.items())):
                shard, digest = self.reference.shards[index], proof.digests[index]
                drafts.append(draft := _Draft(self.view.files[index], shard.source, path))
                self._fill(draft, shard, digest.sha256 if digest else claimed_sha256(shard.source))
                if to.replaces and not draft.differs:
                    paths.pop(target).unlink()
            found = tuple(draft.sha256 for draft in drafts)
            self._judge(drafts, proof, found)
            if not to.wants_sound and not any(draft.differs for draft in drafts):
                paths.clear()
        n_added, n_removed = length_changes(self.view)
        return Repaired(
            model=self.source.name,
            files=tuple(paths),
            sha256=found,
            verified=True,
            bits_changed=sum(draft.n_bits_changed for draft in drafts),
            bytes_added=n_added,
            bytes_removed=n_removed,
            proof=self.proof.name or f"the reference {self.reference.name}",
            replaced=to.replaces and bool(paths),
            bytes_fetched=sum(draft.n_bytes_fetched for draft in drafts),
        )

    def _fill(self, draft: _Draft, shard: Shard, sha256: str | None) -> None:
        if sha256 is None:
            if shard.source.path is None:
                log.info(
                    "With no seal or digest to say when it is mended, all of %s is read", shard.source.name
                )
            draft.take([(shard.start, shard.end)])
            return
        stages = self._likeliest_first(shard)
        while draft.sha256 != sha256 and (spans := next(stages, None)) is not None:
            draft.take(spans)

    def _likeliest_first(self, shard: Shard) -> Iterator[Spans]:
        yield [*self.view.absent(), *(self.sealed_damage or ())]
        placed = ((each.byte_offset, each.n_bytes or 1) for each in self._damage or ())
        yield [(start, start + n_bytes) for start, n_bytes in placed if start is not None]
        yield [(shard.start, shard.data_start)]
        step = -(-shard.source.n_bytes // (1 if shard.source.path else _SEARCH_PARTS))
        yield from ([(start, start + step)] for start in range(shard.start, shard.end, step))

    @cached_property
    def _damage(self) -> list[Finding] | None:
        """What a check finds in the model at its proper length, or None if it can't be parsed."""
        model = _parsed(self.view.files[0])
        return find_damage(model, ask_loader=False) if model else None

    def _judge(self, drafts: list[_Draft], proof: Proof, found: tuple[str, ...]) -> None:
        """Refuse a result that a digest disproves. Without one, the reference must look like a sound copy."""
        if digest := proof.failed_by(found):
            raise InputError(
                f"The reference {self.reference.name} is damaged too, or is another version than "
                f"{self.source.name}: it fails {digest}. Name another copy."
            )
        if self.proof.name or not any(draft.differs for draft in drafts):
            return
        n_stored = sum(min(file.n_bytes_stored, file.n_bytes) for file in self.view.files)
        if sum(draft.n_bytes_changed for draft in drafts) > FOREIGN_SHARE * n_stored and not self._is_wreck():
            raise _other_model(self.source, self.reference)
        if not proof.name and self._brings_damage(drafts):
            raise InputError(
                f"The reference {self.reference.name} shows damage that {self.source.name} doesn't. Name "
                f"a sound copy, or if it was made so, give its digest as {option('sha256')}."
            )

    def _is_wreck(self) -> bool:
        """As opposed to a sound file of other content, such as a fine-tune."""
        return not any(length_changes(self.view)) if self._damage is None else bool(self._damage)

    def _brings_damage(self, drafts: list[_Draft]) -> bool:
        files = {d.file.file_name: LocalFile.open(d.path) if d.differs else d.file.stored for d in drafts}
        mended = load_model(View(files, self.view.sizes).files[0])
        old = {(finding.kind, finding.byte_offset) for finding in self._damage or ()}
        return any((new.kind, new.byte_offset) not in old for new in find_damage(mended, ask_loader=False))
