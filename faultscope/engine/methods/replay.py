"""Replay: recompute only the part of the graph that comes after a fault.

llama.cpp's own nodes are run in place, straight on the back end, from a cut to the end. The tensors that are
live at the cut are first put back from a recording of the clean pass. No callback runs during a trial.
"""

import bisect
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from faultscope.engine.methods.trimming import attention_trims, trimmed
from faultscope.llamacpp.backend import Backend, Workspace
from faultscope.llamacpp.bindings import GgmlGraph, ggml
from faultscope.llamacpp.graph import Node, Trace, read_bytes, write_bytes

Recording = list[dict[int, NDArray[np.uint8]]]
"""For each cut, the memory of its live tensors by address."""


class Replay:
    def __init__(
        self, nodes: Sequence[Node], backend: Backend, clear_cache: Callable[[], None], also_at: int | None
    ) -> None:
        self._nodes, self._backend, self._clear_cache = nodes, backend, clear_cache
        self._workspace = Workspace(4 * len(nodes))
        flags = [node.struct.flags for node in nodes]
        self._whole = self._workspace.add(*(node.address for node in nodes)) == len(nodes)
        # Building a graph marks every node for computing, and the branches not taken would then abort.
        for node, own in zip(nodes, flags, strict=True):
            node.struct.flags = own
        self.live = live_at_cuts(nodes, also_at)
        self.cuts = list(self.live)
        self.trims = attention_trims(nodes, nodes[-1].shape[1]) if backend.on_host else []
        self._rests = [self._workspace.stretch(cut) for cut in self.cuts]

    def cut_before(self, node_index: int) -> int | None:
        """The last cut from which a node is recomputed. There is none for a node on an earlier device."""
        which = bisect.bisect_right(self.cuts, node_index) - 1
        return which if which >= 0 else None

    def record(self, trace: Trace, clean_logits: NDArray[np.float32]) -> Recording | None:
        """Record a window and prove every cut at once, or return None where replay would be wrong.

        Each stretch between two cuts runs on scrambled memory, given only what its cut restores. If the last
        one ends in llama.cpp's own logits, no cut lacks anything.
        """
        if not self._whole or [node.address for node in trace.nodes] != [
            node.address for node in self._nodes
        ]:
            return None
        if any(node.address not in trace.inputs for node in self.live[self.cuts[0]]):
            return None
        buffers = {node.buffer for node in self._nodes[self.cuts[0] :] if node.is_temporary}
        recording: Recording = []
        fresh: set[Node] = set()
        known = dict(trace.inputs)
        for start, end in zip(self.cuts, [*self.cuts[1:], len(self._nodes)], strict=True):
            known |= {node.address: read_bytes(node.address) for node in self.live[start] if node in fresh}
            recording.append({node.address: known[node.address] for node in self.live[start]})
            for buffer in buffers:
                ggml().backend_buffer_clear(buffer, 0xFF)
            self._restore(recording[-1])
            self._compute(self._workspace.stretch(start, end))
            fresh = {node.base for node in self._nodes[start:end] if node.computed}
        same = np.array_equal(read_bytes(self._nodes[-1].address), clean_logits.view(np.uint8).ravel())
        if not same and self.trims:
            # Some kernel orders its sums by their length.
            self.trims = []
            return self.record(trace, clean_logits)
        return recording if same else None

    def run(self, recording: Recording, cut: int, *, rewired: bool = False) -> None:
        """Recompute the graph from a cut on.

        If nodes were `rewired` to other sources, a GPU must not just launch what it captured before.
        """
        self._restore(recording[cut])
        self._compute(self._workspace.stretch(self.cuts[cut]) if rewired else self._rests[cut])

    def _compute(self, stretch: GgmlGraph) -> None:
        with trimmed(self.trims):
            self._backend.run(stretch)

    def _restore(self, live: dict[int, NDArray[np.uint8]]) -> None:
        self._clear_cache()
        for address, data in live.items():
            write_bytes(address, data)


def live_at_cuts(nodes: Sequence[Node], also_at: int | None) -> dict[int, list[Node]]:
    """The temporaries that each cut must restore.

    Cuts lie on the last device's stretch of the graph, before each norm: every attention and feed-forward
    block starts with one, and little but the residual stream is live there.
    """
    computed = [(index, node) for index, node in enumerate(nodes) if node.computed]
    device = nodes[-1].device
    start = max((index + 1 for index, node in computed if node.device != device), default=0)
    written: dict[Node, int] = {}
    last_used: dict[Node, int] = {}
    for index, node in computed:
        written.setdefault(node.base, index)
        last_used |= dict.fromkeys((node.base, *(source.base for source in node.sources)), index)
    spans = [
        (tensor, written.get(tensor, -1) if tensor.op != "NONE" or not tensor.is_temporary else -1, last)
        for tensor, last in last_used.items()
        if tensor.is_temporary or tensor in written
    ]
    wanted = {index for index, node in computed if node.op in ("RMS_NORM", "NORM") or index == also_at}
    cuts = {}
    for cut in sorted({start} | {index for index in wanted if index > start}):
        live = [tensor for tensor, first, last in spans if first < cut <= last]
        # A cut through a cache that is written before it and read after it would have to restore that too.
        if cut == start or all(tensor.is_temporary for tensor in live):
            cuts[cut] = live
    return cuts
