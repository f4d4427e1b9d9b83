"""Which way a model is mended, from what the user gave and what lies at hand."""

import os
from collections.abc import Sequence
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
from faultscope.integrity.seal.place import find_seal, is_meant_for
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
        return _rewritten(source, {split.file.path for split in splits}, result, to)
    if to.replaces and (left := [split for split in splits if split.file.path not in result.files]):
        raise SplitCopiesError(left[0].finding(result.sha256))
    return result


def _local_reference(means: Means) -> list[Source]:
    if means.against is None or not is_path(os.fspath(means.against)):
        return []
    return set_files(open_source(means.against))


def _rewritten(source: Source, rotten: set[Path], proved: Repaired, to: Destination) -> Repaired:
    """Write anew the files that are right in the cache and wrong on the disk."""
    view = _stored_view(source)
    with to.drafts(view) as drafts:
        if to.write(view, drafts, anew=rotten) != proved.sha256:
            raise SourceError(f"The cache no longer holds the intact copy of {source.name}. Repair it again.")
    return drafts.result(model=proved.model, sha256=proved.sha256, verified=True, proof=proved.proof)


def _by_some_route(
    source: Source, seal: Seal | None, means: Means, to: Destination, judge: Judge | None
) -> Repaired:
    meant = seal is not None and is_meant_for(seal, source, means.seal)
    if seal:
        to = replace(to, protect=(seal.file.path,))
    if means.against is not None:
        reference = parsed(open_source(means.against, header_only=True, read_ahead=False))
        reference.require_sound()
        to = replace(to, protect=(*to.protect, *(each.path for each in reference.sources if each.path)))
        own_seal, named = seal if meant else None, bool(means.seal)
        return repair_from_reference(source, reference, own_seal, means.sha256, to, judge, seal_named=named)
    if seal and not means.guess:
        return repair_from_seal(source, seal, means.sha256, to, judge, meant=meant)
    view = _stored_view(source)
    proof, own = Proof.at_hand(view, means.sha256), Proof.of_names(view)
    if means.sha256 and judge and own.holds_for(view) and (failed := proof.failed_by(own.sha256)):
        raise InputError(f"{source.name} has {own.name}, so it is intact, and {failed} is another file's.")
    if proof.holds_for(view):
        return _copy_of_sound(source, view, proof, to)
    if seal and meant and seal.geometry.shard_bytes == view.sizes:
        by_seal = proof.completed_by(Proof.of_seal(seal))
        if not by_seal.holds_for(view):
            proof = proof if seal.of_damaged_file else by_seal
        elif not find_damage(parsed(source)):
            return _copy_of_sound(source, view, by_seal, to)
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


def _copy_of_sound(source: Source, view: View, proof: Proof, to: Destination) -> Repaired:
    drafts = Drafts()
    if to.wants_sound:
        with to.drafts(view) as drafts:
            to.write(view, drafts)
    return drafts.result(model=source.name, sha256=proof.sha256, verified=True, proof=proof.name)
