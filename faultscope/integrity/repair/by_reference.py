"""A repair from an intact copy, of which as little is fetched as will make each file pass its digest."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial

from faultscope.base.errors import InputError
from faultscope.base.progress import log
from faultscope.integrity.baselines import is_other_model
from faultscope.integrity.findings import Ruling
from faultscope.integrity.proof import Proof
from faultscope.integrity.repair.destination import Destination, Drafts
from faultscope.integrity.repair.graft import Graft
from faultscope.integrity.repair.records import RefusedRepairError, Repaired
from faultscope.integrity.rules.builtin import find_damage
from faultscope.integrity.ruling.judge import Judge
from faultscope.integrity.ruling.standing import reference_standing
from faultscope.integrity.seal.mending import SealedModel, foreign_message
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
    sealed: SealedModel | None,
    sha256: Sequence[str],
    to: Destination,
    judge: Judge | None,
) -> Repaired:
    """Without a `judge`, the user has insisted on the reference's bytes.

    A seal that was found rather than named is passed over if it is of another file.
    """
    model, argument = model_if_readable(source), as_argument(reference.sources[0])
    if judge and model and is_other_model(model, reference):
        raise RefusedRepairError(Ruling(cause="other_model"), reference=argument)
    sizes = tuple(file.n_bytes for file in reference.sources)
    view = view_as(source, sizes, f"The reference {reference.name}")
    to.check(view)
    own = Proof.at_hand(view, sha256) if judge else Proof.given(view, sha256)
    if judge and not to.wants_sound and own.holds_for(view):
        return Repaired(model=source.name, sha256=own.sha256, verified=True, proof=own.name)
    known: ByteSpans = view.absent()
    if judge and sealed:
        if sealed.has_sizes_of(view) and not sealed.diagnosis.foreign:
            known = [*known, *sealed.diagnosis.damaged]
            # A model that matches its seal may have been damaged before it was sealed.
            if known and not sealed.seal.of_damaged_file:
                own = own.completed_by(Proof.of_seal(sealed.seal))
        elif sealed.named:
            raise InputError(foreign_message(view, sealed.seal))
    proof = own.completed_by(Proof.of_names(View.of(reference.sources)))

    with to.drafts(view) as drafts:
        grafts = _grafted(drafts, reference, proof, known)
        found, result = tuple(graft.sha256 for graft in grafts), drafts.model()
        differs = any(graft.differs for graft in grafts)
        if judge and differs:
            ruling = judge.rule(
                view, result, reference_standing(view, reference, lambda: found, sha256, sealed)
            )
            if not ruling.allows(replacing=to.replaces):
                raise RefusedRepairError(ruling, reference=argument)
        if not differs and not to.wants_sound:
            drafts.paths.clear()
        if failed := proof.failed_by(found):
            raise InputError(
                f"The reference {reference.name} is damaged too, or is another version than "
                f"{source.name}: it fails {failed}. Name another copy."
            )
        # Damage that both files have is not mended by agreeing.
        remaining = [] if proof.name else find_damage(result)
    return drafts.result(
        model=source.name,
        sha256=found,
        verified=not remaining,
        bits_changed=sum(graft.n_bits_changed for graft in grafts),
        remaining=tuple(remaining),
        proof=own.name or f"the reference {reference.name}",
        bytes_fetched=sum(graft.n_bytes_fetched for graft in grafts),
    )


def _grafted(drafts: Drafts, reference: Model, proof: Proof, known: ByteSpans) -> list[Graft]:
    """Fill the drafts, starting with the spans that are `known` to be wrong."""
    suspected = cache(partial(_suspected_spans, drafts.view))
    grafts = []
    for index, target in enumerate(drafts.targets):
        shard, digest = reference.shards[index], proof.digests[index]
        graft = Graft(drafts.view.files[index], shard.source, drafts.paths[target])
        if sha256 := digest.sha256 if digest else claimed_sha256(shard.source):
            stages = _likeliest_first(shard, known, suspected)
            while graft.sha256 != sha256 and (spans := next(stages, None)) is not None:
                graft.take(spans)
        else:
            if shard.source.path is None:
                log.info(
                    "With no seal or digest to say when it is mended, all of %s is read", shard.source.name
                )
            graft.take([(shard.start, shard.end)])
        if drafts.in_place and not graft.differs:
            drafts.paths.pop(target).unlink()
        grafts.append(graft)
    return grafts


def _likeliest_first(
    shard: Shard, known: ByteSpans, suspected: Callable[[], ByteSpans]
) -> Iterator[ByteSpans]:
    yield known
    yield suspected()
    yield [(shard.start, shard.data_start)]
    step = -(-shard.source.n_bytes // (1 if shard.source.path else _SEARCH_PARTS))
    yield from ([(start, start + step)] for start in range(shard.start, shard.end, step))


def _suspected_spans(view: View) -> ByteSpans:
    """Where a check finds damage in the model at its proper length, if it can be parsed."""
    model = model_if_readable(view.files[0])
    placed = ((found.byte_offset, found.n_bytes or 1) for found in (find_damage(model) if model else ()))
    return [(start, start + n_bytes) for start, n_bytes in placed if start is not None]
