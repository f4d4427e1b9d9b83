"""A context whose decodes can be watched, changed and cut short, node by node.

llama.cpp builds its graph anew whenever a batch has another shape than the last. So a node's address holds
only while all batches have one shape, as a probe's windows do. Otherwise it is known by its index.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from faultscope.llamacpp.bindings import GgmlTensor, llama
from faultscope.llamacpp.graph import COMPUTE_FLAG, Node, Trace
from faultscope.llamacpp.runtime import BatchToken, Context, LoadedModel, batch_of


class Watcher(NamedTuple):
    """Chooses nodes of a decode, and looks at them. Both functions get a node's index and address."""

    wants: Callable[[int, int], bool]
    """Asked of every node in order, before it is computed."""
    see: Callable[[int, int], None] = lambda index, address: None
    """Called just after a node that was wanted. What it writes reaches the later nodes."""


class Extents(NamedTuple):
    shape: list[int]
    strides: list[int]


class WatchedContext(Context):
    def __init__(
        self, model: LoadedModel, n_tokens: int, *, n_batch: int | None = None, n_sequences: int = 1
    ) -> None:
        self._watchers: Sequence[Watcher] = ()
        self._wanting: list[Watcher] = []
        self._skipped: list[GgmlTensor] = []
        self._reshaped: list[tuple[GgmlTensor, Extents]] = []
        self._held: list[int] = []
        self._n_sequences = n_sequences
        self._n_asked = 0
        self._rehearsing = False
        self._failure: Exception | None = None
        super().__init__(model, n_tokens, n_batch=n_batch, n_sequences=n_sequences, on_node=self._on_node)

    def decode_watched(self, batch: Sequence[BatchToken], watchers: Sequence[Watcher]) -> NDArray[np.float32]:
        """Decode a batch. Watchers see a node in the order in which they are given."""
        self._watchers, self._n_asked, self._failure = watchers, 0, None
        try:
            logits = self.decode_batch(batch)
        finally:
            self._watchers = ()
            # llama.cpp keeps the graph for the next batch of this shape.
            while self._skipped:
                self._skipped.pop().flags |= COMPUTE_FLAG
            while self._reshaped:
                tensor, extents = self._reshaped.pop()
                tensor.ne[:], tensor.nb[:] = extents
        self._held += [entry.token for entry in batch]
        if self._failure:
            raise self._failure
        return logits

    def decode_window(self, tokens: Sequence[int], watchers: Sequence[Watcher] = ()) -> NDArray[np.float32]:
        """Decode a sequence from its start. The logits are valid until the next decode."""
        self.clear()
        return self.decode_watched(batch_of(tokens), watchers)

    def trace(self, tokens: Sequence[int]) -> tuple[Trace, NDArray[np.float32]]:
        """Decode a window, and return its graph and a copy of its logits."""
        trace = Trace()
        return trace, self.decode_window(tokens, [Watcher(lambda _, address: trace.add(address))]).copy()

    def observe(self, tokens: Sequence[int], nodes: Sequence[Node], see: Callable[[Node], None]) -> None:
        """Decode a window, and call `see` just after each of `nodes` is computed, while it can be read."""
        wanted = {node.address: node for node in nodes}
        watcher = Watcher(lambda _, address: address in wanted, lambda _, address: see(wanted[address]))
        self.decode_window(tokens, [watcher])

    def skip(self, address: int) -> None:
        """From a watcher's `wants`: leave the node uncomputed. The batch must hold one sequence."""
        tensor = GgmlTensor.from_address(address)
        if tensor.flags & COMPUTE_FLAG:
            tensor.flags &= ~COMPUTE_FLAG
            self._skipped.append(tensor)

    def reshape(self, address: int, extents: Extents) -> None:
        """From a watcher's `wants`: give the node other extents for this decode."""
        tensor = GgmlTensor.from_address(address)
        self._reshaped.append((tensor, Extents(tensor.ne[:], tensor.nb[:])))
        tensor.ne[:], tensor.nb[:] = extents

    def clear(self) -> None:
        self._held = []
        super().clear()

    def rewind(self, tokens: Sequence[int]) -> bool:
        """Forget what follows these tokens, if the context's only sequence begins with them."""
        if self._n_sequences > 1 or self._held[: len(tokens)] != list(tokens):
            return False
        del self._held[len(tokens) :]
        return bool(llama().llama_memory_seq_rm(llama().llama_get_memory(self.handle), 0, len(tokens), -1))

    def rehearse(self, batch: Sequence[BatchToken]) -> None:
        """Let llama.cpp note that it holds these tokens, without computing anything."""

        def skip(_: int, address: int) -> bool:
            self.skip(address)
            return True

        self._rehearsing = True
        try:
            self.decode_watched(batch, [Watcher(skip)])
        finally:
            self._rehearsing = False

    def graph_of(self, batch: Sequence[BatchToken]) -> list[Node]:
        """Rehearse, and return the nodes that a real decode would have computed."""
        trace = Trace()

        def note(_: int, address: int) -> bool:
            trace.add(address)
            self.skip(address)
            return False

        self.decode_watched(batch, [Watcher(note)])
        return trace.nodes

    def _on_node(self, address: int, asking: bool) -> bool:
        if not self._watchers:
            return not asking
        try:
            if asking:
                index = self._n_asked
                self._n_asked += 1
                self._wanting = [watcher for watcher in self._watchers if watcher.wants(index, address)]
                return bool(self._wanting)
            for watcher in self._wanting:
                watcher.see(self._n_asked - 1, address)
        except Exception as failure:
            # ctypes would print it and carry on with garbage.
            self._failure = self._failure or failure
        # Answering False to a node that was seen abandons the rest of its device's stretch of the graph.
        return not asking and not self._rehearsing
