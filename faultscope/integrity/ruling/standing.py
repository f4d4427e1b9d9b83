"""What the digests and seals at hand say of a baseline: the bytes that a repair would leave."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

from faultscope.integrity.findings import Ruling
from faultscope.integrity.proof import Proof
from faultscope.integrity.seal.file import seal_if_readable
from faultscope.integrity.seal.mending import SealedModel
from faultscope.integrity.seal.origin import latest_times
from faultscope.integrity.seal.place import default_seal
from faultscope.layout.container import Model
from faultscope.layout.container.overlay import View
from faultscope.layout.sources import LocalFile, Source
from faultscope.layout.sources.origin import claimed_sha256

Digests = Callable[[], Sequence[str]]
"""A baseline's SHA-256 for each shard, which takes a pass and is often not needed."""


@dataclass(frozen=True, kw_only=True)
class Standing:
    ruling: Ruling | None = None
    """Whose the damage is, where a digest or a seal settles that."""
    proved: bool = False
    """Whether one vouches for the baseline. It may still have been made of a damaged file."""
    unwritten: bool = False
    """Whether the model has the time of modification that it had when it was sealed."""
    untouched: bool = False
    """Whether it also has the time of change, which no program can set."""


def seal_standing(sealed: SealedModel, given: Sequence[str]) -> Standing:
    """`given` are the digests that the user gave for the model."""
    view, origin = sealed.view, sealed.seal.origin
    standing = _by_digests(view, given, lambda: sealed.seal.sha256) or Standing(proved=sealed.is_meant)
    modified_ns, changed_ns = latest_times([f.stored for f in view.files if isinstance(f.stored, LocalFile)])
    if sealed.is_meant and origin and origin.modified_ns == modified_ns:
        return replace(standing, unwritten=True, untouched=origin.changed_ns == changed_ns)
    return standing


def reference_standing(
    view: View, reference: Model, digests: Digests, given: Sequence[str], sealed: SealedModel | None
) -> Standing:
    """`sealed` is the model with its own seal, which may vouch for either side."""
    digests = cache(digests)
    return (
        _by_digests(view, given, digests)
        or _by_publisher(reference, digests)
        or _by_models_seal(view, sealed, digests)
        or _by_references_seal(reference, digests)
    )


def with_seal_at_hand(source: Source) -> SealedModel | None:
    """A model with the seal at its default place, if that opens and is meant for it."""
    seal = seal_if_readable(default_seal(source))
    sealed = SealedModel(source, seal) if seal else None
    return sealed if sealed and sealed.is_meant else None


def _disproved(proof: str | None, *, also_damaged: bool = True) -> Standing:
    return Standing(ruling=Ruling(cause="baseline_damaged", proof=proof, also_damaged=also_damaged))


def _by_digests(view: View, given: Sequence[str], digests: Digests) -> Standing | None:
    own, typed = Proof.of_names(view), Proof.given(view, given)
    for proof in (own, typed):
        if any(proof.digests) and (failed := proof.failed_by(digests())):
            return _disproved(failed, also_damaged=not proof.prefers_stored(view, digests()))
    if own.name:
        return Standing(ruling=Ruling(cause="damaged"))
    return Standing(proved=True) if typed.name else None


def _by_publisher(reference: Model, digests: Digests) -> Standing | None:
    proof = Proof.of_names(View.of(reference.sources))
    if any(proof.digests) and (failed := proof.failed_by(digests())):
        return _disproved(failed)
    claimed = tuple(map(claimed_sha256, reference.sources))
    if proof.name or (all(claimed) and claimed == tuple(digests())):
        return Standing(proved=True)
    return None


def _by_models_seal(view: View, sealed: SealedModel | None, digests: Digests) -> Standing | None:
    if sealed is None or sealed.seal.of_damaged_file or not sealed.has_sizes_of(view):
        return None
    if tuple(digests()) == sealed.seal.sha256:
        return Standing(proved=True)
    if sealed.diagnosis.intact:
        # The seal may be of a file that was damaged already, so findings and a run still count.
        return Standing(proved=False)
    return None if sealed.diagnosis.foreign else _disproved(Proof.of_seal(sealed.seal).name)


def _by_references_seal(reference: Model, digests: Digests) -> Standing:
    sealed = with_seal_at_hand(reference.sources[0])
    if sealed is None or sealed.seal.of_damaged_file:
        return Standing(proved=False)
    return Standing(proved=tuple(digests()) == sealed.seal.sha256)
