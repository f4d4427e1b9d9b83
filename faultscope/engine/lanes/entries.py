"""Which faults can take a lane, and how each kind runs its own stretch."""

import ctypes
import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from faultscope.engine.lanes.passes import LanePasses
from faultscope.engine.resident import Resident
from faultscope.engine.running.probe import require_in_probe
from faultscope.engine.running.sites import find_sites, is_product
from faultscope.engine.running.striker import strike_cell, strike_product
from faultscope.engine.weights import Hits, Weight
from faultscope.faults import Fault, Intervention
from faultscope.faults.running import ActivationFault, CacheFault, Strike, ValueFault
from faultscope.llamacpp.bindings import ggml
from faultscope.llamacpp.graph import Node
from faultscope.llamacpp.spans import Program, leaf_like

_LARGEST_HALF = float(np.finfo(np.float16).max)


@dataclass(eq=False)
class LaneEntry:
    """A fault that changes one stretch directly, and no other."""

    stretch: int
    run_alone: Callable[[], None]
    window: int | None = None
    """None strikes them all."""
    first_row: int = 0
    """The tokens before it must stay as they are."""
    strikes: list[Strike] = field(default_factory=list)
    """What it hit, once it has run."""

    @property
    def overflows_halves(self) -> bool:
        """Whether it put a NaN in a layer, or a number too large for half precision."""
        values = (strike.value_after for strike in self.strikes if strike.layer is not None)
        return not all(value is not None and abs(value) <= _LARGEST_HALF for value in values)


class LaneEntries:
    def __init__(self, resident: Resident, passes: LanePasses) -> None:
        self._resident, self._passes, self._plan = resident, passes, passes.plan
        self._stretch_of = {weight.tensor.name: self._only_stretch(weight) for weight in resident.weights.all}
        # For each product's weight and each cache, by name, the stretches and places where it is read.
        self._readers: dict[str, list[tuple[int, int]]] = {}
        for stretch, nodes in enumerate(self._plan.stretches):
            for place, node in enumerate(nodes):
                for name in self._read_by(node):
                    self._readers.setdefault(name, []).append((stretch, place))
        self._halves = functools.cache(self._split)

    def _only_stretch(self, weight: Weight) -> int | None:
        """The one stretch that reads a weight. None for a lookup, which a single trial mostly skips."""
        stretches = {self._resident.replay.cut_before(index) for index in weight.readers}
        looked_up = any(self._resident.nodes[index].op == "GET_ROWS" for index in weight.readers)
        stretch = stretches.pop()
        return None if stretches or looked_up or stretch == self._plan.tail else stretch

    def _read_by(self, node: Node) -> list[str]:
        if is_product(node):
            return [node.sources[0].base.name]
        read = () if node.op == "SET_ROWS" else node.sources
        return [source.base.name for source in read if source.base in self._plan.caches]

    def of(self, fault: Intervention) -> LaneEntry | None:
        if not fault.upsets:
            return self._in_weights(fault.in_file)
        if not isinstance(fault, ValueFault) or fault.item is not None:
            return None
        require_in_probe(self._resident, fault)
        readers = self._readers.get(find_sites(self._resident).target(fault).tensor)
        if not readers:
            return None
        stretch, place = readers[0]
        strikes: list[Strike] = []
        if isinstance(fault, ActivationFault):
            run = functools.partial(self._strike_activation, fault, stretch, place, strikes)
        elif readers[-1][0] == stretch < self._plan.tail and self._can_strike_cache(stretch, place):
            run = functools.partial(self._strike_cache, fault, stretch, place, strikes)
        else:
            return None
        return LaneEntry(stretch, run, window=fault.window, first_row=fault.step, strikes=strikes)

    def _in_weights(self, fault: Fault) -> LaneEntry | None:
        hits = self._resident.weights.hit_by(fault)
        stretches = {self._stretch_of[weight.tensor.name] for weight, _ in hits or ()}
        if not hits or len(stretches) > 1 or (stretch := stretches.pop()) is None:
            return None
        return LaneEntry(stretch, functools.partial(self._run_patched, hits, stretch))

    def _run_patched(self, hits: Hits, stretch: int) -> None:
        with self._resident.weights.patched(hits, queued=True):
            self._passes.alone.queue(stretch)

    def _split(self, stretch: int, place: int) -> tuple[Program, Program]:
        nodes, alone = self._plan.stretches[stretch], self._passes.one_lane(stretch)
        return alone.program(nodes[:place]), alone.program(nodes[place:])

    def _strike_activation(
        self, fault: ActivationFault, stretch: int, place: int, strikes: list[Strike]
    ) -> None:
        alone, (before, after) = self._passes.one_lane(stretch), self._halves(stretch, place + 1)
        alone.backend.run(before.graph)
        (operation,) = alone.operations[self._plan.stretches[stretch][place]]
        product = find_sites(self._resident).product(fault.tensor)
        strikes.append(strike_product(fault, product, operation.address, fault.position))
        alone.backend.queue(after.graph)

    def _can_strike_cache(self, stretch: int, place: int) -> bool:
        """Whether the caches are complete by that place, and what comes out has a row for each token."""
        shape = (self._resident.probe.tokens, 1, 1)
        by_token = all(
            tensor.shape[1:] == shape and ggml().is_contiguous(tensor.address)
            for tensor in self._plan.carried[stretch + 1]
        )
        return by_token and not any(
            node.base in self._plan.caches for node in self._plan.stretches[stretch][place:]
        )

    def _strike_cache(self, fault: CacheFault, stretch: int, place: int, strikes: list[Strike]) -> None:
        backend, (before, after) = self._plan.backend, self._halves(stretch, place)
        backend.run(before.graph)
        cache = find_sites(self._resident).cache(fault.part, fault.layer)
        tensor = next(tensor for tensor in self._plan.caches if tensor.name == cache.tensor)
        own = leaf_like(tensor.address)
        strikes.append(
            strike_cell(fault, cache, self._passes.alone.span(tensor, 0).hold(ctypes.addressof(own)))
        )
        backend.queue(after.graph)
        # The tokens before the step were decoded while the cache was still sound.
        for tensor, clean in self._passes.clean_alone[stretch + 1].items():
            n_bytes = ggml().nbytes(tensor.address) // tensor.shape[1] * fault.step
            source, target = clean.part(0, n_bytes), self._passes.alone.span(tensor, 0).part(0, n_bytes)
            source.copy_to(target, backend)
