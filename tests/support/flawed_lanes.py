"""Lanes with a flaw put in on purpose, or looked into. These run in the worker, through `Engine.call`."""

from unittest import mock

import numpy as np

from faultscope.engine.lanes.entries import LaneEntry
from faultscope.engine.lanes.graph import LaneGraph
from faultscope.engine.lanes.measure import Lanes


def _scale(operation, factor):
    parameters = np.ctypeslib.as_array(operation.result.op_params).view(np.float32)
    parameters[0] *= factor


def softer_attention(graph, node, operations):
    if node.op == "SOFT_MAX":
        _scale(operations[0], 0.2)
    return operations


def uneven_lanes(graph, node, operations):
    """The last lane's attention is a little sharper."""
    if node.op == "SOFT_MAX":
        operations = [graph._copy(node, lane, 1) for lane in range(graph.width)]
        _scale(operations[-1], 1.001)
    return operations


def shared_memory(graph, node, operations):
    """Every lane adds the first one's values."""
    if node.op == "ADD":
        for source in operations[0].sources[:2]:
            source.nb[3] = 0
    return operations


def lanes_with(resident, flaw):
    sound = LaneGraph._copies

    def copies(graph, node):
        return flaw(graph, node, sound(graph, node)) if graph.width > 1 else sound(graph, node)

    with mock.patch.object(LaneGraph, "_copies", copies):
        Lanes(resident, 4)


def lanes_within(resident, free_bytes, width):
    with mock.patch.object(resident.backend, "free_bytes", lambda: free_bytes):
        Lanes(resident, width)


def finite_lanes_after(resident, batches):
    """Whether each of three lanes is finite where it reaches the head."""
    lanes = Lanes(resident, 3)
    for faults in batches:
        lanes.measure(faults)
    (tensor,) = lanes._plan.carried[-1]
    values = lanes._passes.wide.all_lanes(tensor).read().view(np.float32).reshape(3, -1)
    return np.isfinite(values).all(axis=1).tolist()


def measured_with_shifted_logits(resident, faults, shift):
    lanes = Lanes(resident, 3)
    sound = lanes._scorer.queue
    logits = lanes._passes.tail.span(lanes._plan.logits.base, 0)

    def queue(window):
        lanes._passes.wait()
        logits.write(logits.read().view(np.float32) + np.float32(shift))
        sound(window)

    with mock.patch.object(lanes._scorer, "queue", queue):
        return lanes.measure(faults)


def measured_despite_overflows(resident, faults):
    """As if the struck value itself were modest, and the NaN arose later."""
    with mock.patch.object(LaneEntry, "overflows_halves", False):
        return Lanes(resident, 3).measure(faults)
