"""Leaving the KV cache's unused cells out of attention.

llama.cpp pads the cache to 256 cells and multiplies by all of them, which is a fifth of a small model's
time on a short probe. The unused cells hold zeros and are masked, so they add exact zeros to every sum.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence

from faultscope.llamacpp.bindings import GgmlTensor
from faultscope.llamacpp.graph import Node

# Whole vectors keep each sum's order. One masked cell always stays, since infinity times its zero is NaN.
_CELL_MULTIPLE = 32

Edits = list[tuple[GgmlTensor, list[int], list[int]]]
"""Tensors, with the shape and strides that they take."""


def attention_trims(nodes: Sequence[Node], n_tokens: int) -> Edits:
    """The edits that trim each attention that is only a product, a softmax and a product."""
    n_cells = (n_tokens // _CELL_MULTIPLE + 1) * _CELL_MULTIPLE
    uses = Counter(source for node in nodes for source in node.sources)
    edits: Edits = []
    for node in nodes:
        if node.op != "MUL_MAT" or node.sources[1].op != "SOFT_MAX":
            continue
        values, shares = node.sources
        scores = shares.sources[0]
        if scores.op != "MUL_MAT" or scores.shape[0] <= n_cells:
            continue
        keys = scores.sources[0]
        cached = all(view.view_of and not view.is_temporary and not view.is_weight for view in (keys, values))
        if cached and all(uses[part] == 1 for part in (keys, scores, shares, values)):
            for part, axis in ((keys, 1), (scores, 0), (shares, 0), (values, 0)):
                tensor = part.struct
                shape, strides = list(tensor.ne), list(tensor.nb)
                if part.is_temporary:
                    strides[1:] = [stride // shape[0] * n_cells for stride in strides[1:]]
                shape[axis] = n_cells
                edits.append((tensor, shape, strides))
    return edits


@contextlib.contextmanager
def trimmed(edits: Edits) -> Iterator[None]:
    """Apply the edits for a while. The graph is llama.cpp's own, so it gets it back as it was."""
    originals = [(tensor, tensor.ne[:], tensor.nb[:]) for tensor, _, _ in edits]
    _apply(edits)
    try:
        yield
    finally:
        _apply(originals)


def _apply(edits: Edits) -> None:
    for tensor, shape, strides in edits:
        tensor.ne[:], tensor.nb[:] = shape, strides
