"""What a context remembers between decodes: its KV caches, and the states of recurrent layers."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from faultscope.base.arrays import Bytes
from faultscope.engine.running.sites import find_caches
from faultscope.faults.running_sites import Cache
from faultscope.llamacpp.bindings import GgmlTensor, ggml
from faultscope.llamacpp.graph import read_bytes, write_bytes
from faultscope.llamacpp.runtime import batch_of
from faultscope.llamacpp.watched import WatchedContext


class Snapshot(NamedTuple):
    tokens: Sequence[int]
    contents: list[Bytes]


class Memory:
    """Saves and restores what a context remembers.

    A sequence that starts in an empty cache keeps the token at position P in cell P.

    llama.cpp's own saved states won't do: they drop the cells that have left a sliding window and move the
    rest, which changes the order of attention's sums.
    """

    def __init__(self, context: WatchedContext) -> None:
        self._context = context
        nodes = context.graph_of(batch_of([0]))
        context.clear()
        kept = {node.base for node in nodes if node.computed and not node.base.is_temporary}
        caches = {cache.tensor: cache for cache in find_caches(nodes)}
        self._tensors = [(tensor.address, caches.get(tensor.name)) for tensor in kept]
        self._only_caches = all(cache for _, cache in self._tensors)
        self.addresses = {tensor.name: tensor.address for tensor in kept}

    def save(self, tokens: Sequence[int]) -> Snapshot:
        """Copy what the context remembers of `tokens`, which it has decoded."""
        contents = []
        for address, cache in self._tensors:
            data = read_bytes(address)
            contents.append(by_cell(address, cache, data)[: len(tokens)].copy() if cache else data)
        return Snapshot(tokens, contents)

    def restore(self, snapshot: Snapshot) -> None:
        n_tokens = len(snapshot.tokens)
        if not n_tokens:
            self._context.clear()
            return
        if not (self._only_caches and self._context.rewind(snapshot.tokens)):
            self._context.clear()
            self._context.rehearse(batch_of(snapshot.tokens, logits_from=n_tokens - 1))
        for (address, cache), content in zip(self._tensors, snapshot.contents, strict=True):
            if cache:
                # The later cells are zeroed: attention multiplies even a masked NaN.
                data = np.zeros(ggml().nbytes(address), np.uint8)
                by_cell(address, cache, data)[:n_tokens] = content
                content = data
            write_bytes(address, content)


def by_cell(address: int, cache: Cache, data: Bytes) -> NDArray[np.unsignedinteger]:
    """A view of a cache's memory with one row for each cell."""
    tensor = GgmlTensor.from_address(address)
    if cache.transposed:
        return data.view(f"u{tensor.nb[0]}").reshape(-1, tensor.ne[1]).T[:, : cache.n_elements]
    return data.reshape(tensor.ne[1], -1)
