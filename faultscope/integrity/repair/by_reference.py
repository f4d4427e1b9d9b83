"""A repair from an intact copy, of which as little is fetched as will make each file pass its digest."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from faultscope.base.errors import InputError
from faultscope.base.progress import log
from faultscope.integrity.findings import Finding
from faultscope.integrity.proof import Proof
from faultscope.integrity.reference import is_other_model
from faultscope.integrity.repair.destination import Destination, length_changes
from faultscope.integrity.repair.graft import Graft
from faultscope.integrity.repair.records import Repaired
from faultscope.integrity.rules.builtin import find_damage
from faultscope.integrity.ruling.judge import Judge
from faultscope.integrity.ruling.records import RefusedRepairError, Ruling
from faultscope.integrity.ruling.standing import reference_baseline
from faultscope.integrity.seal.file import Seal
from faultscope.integrity.seal.mending import Diagnosis, diagnose, foreign_message
from faultscope.layout.container import Model, Shard
from faultscope.layout.container.overlay import ByteSpans, View
from faultscope.layout.container.shards import model_if_readable, view_as
from faultscope.layout.sources import Source, as_argument
from faultscope.layout.sources.origin import claimed_sha256

# Hashing is so much quicker than downloading that it pays to look this often whether the search can stop.
_SEARCH_PARTS = 8


def repair_from_reference(
    source: Source,
    reference: Model,
    seal: Seal | None,
    sha256: Sequence[str],
    to: Destination,
    judge: Judge | None,
    *,
    seal_named: bool,
) -> Repaired:
    """Without a `judge`, the user has insisted on the reference's bytes.

    A seal that was found rather than named is passed over if it is of another file.
    """
    model = model_if_readable(source)
    if judge and model and is_other_model(model, reference):
        raise RefusedRepairError(Ruling(cause="other_model"), reference=as_argument(reference.sources[0]))
    view = view_as(
        source, tuple(each.n_bytes for each in reference.sources), f"The reference {reference.name}"
    )
    to.check(view)
    if not judge:
        return _Repair(source, reference, view, Proof.given(view, sha256)).run(to)
    proof, diagnosis = Proof.at_hand(view, sha256), None
    if not to.wants_sound and proof.holds_for(view):
        return Repaired(model=source.name, sha256=proof.sha256, verified=True, proof=proof.name)
    if seal:
        diagnosis = diagnose(view, seal) if seal.geometry.shard_bytes == view.sizes else None
        if diagnosis is None or diagnosis.foreign:
            if seal_named:
                raise InputError(foreign_message(view, seal))
        # A model that matches its seal may have been damaged before it was sealed.
        elif (diagnosis.damaged or view.absent()) and not seal.of_damaged_file:
            proof = proof.completed_by(Proof.of_seal(seal))
    return _Repair(source, reference, view, proof, diagnosis, seal, sha256, judge).run(to)


@dataclass(frozen=True)
class _Repair:
    source: Source
    reference: Model
    view: View
    proof: Proof
    """What vouches for the result, apart from the reference."""
    diagnosis: Diagnosis | None = None
    """What `seal` shows of the model, if it is of the same size."""
    seal: Seal | None = None
    given_sha256: Sequence[str] = ()
    judge: Judge | None = None

    def run(self, to: Destination) -> Repaired:
        proof = self.proof.completed_by(Proof.of_names(View.of(self.reference.sources)))
        grafts: list[Graft] = []
        with to.drafts(self.view) as drafts:
            for index, (target, path) in enumerate(list(drafts.paths.items())):
                shard, digest = self.reference.shards[index], proof.digests[index]
                grafts.append(graft := Graft(self.view.files[index], shard.source, path))
                self._fill(graft, shard, digest.sha256 if digest else claimed_sha256(shard.source))
                if to.replaces and not graft.differs:
                    drafts.paths.pop(target).unlink()
            found, result = tuple(graft.sha256 for graft in grafts), drafts.model()
            if any(graft.differs for graft in grafts):
                self._require_evidence(result, found, replacing=to.replaces)
            elif not to.wants_sound:
                drafts.paths.clear()
            if digest_name := proof.failed_by(found):
                raise InputError(
                    f"The reference {self.reference.name} is damaged too, or is another version than "
                    f"{self.source.name}: it fails {digest_name}. Name another copy."
                )
            # Damage that both files have is not mended by agreeing.
            remaining = [] if proof.name else find_damage(result)
        n_added, n_removed = length_changes(self.view)
        return drafts.result(
            model=self.source.name,
            sha256=found,
            verified=not remaining,
            bits_changed=sum(graft.n_bits_changed for graft in grafts),
            bytes_added=n_added,
            bytes_removed=n_removed,
            remaining=tuple(remaining),
            proof=self.proof.name or f"the reference {self.reference.name}",
            bytes_fetched=sum(graft.n_bytes_fetched for graft in grafts),
        )

    def _require_evidence(self, result: Model, found: tuple[str, ...], *, replacing: bool) -> None:
        if self.judge:
            view, reference = self.view, self.reference
            baseline = reference_baseline(
                view, result, reference, lambda: found, self.given_sha256, self.seal, self.diagnosis
            )
            ruling = self.judge.rule(view, baseline)
            if not ruling.allows(replacing=replacing):
                raise RefusedRepairError(ruling, reference=as_argument(reference.sources[0]))

    def _fill(self, graft: Graft, shard: Shard, sha256: str | None) -> None:
        if sha256 is None:
            if shard.source.path is None:
                log.info(
                    "With no seal or digest to say when it is mended, all of %s is read", shard.source.name
                )
            graft.take([(shard.start, shard.end)])
            return
        stages = self._likeliest_first(shard)
        while graft.sha256 != sha256 and (spans := next(stages, None)) is not None:
            graft.take(spans)

    def _likeliest_first(self, shard: Shard) -> Iterator[ByteSpans]:
        sealed = self.diagnosis.damaged if self.diagnosis and not self.diagnosis.foreign else ()
        yield [*self.view.absent(), *sealed]
        placed = ((each.byte_offset, each.n_bytes or 1) for each in self._damage or ())
        yield [(start, start + n_bytes) for start, n_bytes in placed if start is not None]
        yield [(shard.start, shard.data_start)]
        step = -(-shard.source.n_bytes // (1 if shard.source.path else _SEARCH_PARTS))
        yield from ([(start, start + step)] for start in range(shard.start, shard.end, step))

    @cached_property
    def _damage(self) -> list[Finding] | None:
        """What a check finds in the model at its proper length, or None if it can't be parsed."""
        model = model_if_readable(self.view.files[0])
        return find_damage(model) if model else None
