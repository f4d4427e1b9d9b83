"""Weighing the evidence: the kind of difference, digests and seals, findings, and last a run."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from faultscope.integrity.findings import Finding
from faultscope.integrity.rules.scan import Scanner
from faultscope.integrity.rules.tiles import tiles
from faultscope.integrity.rules.zeros import is_idle_branch
from faultscope.integrity.ruling.contest import Contest, contest, only_baseline_loads
from faultscope.integrity.ruling.records import RestoredBytes, Ruling, RulingCause
from faultscope.integrity.ruling.tensor import tensor_difference
from faultscope.layout.container import Array, Model, Shard, Tensor
from faultscope.layout.container.overlay import Changes, View, ViewedFile, byte_diff
from faultscope.layout.container.shards import model_if_readable
from faultscope.llamacpp.loader import Loader
from faultscope.llamacpp.settings import Settings

if TYPE_CHECKING:
    from faultscope.integrity.ruling.header import HeaderDifference

# Among flips in this many tensors, a lone bit in a key is one more, unless keys are too small to be hit.
_MANY_TENSORS, _LIKELY_HIT = 8, 0.005


@dataclass(frozen=True)
class Judge:
    """Rules on differences, with the means to ask llama.cpp."""

    loader: Loader
    settings: Settings = field(default_factory=Settings)

    def rule(self, view: View, baseline: RestoredBytes) -> Ruling:
        """Decide why the stored files, which `view` has at the baseline's sizes, differ from it."""
        ours, theirs = _under_header_of(baseline.model, view), baseline.model
        headers = _header_differences(view, ours, theirs)
        edited = [key for header in headers for key in header.edited_keys]
        if any(header.other_model for header in headers):
            return Ruling(cause="other_model")
        if any(header.tensors_moved for header in headers):
            return Ruling(cause="edited", keys=tuple(edited))
        weights = _weight_differences(ours, theirs)
        if weights.other_weights:
            return Ruling(cause="other_model", tensor=weights.other_weights)

        stored = _stored_model(view)
        slight = [key for header in headers for key in header.slightly_edited_keys]
        if slight and not (
            baseline.unwritten
            or _is_likely_hit(theirs, weights)
            or (stored and only_baseline_loads(stored, theirs, self.loader))
        ):
            edited += slight
        wrong_length = any(file.differs for file in view.files)
        if edited:
            damaged = wrong_length or bool(weights.tensors) or any(header.damaged for header in headers)
            return Ruling(cause="edited", keys=tuple(edited), also_damaged=damaged)
        wrecked = wrong_length or weights.wrecked or any(header.wrecked for header in headers)
        own, others = _findings_of_one_side(ours, theirs, weights.tensors)
        return self._whose_damage(stored, baseline, broken=wrecked or bool(own), others=others)

    def _whose_damage(
        self, stored: Model | None, baseline: RestoredBytes, *, broken: bool, others: list[Finding]
    ) -> Ruling:
        """`broken` says that the model shows damage, and `others` is what only the baseline shows."""
        if baseline.standing == "own_digest":
            return Ruling(cause="damaged")
        if baseline.standing in ("model_proved", "disproved"):
            also_damaged = baseline.standing == "disproved"
            return Ruling(cause="baseline_damaged", proof=baseline.proof, also_damaged=also_damaged)
        proved = baseline.standing == "proved"
        if others:
            return Ruling(cause="baseline_damaged", tensor=others[0].tensor, also_damaged=broken)
        if proved and (broken or baseline.untouched):
            return Ruling(cause="damaged")
        run = contest(stored, baseline.model, self.loader, self.settings) if stored else None
        if run and run.baseline_loses:
            return _by_run("baseline_damaged", run, also_damaged=broken)
        if run and run.model_loses:
            return _by_run("damaged", run)
        return Ruling(cause="damaged" if proved or broken else "undecided")


def _by_run(cause: RulingCause, run: Contest, *, also_damaged: bool = False) -> Ruling:
    ppl, baseline_ppl = (value if math.isfinite(value) else None for value in run)
    return Ruling(
        cause=cause, ppl=ppl, baseline_ppl=baseline_ppl, decided_by_run=True, also_damaged=also_damaged
    )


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


def _header_differences(view: View, ours: Model, theirs: Model) -> "list[HeaderDifference]":
    # It brings in much of `diff`, which a model that matches its proof has no use for.
    from faultscope.integrity.ruling.header import header_difference

    found = []
    for file, shard in zip(view.files, theirs.shards, strict=True):
        end = min(shard.data_start, shard.end)
        if parts := list(byte_diff(ours, theirs, shard.start, end)):
            found.append(header_difference(file, shard, Changes.joined(parts)))
    return found


@dataclass
class _WeightDifferences:
    tensors: list[Tensor] = field(default_factory=list)
    n_bytes: int = 0
    wrecked: bool = False
    other_weights: str | None = None
    """The first tensor that holds other weights. The search stops at it."""


def _weight_differences(ours: Model, theirs: Model) -> _WeightDifferences:
    found = _WeightDifferences()
    for tensor in sorted(theirs.tensors, key=lambda tensor: tensor.byte_offset):
        difference = tensor_difference(ours, theirs, tensor)
        if difference.is_other_weights or (difference.n_bytes and is_idle_branch(ours, tensor)):
            return _WeightDifferences(other_weights=tensor.name)
        if difference.n_bytes:
            found.tensors.append(tensor)
            found.n_bytes += difference.n_bytes
            found.wrecked |= difference.is_wrecked
    return found


def _is_likely_hit(model: Model, weights: _WeightDifferences) -> bool:
    """Whether the tensors have so many flips that one in a key's value comes as no surprise."""
    values = (entry for entry in model.metadata.values() if not isinstance(entry.value, Array))
    expected = weights.n_bytes * sum(entry.end - entry.value_start for entry in values) / model.n_bytes
    return len(weights.tensors) >= _MANY_TENSORS and expected >= _LIKELY_HIT


def _findings_of_one_side(a: Model, b: Model, tensors: list[Tensor]) -> tuple[list[Finding], list[Finding]]:
    """What the scan finds in these tensors of `a` and not of `b`, and the other way round."""
    in_a, in_b = (
        {
            (finding.kind, finding.byte_offset): finding
            for finding in Scanner(model).findings(tile for tensor in tensors for tile in tiles(tensor))
            if finding.severity == "damage"
        }
        for model in (a, b)
    )
    return [in_a[key] for key in in_a if key not in in_b], [in_b[key] for key in in_b if key not in in_a]
