"""llama.cpp's graph as lanes see it: stretches between replay's cuts, and the memory that a lane needs."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Self

from faultscope.base.errors import EngineError
from faultscope.engine.methods.trimming import attention_trims, trimmed
from faultscope.engine.resident import Resident
from faultscope.llamacpp.bindings import ggml
from faultscope.llamacpp.graph import Node


class NoLanesError(EngineError):
    @classmethod
    def since(cls, reason: str) -> Self:
        return cls(f"This model can't take lanes, since {reason}.")


class LanePlan:
    """The graph in stretches, each from a cut to the next. The last, the *tail*, ends in the logits."""

    def __init__(self, resident: Resident) -> None:
        if not resident.replays:
            raise NoLanesError.since("they build on replay")
        nodes, replay, self.backend = resident.nodes, resident.replay, resident.backend
        cuts, self.logits = replay.cuts, nodes[-1]
        self.stretches = [
            [node for node in nodes[start:end] if node.computed]
            for start, end in itertools.pairwise([*cuts, len(nodes)])
        ]
        self.tail = len(cuts) - 1
        self.before_tail, self.only_tail = range(self.tail), range(self.tail, self.tail + 1)
        if self.tail < 2:
            raise NoLanesError.since("no layer runs on the head's device")
        computed = list(itertools.chain(*self.stretches))
        written = dict.fromkeys(node.base for node in computed)
        self.caches = [tensor for tensor in written if not tensor.is_temporary]
        if any(node.op != "SET_ROWS" for node in computed if node.base in self.caches):
            raise NoLanesError.since("its layers keep a recurrent state")
        self.inputs = [tensor for tensor in replay.live[cuts[0]] if tensor not in written]
        """What all lanes share, such as the positions and the mask."""
        self.carried = [[tensor for tensor in replay.live[cut] if tensor in written] for cut in cuts]
        """At each cut, what a lane brings to it."""
        self.trims = replay.trims if self.backend.on_host else attention_trims(nodes, resident.probe.tokens)
        with trimmed(self.trims):
            self.sizes: dict[Node, int] = {
                tensor: ggml().backend_buft_get_alloc_size(self.backend.buffer_type, tensor.address)
                for tensor in (*written, *self.inputs)
            }

    def nodes_in(self, stretches: range) -> list[Node]:
        return [node for stretch in stretches for node in self.stretches[stretch]]

    def slots(self, stretches: range) -> list[list[Node]]:
        """The temporaries of some stretches, in groups of one size that can share their memory."""
        last_used = {
            tensor: node for node in itertools.chain(*self.stretches) for tensor in self._temporaries(node)
        }
        slots: list[list[Node]] = []
        slot_of: dict[Node, list[Node]] = {}
        vacant: dict[int, list[list[Node]]] = defaultdict(list)

        def place(tensors: Sequence[Node]) -> None:
            for tensor in tensors:
                if tensor not in slot_of:
                    fitting = vacant[self.sizes[tensor]]
                    if not fitting:
                        slots.append([])
                    slot_of[tensor] = fitting.pop() if fitting else slots[-1]
                    slot_of[tensor].append(tensor)

        place(self.carried[stretches.start])
        for node in self.nodes_in(stretches):
            used = self._temporaries(node)
            place(used)
            for tensor in used:
                if last_used[tensor] is node:
                    vacant[self.sizes[tensor]].append(slot_of[tensor])
        return slots

    def _temporaries(self, node: Node) -> list[Node]:
        used = dict.fromkeys(each.base for each in (node, *node.sources))
        return [tensor for tensor in used if tensor.is_temporary and tensor not in self.inputs]

    def temporary_bytes(self, stretches: range) -> int:
        """The memory of one lane's temporaries."""
        return sum(self.sizes[slot[0]] for slot in self.slots(stretches))

    def cache_bytes(self) -> int:
        """The memory of one lane's caches."""
        return sum(self.sizes[cache] for cache in self.caches)
