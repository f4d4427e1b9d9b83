"""Weighing the evidence: the kind of difference, digests and seals, findings, and last a run."""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass, field

import msgspec

from faultscope.integrity.findings import Finding, Ruling, damage_among
from faultscope.integrity.rules.scan import Scanner
from faultscope.integrity.rules.tiles import tiles
from faultscope.integrity.rules.zeros import is_idle_branch
from faultscope.integrity.ruling.contest import contest, only_baseline_loads
from faultscope.integrity.ruling.standing import Standing
from faultscope.integrity.ruling.tensor import TensorTally, tensor_difference
from faultscope.layout.container import Array, Model, Shard, Tensor
from faultscope.layout.container.overlay import View, ViewedFile
from faultscope.layout.container.shards import model_if_readable
from faultscope.llamacpp.loader import Loader
from faultscope.llamacpp.settings import Settings

# Among flips in this many tensors, a lone bit in a key is one more, unless keys are too small to be hit.
_MANY_TENSORS, _LIKELY_HIT = 8, 0.005


@dataclass(frozen=True)
class Judge:
    """Rules on differences, with the means to ask llama.cpp."""

    loader: Loader
    settings: Settings = field(default_factory=Settings)

    def rule(self, view: View, baseline: Model, standing: Standing) -> Ruling:
        """Decide why the stored files, which `view` has at the baseline's sizes, differ from it."""
        # It brings in much of `diff`, which a model that matches its proof has no use for.
        from faultscope.integrity.ruling.header import header_differences

        ours = _under_header_of(baseline, view)
        headers = list(header_differences(view, ours, baseline))
        edited = [key for header in headers for key in header.edited_keys]
        if any(header.other_model for header in headers):
            return Ruling(cause="other_model")
        if any(header.tensors_moved for header in headers):
            return Ruling(cause="edited", keys=tuple(edited))
        changed: dict[Tensor, TensorTally] = {}
        for tensor in sorted(baseline.tensors, key=lambda tensor: tensor.byte_offset):
            difference = tensor_difference(ours, baseline, tensor)
            if difference.is_other_weights or (difference.n_bytes and is_idle_branch(ours, tensor)):
                return Ruling(cause="other_model", tensor=tensor.name)
            if difference.n_bytes:
                changed[tensor] = difference

        stored = _stored_model(view)
        slight = [key for header in headers for key in header.slightly_edited_keys]
        if slight and not (
            standing.unwritten
            or _is_likely_hit(baseline, changed.values())
            or (stored and only_baseline_loads(stored, baseline, self.loader))
        ):
            edited += slight
        wrong_length = any(file.differs for file in view.files)
        if edited:
            damaged = wrong_length or bool(changed) or any(header.damaged for header in headers)
            return Ruling(cause="edited", keys=tuple(edited), also_damaged=damaged)
        if standing.ruling:
            return standing.ruling

        own, others = _findings_of_one_side(ours, baseline, changed)
        broken = wrong_length or bool(own) or any(header.wrecked for header in headers)
        broken |= any(difference.is_wrecked for difference in changed.values())
        if others:
            return Ruling(cause="baseline_damaged", tensor=others[0].tensor, also_damaged=broken)
        if standing.proved and (broken or standing.untouched):
            return Ruling(cause="damaged")
        if stored and (by_run := contest(stored, baseline, self.loader, self.settings)):
            return msgspec.structs.replace(by_run, also_damaged=broken and by_run.cause != "damaged")
        return Ruling(cause="damaged" if standing.proved or broken else "undecided")


def _stored_model(view: View) -> Model | None:
    """The model as it is stored, if it is whole."""
    model = model_if_readable(first) if (first := view.files[0].stored) else None
    return model if model and not model.problems else None


@dataclass(frozen=True)
class _Completed(ViewedFile):
    """A file that reads as the baseline's does wherever it has no bytes of its own."""

    baseline: Shard | None = None

    def read(self, byte_offset: int, n_bytes: int) -> bytes:
        assert self.baseline
        wanted = max(min(n_bytes, self.n_bytes - byte_offset), 0)
        own = self.stored.read(byte_offset, wanted) if self.stored else b""
        return own + self.baseline.source.read(byte_offset + len(own), wanted - len(own))


def _under_header_of(baseline: Model, view: View) -> Model:
    """The stored bytes, read through the baseline's header, so that they can be judged however broken."""
    shards = (
        dataclasses.replace(shard, source=_Completed(**vars(file), baseline=shard))
        for shard, file in zip(baseline.shards, view.files, strict=True)
    )
    return Model(view.files[0].name, tuple(shards), ())


def _is_likely_hit(model: Model, differences: Collection[TensorTally]) -> bool:
    """Whether the tensors have so many flips that one in a key's value comes as no surprise."""
    values = (entry for entry in model.metadata.values() if not isinstance(entry.value, Array))
    n_bytes = sum(difference.n_bytes for difference in differences)
    expected = n_bytes * sum(entry.end - entry.value_start for entry in values) / model.n_bytes
    return len(differences) >= _MANY_TENSORS and expected >= _LIKELY_HIT


def _findings_of_one_side(
    a: Model, b: Model, tensors: Collection[Tensor]
) -> tuple[list[Finding], list[Finding]]:
    """What the scan finds in these tensors of `a` and not of `b`, and the other way round."""
    chosen = [tile for tensor in tensors for tile in tiles(tensor)]
    in_a, in_b = (
        {(found.kind, found.byte_offset): found for found in damage_among(Scanner(model).findings(chosen))}
        for model in (a, b)
    )
    return [in_a[key] for key in in_a if key not in in_b], [in_b[key] for key in in_b if key not in in_a]
