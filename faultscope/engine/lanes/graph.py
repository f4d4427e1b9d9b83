"""A copy of llama.cpp's graph with room for several lanes.

Each tensor that the graph writes is there once for each lane, one after another. The lanes are ggml's fourth
dimension, which no operation sums over, so nothing passes from one lane to the next: not even a NaN.
"""

import functools
import math
from collections.abc import Mapping, Sequence

from faultscope.engine.lanes.columns import (
    ProductKind,
    columns_in,
    even_columns,
    is_dense_product,
    kind_of,
    side_by_side,
)
from faultscope.engine.lanes.plan import LanePlan
from faultscope.engine.methods.trimming import trimmed
from faultscope.llamacpp.backend import Backend
from faultscope.llamacpp.bindings import GgmlTensor, ggml
from faultscope.llamacpp.graph import DTYPES, Node
from faultscope.llamacpp.spans import LoneOperation, Program, Span, allocate_parts, leaf_like

# These take all lanes at once, if the sources at the places given are shared and the others are a lane's own.
_SHARED_SOURCES: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("UNARY", "GLU", "SCALE", "CLAMP", "SQR", "NORM", "RMS_NORM", "L2_NORM"), ()),
    **dict.fromkeys(("SUM_ROWS", "ARGSORT", "CONT", "CPY", "MUL_MAT"), ()),
    "ROPE": (1, 2),
    "SET_ROWS": (1,),
}
# These do whichever their later sources are.
_BROADCASTING = frozenset({"ADD", "SUB", "MUL", "DIV", "SOFT_MAX"})


class LaneGraph:
    """Some consecutive stretches, and the queue that they run in."""

    def __init__(
        self, plan: LanePlan, stretches: range, inputs: Mapping[Node, Span], width: int, backend: Backend
    ) -> None:
        self._plan, self._inputs, self.width, self.backend = plan, inputs, width, backend
        nodes = plan.nodes_in(stretches)
        self._n_columns: dict[ProductKind, int | None] = {}
        room = width
        for node in filter(self._takes_columns, nodes):
            if kind_of(node) not in self._n_columns:
                count = self._n_columns[kind_of(node)] = even_columns(node, width, backend)
                room = max(room, math.ceil((count or 0) / columns_in(node)))
        slots, written = plan.slots(stretches), {node.base for node in nodes}
        caches = [cache for cache in plan.caches if cache in written]
        sizes = [room * plan.sizes[slot[0]] for slot in slots] + [width * plan.sizes[c] for c in caches]
        _, spans = allocate_parts(backend, sizes)
        groups = [*slots, *([cache] for cache in caches)]
        self._memory = {tensor: span for group, span in zip(groups, spans, strict=True) for tensor in group}
        self.span = functools.cache(self._span)
        with trimmed(plan.trims):
            self.operations = {node: self._copies(node) for node in nodes}
        self._programs = {stretch: self.program(plan.stretches[stretch]) for stretch in stretches}

    def queue(self, stretch: int) -> None:
        self.backend.queue(self._programs[stretch].graph)

    def load(self, lane: int, values: Mapping[Node, Span]) -> None:
        """Queue copies of what a lane brings to a cut."""
        for tensor, span in values.items():
            span.copy_to(self.span(tensor, lane), self.backend)

    def program(self, nodes: Sequence[Node]) -> Program:
        return Program([operation for node in nodes for operation in self.operations[node]])

    def _span(self, tensor: Node, lane: int) -> Span:
        size = self._plan.sizes[tensor]
        return self._memory[tensor].part(lane * size, size)

    def all_lanes(self, tensor: Node) -> Span:
        return self._memory[tensor].part(0, self.width * self._plan.sizes[tensor])

    def _takes_columns(self, node: Node) -> bool:
        if self.width == 1 or not is_dense_product(node):
            return False
        return all(each.base not in self._inputs and self._fills(each) for each in (node, node.sources[1]))

    def _fills(self, node: Node) -> bool:
        """Whether one lane's values end where the next one's begin."""
        return bool(ggml().nbytes(node.address) == self._plan.sizes.get(node.base))

    def _copies(self, node: Node) -> list[LoneOperation]:
        """One operation for all the lanes where that is known to be right, or else one for each."""
        if self._takes_columns(node) and (count := self._n_columns[kind_of(node)]):
            return [side_by_side(node, self._memory[node.sources[1].base], self._memory[node.base], count)]
        if self.width > 1 and self._widens(node):
            wide = self._copy(node, 0, self.width)
            if ggml().backend_dev_supports_op(self.backend.device, wide.address):
                return [wide]
        return [self._copy(node, lane, 1) for lane in range(self.width)]

    def _widens(self, node: Node) -> bool:
        op = ggml().op_name(node.struct.op).decode()
        own = [source.base in self._memory for source in node.sources]
        if op in _SHARED_SOURCES:
            fits = own == [place not in _SHARED_SOURCES[op] for place in range(len(own))]
        else:
            fits = op in _BROADCASTING and own[0]
        return fits and all(self._stacks(each) for each in (node, *node.sources))

    def _stacks(self, node: Node) -> bool:
        """Whether one operation can take all the lanes.

        A kernel that is given a contiguous tensor may count on that, so it must stay so.
        """
        if node.shape[3] != 1:
            return False
        if node.base not in self._memory:
            return True
        plain = node.struct.type in DTYPES
        return plain and (self._fills(node) or not ggml().is_contiguous(node.address))

    def _copy(self, node: Node, first_lane: int, n_lanes: int) -> LoneOperation:
        by_address = {each.address: each for each in (node, *node.sources)}
        sources = [
            self._placed(by_address[address], first_lane, n_lanes) if address else None
            for address in node.struct.src
        ]
        return LoneOperation.like(node.address, self._placed(node, first_lane, n_lanes), sources)

    def _placed(self, node: Node, first_lane: int, n_lanes: int) -> GgmlTensor:
        tensor, base = leaf_like(node.address), node.base
        if base in self._memory:
            span = self.span(base, first_lane)
            if n_lanes > 1:
                tensor.ne[3], tensor.nb[3] = n_lanes, span.n_bytes
        elif base in self._inputs:
            span = self._inputs[base]
        else:
            return tensor
        tensor.data += span.start - base.struct.data
        tensor.buffer, tensor.view_src, tensor.view_offs = span.buffer, None, 0
        return tensor
