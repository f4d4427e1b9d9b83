"""What the digests and seals at hand say of the bytes that a repair would leave."""

from collections.abc import Callable, Sequence
from functools import cache

from faultscope.integrity.proof import Proof
from faultscope.integrity.ruling.records import RestoredBytes, Standing
from faultscope.integrity.seal.file import Seal, seal_if_readable
from faultscope.integrity.seal.mending import Diagnosis, diagnose
from faultscope.integrity.seal.origin import latest_times
from faultscope.integrity.seal.place import default_seal, is_meant_for
from faultscope.layout.container import Model
from faultscope.layout.container.overlay import View
from faultscope.layout.sources import LocalFile, Source
from faultscope.layout.sources.origin import claimed_sha256

Digests = Callable[[], Sequence[str]]
"""A baseline's SHA-256 for each shard, which takes a pass and is often not needed."""


def seal_baseline(
    view: View, sealed: Model, seal: Seal, given: Sequence[str], *, meant: bool
) -> RestoredBytes:
    """`sealed` is the model as the seal restores it."""
    by_seal: Standing = "proved" if meant else "unproved"
    standing, proof = _by_digests(view, given, lambda: seal.sha256) or (by_seal, None)
    stored = [file.stored for file in view.files if isinstance(file.stored, LocalFile)]
    modified_ns, changed_ns = latest_times(stored)
    unwritten = meant and seal.origin is not None and seal.origin.modified_ns == modified_ns
    untouched = unwritten and seal.origin is not None and seal.origin.changed_ns == changed_ns
    return RestoredBytes(
        model=sealed, standing=standing, proof=proof, unwritten=unwritten, untouched=untouched
    )


def reference_baseline(
    view: View,
    copy: Model,
    reference: Model,
    digests: Digests,
    given: Sequence[str],
    seal: Seal | None,
    diagnosis: Diagnosis | None = None,
) -> RestoredBytes:
    """`copy` has the reference's bytes, and `seal` is the model's, with its `diagnosis` if that is known."""
    digests = cache(digests)
    standing, proof = (
        _by_digests(view, given, digests)
        or _by_publisher(reference, digests)
        or _by_models_seal(view, seal, digests, diagnosis)
        or _by_references_seal(reference, digests)
        or ("unproved", None)
    )
    return RestoredBytes(model=copy, standing=standing, proof=proof)


def seal_at_hand(source: Source) -> Seal | None:
    """The seal at a file's default place, if it opens and is meant for the file."""
    seal = seal_if_readable(default_seal(source))
    return seal if seal and is_meant_for(seal, source, None) else None


def _by_digests(view: View, given: Sequence[str], digests: Digests) -> tuple[Standing, str | None] | None:
    own, typed = Proof.of_names(view), Proof.given(view, given)
    for proof in (own, typed):
        if any(proof.digests) and (failed := proof.failed_by(digests())):
            return ("model_proved" if proof.prefers_stored(view, digests()) else "disproved"), failed
    if own.name:
        return "own_digest", own.name
    return ("proved", typed.name) if typed.name else None


def _by_publisher(reference: Model, digests: Digests) -> tuple[Standing, str | None] | None:
    proof = Proof.of_names(View.of(reference.sources))
    if any(proof.digests) and (failed := proof.failed_by(digests())):
        return "disproved", failed
    claimed = tuple(map(claimed_sha256, reference.sources))
    if proof.name or (all(claimed) and claimed == tuple(digests())):
        return "proved", proof.name
    return None


def _by_models_seal(
    view: View, seal: Seal | None, digests: Digests, diagnosis: Diagnosis | None
) -> tuple[Standing, str | None] | None:
    if seal is None or seal.of_damaged_file or seal.geometry.shard_bytes != view.sizes:
        return None
    name = Proof.of_seal(seal).name
    if tuple(digests()) == seal.sha256:
        return "proved", name
    diagnosis = diagnosis or diagnose(view, seal)
    if diagnosis.intact:
        # The seal may be of a file that was damaged already, so findings and a run still count.
        return "unproved", None
    return None if diagnosis.foreign else ("disproved", name)


def _by_references_seal(reference: Model, digests: Digests) -> tuple[Standing, str | None] | None:
    seal = seal_at_hand(reference.sources[0])
    if seal and not seal.of_damaged_file and tuple(digests()) == seal.sha256:
        return "proved", Proof.of_seal(seal).name
    return None
