"""Every fault that can strike the activations or the cache, numbered so that they can be drawn evenly."""

import bisect
import fnmatch
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeVar

import numpy as np

from faultscope.base.errors import InputError, option
from faultscope.faults.running import ActivationFault, CacheFault, ValueFault
from faultscope.faults.running_sites import Cache, Product, Sites, ValueBit, value_bits
from faultscope.layout.bitmap import Selection
from faultscope.layout.bitmap.selectors import require_known_names
from faultscope.layout.quants import type_by_name

T = TypeVar("T")

Where = Literal["activation", "kv", "key", "value"]


@dataclass(frozen=True)
class Narrowing:
    """Conditions beyond a `Selection`. An empty one allows everything."""

    positions: tuple[int, ...] = ()
    steps: tuple[int, ...] = ()
    elements: tuple[int, ...] = ()


class SiteGroup(NamedTuple):
    """One bit of every chosen element of one product or cache, at every moment."""

    target: Product | Cache
    bit: ValueBit
    elements: Sequence[int]
    """A bit that a block shares is counted once, under one of its elements."""


class _Moments:
    """When a fault can strike: a sequence and a position, and for the cache any later step as well.

    Every pair of a position and a later step counts once, as for upsets that come evenly in time and in the
    memory that is in use.
    """

    def __init__(self, lengths: Sequence[int], narrowing: Narrowing, *, cached: bool) -> None:
        longest = max(lengths)
        self._lengths, self._cached = lengths, cached
        self._positions = _allowed("position", narrowing.positions, range(longest - cached))
        self._steps = _allowed("step", narrowing.steps, range(1, longest))
        counts = {length: int(self._per_position(length).sum()) for length in set(lengths)}
        self._firsts = [0, *itertools.accumulate(counts[length] for length in lengths)]
        self.size = self._firsts[-1]
        if not self.size:
            raise InputError(f"No {option('step')} that is given comes after any {option('position')}.")

    def _per_position(self, length: int) -> np.ndarray:
        positions = self._positions[self._positions < length]
        if not self._cached:
            return np.ones(len(positions), np.int64)
        return np.searchsorted(self._steps, length) - np.searchsorted(self._steps, positions, "right")

    def at(self, index: int) -> tuple[int, int, int]:
        """The sequence, the position and the step."""
        sequence = bisect.bisect_right(self._firsts, index) - 1
        index -= self._firsts[sequence]
        counts = self._per_position(self._lengths[sequence])
        which = int(np.searchsorted(counts.cumsum(), index, "right"))
        position = int(self._positions[which])
        if not self._cached:
            return sequence, position, position
        later = self._steps[self._steps > position]
        return sequence, position, int(later[index - counts[:which].sum()])


def _allowed(name: str, wanted: Sequence[int], possible: range) -> np.ndarray:
    for value in wanted:
        if value not in possible:
            raise InputError(
                f"{option(name)} takes {possible.start} to {possible.stop - 1:,} here, not {value:,}."
            )
    return np.unique(np.array(wanted or possible, np.int64))


class FaultSpace:
    """Numbers every fault that a selection leaves.

    `lengths` are those of the sequences: the probe's windows or, with `in_items`, a task set's items.
    """

    def __init__(
        self,
        sites: Sites,
        where: Where,
        lengths: Sequence[int],
        selection: Selection,
        narrowing: Narrowing,
        *,
        in_items: bool = False,
    ) -> None:
        self._in_items = in_items
        self.groups = _groups(_targets(sites, where, selection), selection, narrowing)
        targets: list[Product | Cache] = [*sites.products, *sites.caches]
        present = {each.role for each in targets} | {group.bit.field for group in self.groups}
        require_known_names(selection, [each.tensor for each in targets], present)
        self._moments = _Moments(lengths, narrowing, cached=where != "activation")
        self._firsts = [0, *itertools.accumulate(map(self.size_of, self.groups))]
        self.size = self._firsts[-1]

    def size_of(self, group: SiteGroup) -> int:
        return len(group.elements) * self._moments.size

    def fault_at(self, place: int, *, model: str = "flip", seed: int = 0) -> ValueFault:
        """The fault at a place, which counts through the groups in order."""
        which = bisect.bisect_right(self._firsts, place) - 1
        return self.fault_in(self.groups[which], place - self._firsts[which], model=model, seed=seed)

    def fault_in(self, group: SiteGroup, place: int, *, model: str, seed: int) -> ValueFault:
        """The fault at a place in a group. `seed` is for a fault model that draws more bits."""
        target, bit, elements = group
        moment, index = divmod(place, len(elements))
        sequence, position, step = self._moments.at(moment)
        window, item = (0, sequence) if self._in_items else (sequence, None)
        seed = seed if model.startswith("multi") else 0
        if isinstance(target, Product):
            site = (target.tensor, position, elements[index], bit.bit)
            return ActivationFault(*site, model=model, seed=seed, window=window, item=item)
        cell = (target.role, target.layer, position, step, elements[index], bit.bit, bit.shared_field)
        return CacheFault(*cell, model=model, seed=seed, window=window, item=item)


def _targets(sites: Sites, where: Where, selection: Selection) -> list[Product | Cache]:
    targets: list[Product | Cache] = list(sites.products)
    if where != "activation":
        sites.require_cache()
        targets = [each for each in sites.caches if where in ("kv", each.role)]
        layers = selection.layers or [each.layer for each in sites.caches]
        if not any(each.layer in layers for each in targets):
            # This raises, with the reason why that layer has none.
            sites.cache("value" if where == "value" else "key", layers[0])
    if selection.tensors:
        names = [each.tensor for each in targets]
        matched = {name for glob in selection.tensors for name in fnmatch.filter(names, glob)}
        if not matched:
            raise InputError(
                f"Nothing in {sites.model} that can be struck there matches {', '.join(selection.tensors)}. "
                f"The names run from {names[0]} to {names[-1]}."
            )
        targets = [each for each in targets if each.tensor in matched]
    targets = _keep(targets, "type", [name.upper() for name in selection.types], lambda each: each.type)
    targets = _keep(targets, "role", selection.roles, lambda each: each.role)
    return _keep(targets, "layer", selection.layers, lambda each: each.layer)


def _groups(targets: list[Product | Cache], selection: Selection, narrowing: Narrowing) -> list[SiteGroup]:
    _allowed("element", narrowing.elements, range(max(target.n_elements for target in targets)))
    groups = [
        SiteGroup(target, bit, elements)
        for target in targets
        for bit in value_bits(target.type)
        if (elements := _elements(target, bit, narrowing.elements))
    ]
    groups = _keep(groups, "class", selection.classes, lambda group: group.bit.bit_class)
    groups = _keep(groups, "field", selection.fields, lambda group: group.bit.field)
    return _keep(groups, "bit", selection.field_bits, lambda group: group.bit.bit)


def _elements(target: Product | Cache, bit: ValueBit, wanted: Sequence[int]) -> Sequence[int]:
    sharing = type_by_name(target.type).layout.n_weights if bit.shared_field else 1
    if not wanted:
        return range(0, target.n_elements, sharing)
    return sorted({element // sharing: element for element in wanted if element < target.n_elements}.values())


def _keep(found: list[T], what: str, wanted: Sequence[object], value_of: Callable[[T], object]) -> list[T]:
    kept = [each for each in found if not wanted or value_of(each) in wanted]
    if wanted and not kept:
        values = dict.fromkeys(map(value_of, found))
        choices = ", ".join(str(value) for value in values if value is not None) or "none"
        raise InputError(
            f"Nothing selected has the {what} {' or '.join(map(str, wanted))}. The choices are: {choices}."
        )
    return kept
