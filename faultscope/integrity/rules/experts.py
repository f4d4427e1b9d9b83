"""Experts that a conversion left empty, or wrote more than once."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from faultscope.integrity.findings import Caution, Finding
from faultscope.integrity.rules.subject import Subject
from faultscope.integrity.rules.tiles import read_rows
from faultscope.layout.container import Model, Tensor
from faultscope.layout.container.model import sha256_of_chunks

_MAX_EXPERTS = 1 << 12
_ROWS_AT_ONCE = 64


class EmptyExperts(Caution, frozen=True, kw_only=True):
    kind: str = "empty_expert"
    experts: tuple[int, ...]
    n_experts: int


class CopiedExperts(Caution, frozen=True, kw_only=True):
    kind: str = "copied_experts"
    experts: tuple[int, ...]
    n_experts: int


def unfilled_experts(subject: Subject) -> Iterator[Finding]:
    for tensor in subject.model.tensors:
        stacked = tensor.name.endswith("_exps.weight") and len(tensor.shape) == 3
        if stacked and tensor.n_weights and 1 < tensor.shape[2] <= _MAX_EXPERTS:
            yield from _of_tensor(subject.model, tensor)


def _of_tensor(model: Model, tensor: Tensor) -> Iterator[Finding]:
    _, n_rows, n_experts = tensor.shape
    # One row of each expert clears a sound tensor, so the rest is read only on suspicion.
    samples = read_rows(model, tensor, range(n_rows // 2, n_rows * n_experts, n_rows))
    if samples is None:
        return
    empty = [e for e in range(n_experts) if not samples[e].any() and _is_empty(model, tensor, e)]
    if empty:
        yield EmptyExperts(tensor=tensor.name, experts=tuple(empty), n_experts=n_experts)
    filled = sorted(set(range(n_experts)) - set(empty))
    for alike in _repeated(filled, [samples[expert].tobytes() for expert in filled]):
        for copies in _repeated(alike, [_digest(model, tensor, expert) for expert in alike]):
            yield CopiedExperts(tensor=tensor.name, experts=tuple(copies), n_experts=n_experts)


def _is_empty(model: Model, tensor: Tensor, expert: int) -> bool:
    rows = range(expert * tensor.shape[1], (expert + 1) * tensor.shape[1])
    bands = (
        read_rows(model, tensor, rows[at : at + _ROWS_AT_ONCE]) for at in range(0, len(rows), _ROWS_AT_ONCE)
    )
    return all(band is not None and not band.any() for band in bands)


def _digest(model: Model, tensor: Tensor, expert: int) -> str:
    n_bytes = tensor.n_bytes // tensor.shape[2]
    start = tensor.byte_offset + expert * n_bytes
    return sha256_of_chunks(model.chunks(start, start + n_bytes))


def _repeated(experts: Sequence[int], contents: Sequence[bytes | str]) -> list[list[int]]:
    """The groups of experts that share a content."""
    groups = defaultdict(list)
    for expert, content in zip(experts, contents, strict=True):
        groups[content].append(expert)
    return [group for group in groups.values() if len(group) > 1]
