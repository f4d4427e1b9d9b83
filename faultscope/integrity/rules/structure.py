"""What the header shows by itself, without llama.cpp."""

import itertools
from collections.abc import Iterator

from faultscope.integrity.findings import Finding, Severity
from faultscope.integrity.rules.subject import Subject
from faultscope.layout.bitmap import layer_of
from faultscope.layout.container import Model, Problem
from faultscope.layout.container.model import EMBEDDING
from faultscope.layout.container.oddities import DAMAGE_KINDS
from faultscope.layout.container.vocabulary import TOKENS_KEY

_MAX_LAYERS_LISTED = 20


class HeaderProblem(Finding, frozen=True, kw_only=True):
    """A problem or an oddity of the container. It comes with its words, which other commands show too."""


class MissingLayer(Finding, frozen=True, kw_only=True):
    kind: str = "missing_layer"
    key: str
    n_declared: int
    n_missing: int
    layers: tuple[int, ...]
    """The first of the missing."""


class NoTensors(Finding, frozen=True, kw_only=True):
    """A header and nothing else. It is a warning if it holds a vocabulary, which has uses by itself."""

    kind: str = "no_tensors"


class HollowAdapter(NoTensors, frozen=True, kw_only=True):
    """An adapter that was saved without its matrices."""


def header_problems(subject: Subject) -> Iterator[Finding]:
    for problem in subject.model.problems:
        yield _finding(subject.model, problem, "damage")
    for oddity in subject.oddities:
        yield _finding(subject.model, oddity, "damage" if oddity.kind in DAMAGE_KINDS else "warning")


def _finding(model: Model, problem: Problem, severity: Severity) -> Finding:
    tensor, at, block = model.by_name.get(problem.tensor or ""), problem.byte_offset, None
    if tensor and tensor.type.known and at is not None and tensor.byte_offset <= at < tensor.end:
        block = (at - tensor.byte_offset) // tensor.type.layout.n_bytes
    return HeaderProblem(
        kind=problem.kind,
        severity=severity,
        message=problem.message,
        tensor=problem.tensor,
        block=block,
        byte_offset=at,
    )


def no_tensors(subject: Subject) -> Iterator[Finding]:
    model = subject.model
    if model.tensors or model.problems:
        return
    if subject.attachment == "adapter":
        yield HollowAdapter()
    elif TOKENS_KEY not in model.metadata:
        yield NoTensors()
    # llama.cpp's converter puts that word in the name of a vocabulary that it writes alone.
    elif "vocab" not in model.sources[0].file_name.lower():
        yield NoTensors(severity="warning")


def missing_layers(subject: Subject) -> Iterator[Finding]:
    model = subject.model
    if not model.has_all_shards:
        return
    declared = model.hyperparameter("block_count")
    present = {layer_of(tensor.name) for tensor in model.tensors if tensor.name.startswith("blk.")}
    # Adapters touch only some layers, and a vocabulary or an encoder-decoder model has no `blk` at all.
    whole = EMBEDDING in model.by_name and model.get("general.type") in (None, "model")
    if not declared or not whole or (not present and any("blk." in name for name in model.by_name)):
        return
    # In a deci, a layer whose attention and feed-forward were both pruned has no tensors.
    if model.architecture == "deci" or subject.holds_only_draft_layers:
        return
    required = declared - (model.hyperparameter("nextn_predict_layers") or 0)
    n_missing = required - sum(layer is not None and layer < required for layer in present)
    if n_missing > 0:
        absent = (layer for layer in range(required) if layer not in present)
        yield MissingLayer(
            key=f"{model.architecture}.block_count",
            n_declared=declared,
            n_missing=n_missing,
            layers=tuple(itertools.islice(absent, _MAX_LAYERS_LISTED)),
        )
