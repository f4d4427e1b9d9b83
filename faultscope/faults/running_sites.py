"""What a running model offers to strike: its products and its caches, and the bits of their values."""

import difflib
from functools import cache
from typing import NamedTuple

import msgspec

from faultscope.base.errors import InputError, option
from faultscope.faults import Intervention
from faultscope.faults.running import (
    ActivationFault,
    CacheFault,
    CachePart,
    TimedFault,
    Upset,
    ValueFault,
)
from faultscope.layout.bitmap import layer_of, role_of
from faultscope.layout.quants import BitClass, type_by_name


class Product(msgspec.Struct, frozen=True):
    """A weight matrix times a token's vector."""

    tensor: str
    n_elements: int
    """In one token's result."""
    token_axis: int
    """The dimension of the result, in ggml's order, that counts tokens."""
    type: str = "F32"

    @property
    def role(self) -> str:
        return role_of(self.tensor)

    @property
    def layer(self) -> int | None:
        return layer_of(self.tensor)


class Cache(msgspec.Struct, frozen=True):
    """The keys or the values of one layer."""

    tensor: str
    role: CachePart
    layer: int
    type: str
    n_elements: int
    """For one position, across the KV heads."""
    head_size: int
    transposed: bool
    """An element's positions are adjacent in memory, as values are without flash attention."""


class Sites(msgspec.Struct, frozen=True):
    model: str
    n_layers: int
    products: tuple[Product, ...]
    caches: tuple[Cache, ...]

    def product(self, tensor: str) -> Product:
        for product in self.products:
            if product.tensor == tensor:
                return product
        close = difflib.get_close_matches(tensor, [product.tensor for product in self.products], 1, 0)
        raise InputError(
            f"No product of {self.model} reads {tensor!r}. Name a weight matrix, such as {close[0]}; "
            f"the layers are 0 to {self.n_layers - 1}."
        )

    def cache(self, part: CachePart, layer: int) -> Cache:
        _require_below("layer", layer, self.n_layers, f"{self.model} has layers")
        self.require_cache()
        for found in self.caches:
            if (found.role, found.layer) == (part, layer):
                return found
        if any(found.layer == layer for found in self.caches):
            raise InputError(
                f"Layer {layer} of {self.model} has no value cache: it reads its values from the key cache. "
                "Strike the key."
            )
        layers = ", ".join(map(str, sorted({found.layer for found in self.caches})))
        raise InputError(f"{self.model} has no KV cache in layer {layer}. These layers have one: {layers}.")

    def require_cache(self) -> None:
        if not self.caches:
            raise InputError(f"{self.model} has no KV cache in any layer. Strike its activations instead.")

    def target(self, fault: ValueFault) -> Product | Cache:
        if isinstance(fault, ActivationFault):
            return self.product(fault.tensor)
        return self.cache(fault.part, fault.layer)

    def check(self, fault: Intervention, n_tokens: int) -> None:
        """Refuse a fault that lies outside the model, or outside a sequence of that length."""
        for upset in fault.upsets:
            self._check(upset, n_tokens)

    def _check(self, fault: Upset, n_tokens: int) -> None:
        if isinstance(fault, TimedFault):
            _require_below("step", fault.step, n_tokens, "The sequence has steps")
            return
        target = self.target(fault)
        if isinstance(fault, ActivationFault):
            _require_below("position", fault.position, n_tokens, "The sequence has positions")
        else:
            _require_below("position", fault.position, n_tokens - 1, "Later tokens read cached positions")
            if not fault.position < fault.step < n_tokens:
                raise InputError(
                    f"Position {fault.position:,} is in the cache at steps {fault.position + 1:,} to "
                    f"{n_tokens - 1:,}, so {option('step')} can't be {fault.step:,}."
                )
        _require_below(
            "element", fault.element, target.n_elements, f"In {target.tensor} a token has elements"
        )
        bit_in_row(target.type, fault)
        layout = type_by_name(target.type).layout
        n_bits = 8 * layout.n_bytes * (target.n_elements // layout.n_weights)
        for bit in fault.flips or ():
            _require_below("flips", bit, n_bits, f"In {target.tensor} a token has bits")


def _require_below(name: str, value: int, end: int, subject: str) -> None:
    if not 0 <= value < end:
        raise InputError(f"{subject} 0 to {end - 1:,}, so {option(name)} can't be {value:,}.")


class ValueBit(NamedTuple):
    """A bit of a stored value, as a fault names it and as the bit map describes it."""

    bit: int
    shared_field: str | None
    """None for the element's own float or code."""
    field: str
    bit_class: BitClass
    rank: int
    in_block: int


@cache
def value_bits(type_name: str, element_in_block: int = 0) -> tuple[ValueBit, ...]:
    """Every bit that an element depends on: its own from the lowest, then those that its block shares."""
    layout = type_by_name(type_name).layout
    reaching = [(place, bit) for place, bit in enumerate(layout.bits) if element_in_block in bit.weights]
    own = [(place, bit) for place, bit in reaching if len(bit.weights) == 1]
    if layout.n_weights > 1:
        own.sort(key=lambda pair: pair[1].rank)
    shared = [(place, bit) for place, bit in reaching if len(bit.weights) > 1]
    return (
        *(ValueBit(n, None, bit.field, bit.bit_class, bit.rank, place) for n, (place, bit) in enumerate(own)),
        *(ValueBit(bit.field_bit, bit.field, bit.field, bit.bit_class, bit.rank, at) for at, bit in shared),
    )


def bit_in_row(type_name: str, fault: ValueFault) -> tuple[int, ValueBit]:
    """Where a fault's bit lies among all the bits of its token's elements, and what it means."""
    layout = type_by_name(type_name).layout
    block, element = divmod(fault.element, layout.n_weights)
    bits = value_bits(type_name, element)
    field = fault.field if isinstance(fault, CacheFault) else None
    if field == bits[0].field:
        field = None
    shared = list(dict.fromkeys(bit.shared_field for bit in bits if bit.shared_field))
    choices = [bit for bit in bits if bit.shared_field == field]
    if not choices:
        raise InputError(f"{type_name} has the fields {', '.join([bits[0].field, *shared])}, not {field!r}.")
    if not 0 <= fault.bit < len(choices):
        hint = f" For its block's scale, give {option('field')} d." if shared and not field else ""
        raise InputError(
            f"{f'The field {field}' if field else 'An element'} of {type_name} has bits 0 to "
            f"{len(choices) - 1}, not {fault.bit:,}.{hint}"
        )
    return 8 * layout.n_bytes * block + choices[fault.bit].in_block, choices[fault.bit]
