"""One sweep back through llama.cpp's graph, which finds the route of every weight that it reads.

It runs in the worker, through `Engine.call`.
"""

import contextlib
import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from faultscope.engine.activations import (
    Dataflow,
    FlowStep,
    WatchedHead,
    can_lay_out,
    is_index,
    laid_out,
    n_items,
    owner,
)
from faultscope.engine.resident import Resident
from faultscope.layout.container import Tensor
from faultscope.llamacpp.codec import can_decode
from faultscope.llamacpp.graph import Node
from faultscope.risk.route import TINY, WHOLE_STREAM_MOVE2, AnyArray, Kind, Route, uniform
from faultscope.risk.rules import BLIND_RULES, PARTIAL_RULES, RULES, Routes, fallback
from faultscope.risk.sheets import Sheet, product_sheets, table_sheets, vector_sheet
from faultscope.risk.threads import scoring_threads

_NORMS = ("NORM", "RMS_NORM")
_PRODUCTS = ("MUL_MAT", "MUL_MAT_ID")


@dataclass(frozen=True)
class Survey:
    sheets: dict[str, list[Sheet]]
    """For every tensor that is read other than by the head. Rows that the probe never uses are in none."""
    head: WatchedHead | None
    rough: bool
    threads: int
    """How many its scores are worked out on."""


def survey(resident: Resident, *, rough: bool = False) -> Survey:
    """Watch the clean pass. A `rough` survey reads only a sample of each large matrix."""
    flow = Dataflow(resident)
    threads = scoring_threads(resident.model, resident.loaded.settings)
    sweep = _Sweep(flow, rough, threads)
    flow.watch(sweep.needed())
    head = flow.head()
    with np.errstate(all="ignore"):
        sheets = sweep.run()
        for weight in resident.weights.all:
            tensor, only_head = weight.tensor, weight.readers == (resident.head_index,)
            if tensor.name not in sheets and not only_head and can_decode(tensor.type):
                sheets[tensor.name] = [_unrouted(flow, tensor, weight.copies[0])]
    return Survey(sheets, head, rough, threads)


def _unrouted(flow: Dataflow, tensor: Tensor, leaf: Node) -> Sheet:
    """The sheet of a weight with no path to the stream, which it is taken to move by the same fraction."""
    gain2 = uniform(WHOLE_STREAM_MOVE2 * flow.n_tokens / (float(np.square(flow.weights(leaf)).sum()) + TINY))
    return vector_sheet(flow, tensor, Route.direct(gain2, gain2, Kind.FALLBACK))


class _Sweep:
    def __init__(self, flow: Dataflow, rough: bool, threads: int) -> None:
        self._flow, self._rough, self._threads = flow, rough, threads
        self._users: dict[Node, list[FlowStep]] = defaultdict(list)
        for step in flow.steps:
            for source in step.sources:
                self._users[source].append(step)
        last_norm = next((step for step in reversed(flow.steps) if step.op in _NORMS), None)
        self._last = last_norm.sources[0] if last_norm else flow.head_input
        self._sites = {node for node in self._users if self._is_stream(node)}
        self._sites |= {node for node in (self._last, flow.head_input) if node}
        self._routes: dict[Node, Route] = {}
        self._sheets: dict[str, list[Sheet]] = {}

    def _is_stream(self, node: Node) -> bool:
        """Whether a node is the residual stream: read by a branch, and also passed on around it."""
        ops = {step.op for step in self._users[node]}
        passed_on, read = ops & {"ADD", "GET_ROWS", "SCALE"}, ops & {*_NORMS, *_PRODUCTS}
        return bool(passed_on and read and self._last and node.shape == self._last.shape)

    def needed(self) -> list[Node]:
        """The tensors whose values the sweep will ask for."""
        wanted, reached = list(self._sites), set(map(owner, self._sites))
        for step in reversed(self._flow.steps):
            if step.node in reached:
                reached.update(map(owner, step.sources))
                if step.op not in BLIND_RULES:
                    wanted += step.sources
                if (step.op not in RULES or step.op in PARTIAL_RULES) and not self._matrix(step):
                    wanted.append(step.node)
        return wanted

    def _matrix(self, step: FlowStep) -> Tensor | None:
        """The weight that a product multiplies by, or that a lookup fetches from, with all of its rows."""
        if step.op not in (*_PRODUCTS, "GET_ROWS") or not step.sources[0].base.is_weight:
            return None
        leaf = step.sources[0]
        tensor = self._flow.model.by_name.get(leaf.base.name)
        in_order = leaf is leaf.base or (leaf.op == "RESHAPE" and leaf.sources[0] is leaf.base)
        if tensor is None or not in_order or not can_decode(tensor.type):
            return None
        is_stack = leaf.shape[0] == tensor.shape[0] and leaf.shape[3] == 1
        return tensor if is_stack and math.prod(leaf.shape) == tensor.n_weights else None

    def run(self) -> dict[str, list[Sheet]]:
        sites = defaultdict(list)
        for site in self._sites:
            sites[owner(site)].append(site)
        last_gain2 = self._gain2_at(self._last) if self._last else uniform(0)
        for step in reversed(self._flow.steps):
            for site in sites[step.node]:
                gain2 = self._gain2_at(site)
                ends = site is self._flow.head_input
                self._add(site, Route.direct(gain2, gain2 if ends else last_gain2))
            if route := self._routes.pop(step.node, None):
                for source, own in self._back(step, route):
                    if source not in self._sites:
                        self._add(source, own)
            self._flow.forget(step.node)
        for leaf, route in self._routes.items():
            tensor = self._flow.model.by_name.get(leaf.name)
            if leaf.is_weight and tensor and can_decode(tensor.type) and tensor.name not in self._sheets:
                self._sheets[tensor.name] = [vector_sheet(self._flow, tensor, route)]
        return self._sheets

    def _gain2_at(self, site: Node) -> AnyArray:
        """The squared gain of a move, against the stream as it is and again as its norm's gains weigh it."""
        values, gains2 = self._flow.values(site), uniform(1)
        if norm := next((step for step in self._users[site] if step.op in _NORMS), None):
            if norm.op == "NORM":
                values = values - values.mean(axis=-1, keepdims=True)
            for step in self._users[norm.node]:
                if step.op == "MUL" and step.sources[1].shape == (site.shape[0], 1, 1, 1):
                    gains2 = np.square(self._flow.values(step.sources[1]))
        squares = np.square(values)
        plain, weighed = ((squares * each).sum(axis=-1, keepdims=True) + TINY for each in (1, gains2))
        gain2: AnyArray = 1 / plain + gains2 / weighed
        return gain2

    def _back(self, step: FlowStep, route: Route) -> Routes:
        if tensor := self._matrix(step):
            if step.op == "GET_ROWS":
                self._sheets[tensor.name] = table_sheets(self._flow, step, tensor, route)
            else:
                self._sheets[tensor.name], inputs = product_sheets(
                    self._flow, step, tensor, route, rough=self._rough, threads=self._threads
                )
                yield step.sources[1], inputs
            return
        routes: dict[Node, Route] = {}
        if step.op in RULES:
            # A rule may meet shapes that it doesn't expect, in an architecture that it has never seen.
            with contextlib.suppress(ValueError):
                routes = dict(RULES[step.op](self._flow, step, route))
        for source in step.sources:
            if source in routes:
                yield source, routes[source]
            elif (source.base.is_weight or owner(source).computed) and not is_index(source):
                yield source, fallback(self._flow, step, route, source)

    def _add(self, node: Node, route: Route) -> None:
        """Keep a route under the owner of a view. A view of a weight stands for all of it."""
        target, shape = owner(node), self._flow.shape(node)
        if not target.computed and not target.is_weight:
            return
        if node is not target and (target.is_weight or not can_lay_out(node)):
            route = route.reduced(shape, (1, 2, 3, 4)).scaled(1 / math.prod(node.shape))
        elif node is not target:
            route = route.mapped(lambda array, none: _in_owner(self._flow, node, array, none))
        known = self._routes.get(target)
        self._routes[target] = known.merged(route) if known else route


def _in_owner(flow: Dataflow, view: Node, array: AnyArray, none: float) -> AnyArray:
    whole = owner(view)
    if array.size == 1 and math.prod(view.shape) == math.prod(whole.shape):
        return array
    memory = np.full((flow.n_windows, n_items(whole)), none, array.dtype)
    laid_out(memory, view)[...] = array
    return laid_out(memory, whole)
