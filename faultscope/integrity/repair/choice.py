"""Which way a model is mended, from what the user gave and what lies at hand."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from faultscope.base.errors import FormatError, InputError, SourceError, option
from faultscope.base.files import StrPath
from faultscope.integrity.copies import SplitCopiesError, right_digests, set_files, split_files
from faultscope.integrity.proof import Proof
from faultscope.integrity.repair.by_guess import repair_by_guess
from faultscope.integrity.repair.by_reference import repair_from_reference
from faultscope.integrity.repair.by_seal import repair_from_seal
from faultscope.integrity.repair.destination import Destination, Drafts
from faultscope.integrity.repair.records import Repaired
from faultscope.integrity.rules.builtin import find_damage
from faultscope.integrity.ruling.judge import Judge
from faultscope.integrity.seal.file import Seal, open_seal
from faultscope.integrity.seal.mending import SealedModel
from faultscope.integrity.seal.place import find_seal
from faultscope.layout.container import shard_names
from faultscope.layout.container.overlay import View
from faultscope.layout.container.shards import model_if_readable, parsed
from faultscope.layout.sources import Source, expected_digest, given_digests, is_path, open_source
from faultscope.layout.sources.origin import with_refetch_advice
from faultscope.llamacpp.loader import Loader


@dataclass(frozen=True)
class Means:
    seal: StrPath | None = None
    against: StrPath | None = None
    guess: bool = False
    sha256: Sequence[str] = ()
    insist: bool = False
    """Take the seal's or the reference's bytes without evidence that they are the right ones."""


def repair_model(source: Source, means: Means, to: Destination, loader: Loader) -> Repaired:
    """Mend one model. All routes read the cached copy, so the disk's is looked at first and last."""
    seal, splits = _seal_for(source, means), split_files(set_files(source))
    for split in splits:
        expected = [*given_digests(means.sha256, len(means.sha256)), expected_digest(split.file)]
        finding = split.finding(right_digests(expected, seal, _local_reference(means)))
        if finding.kind == "bad_memory":
            raise SplitCopiesError(finding)
    result = _by_some_route(source, seal, means, to, None if means.insist else Judge(loader))
    if splits and result.verified and not result.files:
        return _as_it_is(source, result.sha256, result.proof, to, {split.file.path for split in splits})
    if to.replaces and (left := [split for split in splits if split.file.path not in result.files]):
        raise SplitCopiesError(left[0].finding(result.sha256))
    return result


def _local_reference(means: Means) -> list[Source]:
    if means.against is None or not is_path(os.fspath(means.against)):
        return []
    return set_files(open_source(means.against))


def _by_some_route(
    source: Source, seal: Seal | None, means: Means, to: Destination, judge: Judge | None
) -> Repaired:
    sealed = SealedModel(source, seal, means.seal) if seal else None
    own_seal = sealed if sealed and sealed.is_meant else None
    if seal:
        to = replace(to, protect=(seal.file.path,))
    if means.against is not None:
        reference = parsed(open_source(means.against, header_only=True, read_ahead=False))
        reference.require_sound()
        to = replace(to, protect=(*to.protect, *(each.path for each in reference.sources if each.path)))
        return repair_from_reference(source, reference, own_seal, means.sha256, to, judge)
    if sealed and not means.guess:
        return repair_from_seal(sealed, means.sha256, to, judge)
    view = _stored_view(source)
    proof, own = Proof.at_hand(view, means.sha256), Proof.of_names(view)
    if means.sha256 and judge and own.holds_for(view) and (failed := proof.failed_by(own.sha256)):
        raise InputError(f"{source.name} has {own.name}, so it is intact, and {failed} is another file's.")
    if proof.holds_for(view):
        return _as_it_is(source, proof.sha256, proof.name, to)
    if own_seal and own_seal.has_sizes_of(view):
        by_seal = proof.completed_by(Proof.of_seal(own_seal.seal))
        if not by_seal.holds_for(view):
            proof = proof if own_seal.seal.of_damaged_file else by_seal
        elif not find_damage(parsed(source)):
            return _as_it_is(source, by_seal.sha256, by_seal.name, to)
    if means.guess:
        model = parsed(source)
        model.require_sound()
        return repair_by_guess(model, proof, to)
    found = f"fails {proof.name}, and has" if proof.name else "has"
    message = (
        f"{source.name} {found} no seal at its default place. Give {option('seal')}, an intact copy or "
        f"its URL as {option('against')}, or {option('guess')}."
    )
    raise InputError(with_refetch_advice(message, source))


def _seal_for(source: Source, means: Means) -> Seal | None:
    path = find_seal(source, means.seal)
    only_helps = means.seal is None and (means.guess or means.against is not None)
    try:
        return open_seal(path) if path else None
    except FormatError:
        if only_helps:
            return None
        raise


def _stored_view(source: Source) -> View:
    """A model's files, or the one file if it is no GGUF, as a template in a store is not."""
    if not (model := model_if_readable(source)):
        return View.of([source])
    if len(model.shards) < len(shard_names(source.file_name)):
        model.require_sound()
    return View.of(model.sources)


def _as_it_is(
    source: Source, sha256: tuple[str, ...], proof: str | None, to: Destination, rotten: Collection[Path] = ()
) -> Repaired:
    """Copy a proved model, if that is wanted or some files are right in the cache and `rotten` on disk."""
    view = _stored_view(source)
    drafts = Drafts(view)
    if rotten or to.wants_sound:
        with to.drafts(view) as drafts:
            if drafts.write(view, anew=rotten) != sha256:
                raise SourceError(
                    f"The cache no longer holds the intact copy of {source.name}. Repair it again."
                )
    return drafts.result(model=source.name, sha256=sha256, verified=True, proof=proof)
