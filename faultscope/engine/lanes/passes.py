"""The steps of a wide pass, and the clean pass that they start from.

A fault runs its own stretch alone, in a graph of one lane, and then joins the wide pass at the next cut. The
two graphs round differently. So the lane is given the wide clean pass's values, and the fault's only where
they differ from those of the same stretch run alone without it. A fault that changes nothing then gives the
clean lane's logits, bit for bit.
"""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from faultscope.engine.lanes.graph import LaneGraph
from faultscope.engine.lanes.plan import LanePlan, NoLanesError
from faultscope.llamacpp.backend import F32, Workspace
from faultscope.llamacpp.bindings import GgmlGraph, ggml
from faultscope.llamacpp.graph import Node
from faultscope.llamacpp.spans import allocate, allocate_parts


def holds_floats(tensor: Node) -> bool:
    return bool(tensor.struct.type == F32)


class LanePasses:
    def __init__(self, plan: LanePlan, width: int) -> None:
        self.plan = plan
        carried = [tensor for tensors in plan.carried for tensor in tensors]
        sizes = [plan.sizes[tensor] for tensor in (*plan.inputs, *carried, *carried)]
        self.recording, parts = allocate_parts(plan.backend, sizes)
        """All that belongs to the window that is being run."""
        spans = iter(parts)
        self.inputs = {tensor: next(spans) for tensor in plan.inputs}
        self.clean = [{tensor: next(spans) for tensor in tensors} for tensors in plan.carried]
        """At each cut, a clean lane."""
        self.clean_alone = [{tensor: next(spans) for tensor in tensors} for tensors in plan.carried]
        """At each cut, what the stretch before it makes of a clean lane when it runs alone."""
        self.alone = LaneGraph(plan, plan.before_tail, self.inputs, 1, plan.backend)
        self.wide = LaneGraph(plan, plan.before_tail, self.inputs, width, plan.backend)
        # Its kernels fill the gaps between the small ones of the next pass's faults.
        self.tail = LaneGraph(plan, plan.only_tail, self.inputs, 1, plan.backend.beside())
        last = {tensor: plan.sizes[tensor] for tensor in plan.carried[plan.tail]}
        self._set_aside = {tensor: allocate(plan.backend, width * size) for tensor, size in last.items()}
        self._lanes_set_aside = [
            {tensor: self._set_aside[tensor].part(lane * size, size) for tensor, size in last.items()}
            for lane in range(width)
        ]
        _, self._scratch = allocate_parts(plan.backend, 2 * [max(plan.sizes[tensor] for tensor in carried)])
        self._blends = [
            [self._blend(cut, tensor) for tensor in filter(holds_floats, tensors)]
            for cut, tensors in enumerate(plan.carried)
        ]

    def _blend(self, cut: int, tensor: Node) -> GgmlGraph:
        """A graph that keeps a fault's values where it changed them. A NaN stays, since 0 times it is NaN."""
        op, space = ggml(), Workspace()
        at, own, (mask, rest) = space.context, self.alone.span(tensor, 0), self._scratch
        faulty, alone, clean = (
            span.hold(space.matrix(F32, span.n_bytes // 4, 1))
            for span in (own, self.clean_alone[cut][tensor], self.clean[cut][tensor])
        )
        changed = mask.hold(op.step(at, mask.hold(op.abs(at, mask.hold(op.sub(at, faulty, alone))))))
        unchanged_part = rest.hold(op.sub(at, clean, rest.hold(op.mul(at, clean, changed))))
        space.add(own.hold(op.add(at, own.hold(op.mul(at, faulty, changed)), unchanged_part)))
        return space.stretch()

    def record(self, inputs: Mapping[int, NDArray[np.uint8]]) -> NDArray[np.float32]:
        """Run the clean pass over a window's inputs, and return its logits."""
        plan, backend = self.plan, self.plan.backend
        for tensor, span in (self.inputs | self.clean[0]).items():
            span.write(inputs[tensor.address])
        for lane in range(self.wide.width):
            self.wide.load(lane, self.clean[0])
        for stretch in plan.before_tail:
            self.wide.queue(stretch)
            self.alone.load(0, self.clean[stretch])
            self.alone.queue(stretch)
            for graph, recorded in ((self.wide, self.clean), (self.alone, self.clean_alone)):
                for tensor, span in recorded[stretch + 1].items():
                    graph.span(tensor, 0).copy_to(span, backend)
        self.set_aside()
        self.finish(0)
        self.wait()
        for span in self._set_aside.values():
            lanes = span.read().reshape(self.wide.width, -1)
            if (lanes != lanes[0]).any():
                raise NoLanesError.since("this back end rounds a lane by its place in the pass")
        logits = self.tail.span(plan.logits.base, 0).read().view(np.float32)
        return logits.reshape(plan.logits.shape[1], -1)

    def one_lane(self, stretch: int) -> LaneGraph:
        """The graph in which a stretch runs alone."""
        return self.tail if stretch == self.plan.tail else self.alone

    def join(self, cut: int, lane: int) -> None:
        """Put what has just run alone into a lane."""
        for blend in self._blends[cut]:
            self.alone.backend.queue(blend)
        self.wide.load(lane, {tensor: self.alone.span(tensor, 0) for tensor in self.plan.carried[cut]})

    def set_aside(self) -> None:
        """Keep the lanes as they reach the tail, so that the next pass can begin while they are finished."""
        for tensor, span in self._set_aside.items():
            self.wide.all_lanes(tensor).copy_to(span, self.wide.backend)
        self.wide.backend.wait()

    def finish(self, lane: int) -> None:
        """Take one lane through the tail. All lanes' logits at once would not fit a GPU's cache."""
        self.tail.load(0, self._lanes_set_aside[lane])
        self.tail.queue(self.plan.tail)

    def wait(self) -> None:
        self.wide.backend.wait()
        self.tail.backend.wait()
