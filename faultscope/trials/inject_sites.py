"""From the ways in which `inject` can be told where to strike, to a fault."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import msgspec
import numpy as np

from faultscope.base.arguments import as_list, as_names
from faultscope.base.errors import InputError, option
from faultscope.faults import Fault, FaultModel, Intervention, parse_fault_model
from faultscope.faults.models import strike_at_rate
from faultscope.faults.running import (
    MAX_COMBINED,
    ActivationFault,
    CacheFault,
    CombinedFault,
    TimedFault,
    ValueFault,
    bit_level_model,
)
from faultscope.faults.running_sites import Sites
from faultscope.faults.running_space import FaultSpace, Narrowing, Where
from faultscope.layout.bitmap import BitMap, BitSet, Selection, parse_address, select
from faultscope.layout.bitmap.addresses import require_unambiguous
from faultscope.layout.bitmap.selectors import Numbers, Selectors, numbers_in, selection_of
from faultscope.layout.container import Model
from faultscope.layout.model_file import fault_of

MAX_INJECTED_BITS = 1 << 20
"""The most that are described, and so the most that can be asked for. A campaign's trial may have more."""

_SEEDS = 1 << 32
# For a fault model that strikes the whole file, and ignores its site.
_ANY_SITE = 0


class SiteOptions(Selectors, total=False):
    """Where `inject` strikes, when, and what happens there."""

    bits: int | str | Iterable[int | str] | None
    block: Numbers
    random: int | None
    fault: str | None
    at: Literal["weights", "activation", "key", "value", "kv"] | None
    position: Numbers
    element: Numbers
    value_bit: Numbers
    step: Numbers
    duration: int | None
    item: int | None


def addresses_of(bits: int | str | Iterable[int | str] | None) -> list[int]:
    """Read addresses, where text is one address or a list with commas and ranges."""
    addresses: list[int] = []
    given: list[int | str] = as_list(bits)
    for item in given:
        require_unambiguous(item, option("bits"))
        try:
            addresses.append(parse_address(item))
        except InputError:
            for part in as_names(str(item)):
                first, dash, last = part.partition("-")
                span = range(parse_address(first or part), parse_address(last if dash else first) + 1)
                if not span:
                    raise InputError(f"The range of bits {part} must rise.") from None
                _require_describable(len(addresses) + span.stop - span.start)
                addresses += span
    return addresses


def _file_fault(model: Model, kind: FaultModel, sites: Sequence[int], rng: np.random.Generator) -> Fault:
    """What a fault model makes of some sites."""
    flips = fault_of(model, sites)
    if kind == FaultModel():
        _require_describable(len(flips))
        return flips
    struck, n_bits = [], 0
    for site in sites:
        struck.append(kind.strike(model, site, rng=rng).bits)
        _require_describable(n_bits := n_bits + len(struck[-1]))
    return Fault.of(np.concatenate(struck))


def _named_sites(model: Model, selection: Selection, blocks: Sequence[int]) -> list[int]:
    """Every combination of the tensors, blocks, fields and bits."""
    parts = (selection.tensors, blocks, selection.fields, selection.field_bits)
    if not all(parts):
        raise InputError(f"A named site needs all of {_listed('tensor', 'block', 'field', 'field_bit')}.")
    _require_describable(math.prod(map(len, parts)))
    return list(itertools.starmap(BitMap(model).address, itertools.product(*parts)))


def _selected(model: Model, selection: Selection) -> BitSet:
    return BitSet(group.run for group in select(model, selection))


@dataclasses.dataclass(frozen=True, kw_only=True)
class SiteRequest:
    """Where `inject` was told to strike."""

    at: Where | Literal["weights"] = "weights"
    kind: FaultModel = dataclasses.field(default_factory=FaultModel)
    bits: tuple[int, ...] = ()
    blocks: tuple[int, ...] = ()
    selection: Selection = dataclasses.field(default_factory=Selection)
    narrowing: Narrowing = dataclasses.field(default_factory=Narrowing)
    value_bits: tuple[int, ...] = ()
    duration: int | None = None
    random: int | None = None
    item: int | None = None

    @staticmethod
    def of(options: SiteOptions) -> "SiteRequest":
        random, fault = options.get("random"), options.get("fault")
        if random is not None and random < 1:
            raise InputError(f"{option('random')} needs at least 1 bit, not {random}.")
        return SiteRequest(
            at=options.get("at") or "weights",
            kind=parse_fault_model("flip" if fault is None else fault),
            bits=tuple(addresses_of(options.get("bits"))),
            blocks=numbers_in(options, "block"),
            selection=selection_of(options),
            narrowing=Narrowing(
                positions=numbers_in(options, "position"),
                steps=numbers_in(options, "step"),
                elements=numbers_in(options, "element"),
            ),
            value_bits=numbers_in(options, "value_bit"),
            duration=options.get("duration"),
            random=random,
            item=options.get("item"),
        )

    def require_nothing(self) -> None:
        """Refuse any site, since a replay brings its own."""
        if self != SiteRequest():
            raise _not_one_way()

    def in_weights(self, model: Model, rng: np.random.Generator) -> Intervention:
        """The fault in the file's bits, which with a step comes and goes."""
        if self.narrowing.positions or self.narrowing.elements or self.value_bits:
            raise InputError(
                f"{_listed('position', 'element', 'value_bit')} name a value in the running model, so give "
                f"{option('at')} activation, key or value."
            )
        flipped, steps = self._in_file(model, rng), self.narrowing.steps
        if len(steps) == 1:
            return TimedFault(tuple(flipped.bits.tolist()), steps[0], self.duration, item=self.item)
        if steps or self.duration is not None:
            raise InputError(
                f"A fault in the weights that comes and goes needs one {option('step')} to begin at."
            )
        if self.item is not None:
            raise InputError(f"A fault in the file meets every item, so leave out {option('item')}.")
        return flipped

    def _in_file(self, model: Model, rng: np.random.Generator) -> Fault:
        selection, drawn = self.selection, self.random is not None
        named = bool(
            self.blocks or (not drawn and self.kind.has_site and (selection.fields or selection.field_bits))
        )
        if sum((bool(self.bits), named, drawn, not self.kind.has_site)) != 1:
            raise _not_one_way()
        if self.random is not None:
            _require_describable(self.random)
            return _file_fault(
                model, self.kind, _selected(model, selection).draw(n=self.random, rng=rng), rng
            )
        if not self.kind.has_site and selection != Selection():
            flipped = strike_at_rate(_selected(model, selection), self.kind.arguments[0], rng=rng)
            _require_describable(len(flipped))
            return flipped
        left_over = (
            dataclasses.replace(selection, tensors=(), fields=(), field_bits=()) if named else selection
        )
        if left_over != Selection():
            raise InputError(
                f"{_listed('role', 'layer', 'type', 'only')}, and a {option('tensor')} without "
                f"{option('block')}, narrow {option('random')}, so give that too."
            )
        if not self.kind.has_site:
            return _file_fault(model, self.kind, [_ANY_SITE], rng)
        sites = _named_sites(model, selection, self.blocks) if named else self.bits
        return _file_fault(model, self.kind, sites, rng)

    def require_values(self) -> None:
        """Refuse, before the model is loaded, what can't be sites in the activations or the cache."""
        if self.bits or self.blocks or self.duration is not None:
            raise InputError(
                f"{option('bits')}, {option('block')} and {option('duration')} are for the weights. "
                f"With {option('at')} {self.at}, name an {option('element')} and a {option('value_bit')}."
            )
        bit_level_model(str(self.kind))
        if self.at == "activation" and self.narrowing.steps:
            raise InputError(f"An activation is struck at its position, so leave out {option('step')}.")
        if self.random is None:
            self._require_named_values()
        elif self.random > MAX_COMBINED:
            raise InputError(f"One injection strikes at most {MAX_COMBINED:,} values, not {self.random:,}.")

    def _require_named_values(self) -> None:
        selection = self.selection
        if not 0 < math.prod(map(len, self._named_parts())) <= MAX_COMBINED:
            where = ("tensor",) if self.at == "activation" else ("layer", "step")
            raise InputError(
                f"{option('at')} {self.at} needs all of "
                f"{_listed(*where, 'position', 'element', 'value_bit')}, for at most {MAX_COMBINED:,} sites; "
                f"or {option('random')}."
            )
        unused = (selection.layers or selection.fields) if self.at == "activation" else selection.tensors
        if self.at == "kv" or unused or selection.roles or selection.classes or selection.types:
            raise InputError(
                f"That leaves the site open. Give {option('random')}, or name one with {option('at')} "
                f"activation and {option('tensor')}, or {option('at')} key or value and {option('layer')}."
            )

    def _named_parts(self) -> tuple[Sequence[Any], ...]:
        selection, narrowing = self.selection, self.narrowing
        bits = self.value_bits + selection.field_bits
        if self.at == "activation":
            return selection.tensors, narrowing.positions, narrowing.elements, bits
        when = (narrowing.positions, narrowing.steps)
        return selection.layers, *when, narrowing.elements, bits, selection.fields or (None,)

    def in_values(self, sites: Sites, n_tokens: int, rng: np.random.Generator) -> Intervention:
        """The fault in the activations or the cache: at all the named sites, or at `random` ones."""
        faults = self._named(rng) if self.random is None else self._drawn(self.random, sites, n_tokens, rng)
        return faults[0] if len(faults) == 1 else CombinedFault(tuple(faults))

    def _named(self, rng: np.random.Generator) -> list[ValueFault]:
        assert self.at != "weights" and self.at != "kv"
        make = ActivationFault if self.at == "activation" else functools.partial(CacheFault, self.at)
        return [
            make(*site, model=str(self.kind), seed=int(rng.integers(_SEEDS)), item=self.item)
            for site in dict.fromkeys(itertools.product(*self._named_parts()))
        ]

    def _drawn(self, n: int, sites: Sites, n_tokens: int, rng: np.random.Generator) -> list[ValueFault]:
        assert self.at != "weights"
        selection = dataclasses.replace(
            self.selection, field_bits=self.value_bits + self.selection.field_bits
        )
        space, model = FaultSpace(sites, self.at, [n_tokens], selection, self.narrowing), str(self.kind)
        if n > space.size:
            raise InputError(f"{n:,} different bits were asked for, but the selection holds {space.size:,}.")
        places = rng.choice(space.size, n, replace=False).tolist()
        faults = (space.fault_at(place, model=model, seed=int(rng.integers(_SEEDS))) for place in places)
        return [msgspec.structs.replace(fault, item=self.item) for fault in faults]


def _not_one_way() -> InputError:
    return InputError(
        f"Say which bits in exactly one way: {option('bits')}; "
        f"{_listed('tensor', 'block', 'field', 'field_bit')}; {option('random')}; {option('run')} "
        f"and {option('trial')}; {option('fault')} ber:RATE; or {option('at')}, for the running model."
    )


def _require_describable(n_bits: int) -> None:
    if n_bits > MAX_INJECTED_BITS:
        raise InputError(
            f"One injection flips at most {MAX_INJECTED_BITS:,} bits, and this asks for {n_bits:,} or more."
        )


def _listed(*names: str) -> str:
    *others, last = map(option, names)
    return f"{', '.join(others)} and {last}"
