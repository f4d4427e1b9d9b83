"""Why llama.cpp can't use a file that it attaches to a model: an adapter, a control vector or draft layers.

These only warn, since forks and older builds take some of them. llama.cpp loads an adapter only onto its
base, so what it asks of any adapter is listed here.
"""

import re
from collections.abc import Iterator

from faultscope.integrity.findings import Caution, Finding
from faultscope.integrity.rules.subject import Subject
from faultscope.integrity.rules.zeros import is_all_zero
from faultscope.layout.container import Model, Tensor, ValueType
from faultscope.layout.container.model import EMBEDDING
from faultscope.llamacpp.log import reason_in

_HALVES = (".lora_a", ".lora_b")
_ADAPTER_KEYS = {"general.type": "adapter", "adapter.type": "lora"}
_ALPHA_KEY = "adapter.lora.alpha"


class AdapterKey(Caution, frozen=True, kw_only=True):
    kind: str = "adapter"
    key: str
    expected: str


class AdapterStray(Caution, frozen=True, kw_only=True):
    kind: str = "adapter"


class AdapterHalfPair(Caution, frozen=True, kw_only=True):
    """A LoRA matrix without its partner. `tensor` is the one that is missing."""

    kind: str = "adapter"


class AdapterRanksDiffer(Caution, frozen=True, kw_only=True):
    kind: str = "adapter"
    ranks: tuple[int, int]


class AdapterIdle(Caution, frozen=True, kw_only=True):
    kind: str = "adapter"
    n_pairs: int
    """If there are any, each has a matrix of zeros."""


class BadDirection(Caution, frozen=True, kw_only=True):
    kind: str = "adapter"


class DraftRefused(Caution, frozen=True, kw_only=True):
    kind: str = "draft_layers"
    reason: str


def refused_adapter(subject: Subject) -> Iterator[Finding]:
    if subject.attachment == "adapter" and subject.opens:
        yield from adapter_faults(subject.model)


def adapter_faults(model: Model) -> Iterator[Finding]:
    for key, expected in _ADAPTER_KEYS.items():
        if model.get(key) != expected:
            yield AdapterKey(key=key, expected=repr(expected))
    if (alpha := model.metadata.get(_ALPHA_KEY)) and alpha.value_type is not ValueType.FLOAT32:
        yield AdapterKey(key=_ALPHA_KEY, expected="a FLOAT32")
    # llama.cpp skips the norms that an extracted adapter holds.
    if stray := next((name for name in model.by_name if not name.endswith((*_HALVES, "_norm.weight"))), None):
        yield AdapterStray(tensor=stray)
    halves = (f"{target}{half}" for target in _targets(model) for half in _HALVES)
    if absent := next((name for name in halves if name not in model.by_name), None):
        yield AdapterHalfPair(tensor=absent)
    for target, (a, b) in _pairs(model).items():
        # For the embedding, A is stored transposed.
        ranks = (a.shape[0] if target.endswith(EMBEDDING) else a.n_rows, b.shape[0])
        if len(a.shape) < 3 and ranks[0] != ranks[1]:
            yield AdapterRanksDiffer(tensor=target, ranks=ranks)
            return


def idle_adapter(subject: Subject) -> Iterator[Finding]:
    model = subject.model
    # One without any tensors is told by `no_tensors`.
    if subject.attachment != "adapter" or not subject.opens or not model.tensors:
        return
    pairs = _pairs(model).values()
    if len(pairs) == len(_targets(model)) and all(
        is_all_zero(model, b) or is_all_zero(model, a) for a, b in pairs
    ):
        yield AdapterIdle(n_pairs=len(pairs))


def _targets(model: Model) -> list[str]:
    return list(dict.fromkeys(name.rpartition(".")[0] for name in model.by_name if name.endswith(_HALVES)))


def _pairs(model: Model) -> dict[str, tuple[Tensor, Tensor]]:
    found = {target: [model.by_name.get(target + half) for half in _HALVES] for target in _targets(model)}
    return {target: (a, b) for target, (a, b) in found.items() if a and b}


def refused_directions(subject: Subject) -> Iterator[Finding]:
    if subject.model.architecture != "controlvector":
        return
    for tensor in subject.model.tensors:
        named = re.match(r"direction\.0*[1-9]", tensor.name)
        if not named or tensor.type.name != "F32" or tensor.shape[0] != tensor.n_weights:
            yield BadDirection(tensor=tensor.name)
            return


def refused_draft_layers(subject: Subject) -> Iterator[Finding]:
    """Find draft layers that llama.cpp refuses. It skips them unless it drafts, so the model may load."""
    model, answer = subject.model, subject.answer
    alone = subject.holds_only_draft_layers and subject.opens
    within = answer and not answer.refusal and any(".nextn." in name for name in model.by_name)
    # Some architectures carry such layers, and have no graph for them.
    if (alone or within) and (refusal := subject.loader.ask_for_drafting(model, with_graph=alone)):
        yield DraftRefused(reason=reason_in(refusal))
