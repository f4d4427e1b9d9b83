"""Faults that strike while the model runs, and the record of what one of them hit.

A *position* is a token's place in the sequence, and *step* S is the moment just before the token at position
S is decoded. Everything counts from 0. The sequence is a window of the probe, an item of a task set, or a
prompt with its continuation.
"""

import operator
from typing import Any, ClassVar, Literal, cast

import msgspec

from faultscope.base.arguments import as_list
from faultscope.base.errors import InputError, option
from faultscope.faults.fault import NO_FAULT, Fault
from faultscope.faults.models import FaultModel, parse_fault_model
from faultscope.layout.bitmap.addresses import listed_address
from faultscope.layout.quants import BitClass

BIT_LEVEL_MODELS = ("flip", "multi", "burst", "stuck0", "stuck1")
MAX_COMBINED = 1 << 12

CachePart = Literal["key", "value"]


class _Running(msgspec.Struct, frozen=True, tag_field="kind"):
    """An `Intervention` that leaves the file as it is."""

    in_file: ClassVar[Fault] = NO_FAULT

    @property
    def flipped(self) -> Fault:
        return NO_FAULT

    @property
    def running(self) -> "RunningFault":
        return cast("RunningFault", self)


class _Upset(_Running, frozen=True, kw_only=True, omit_defaults=True):
    window: int = 0
    """Which of the probe's windows is struck."""
    item: int | None = None
    """Which item of a task set is struck, in place of the probe."""

    @property
    def upsets(self) -> tuple["Upset", ...]:
        return (cast("Upset", self),)

    @property
    def end(self) -> int | None:
        """The step from which it is undone, if there is one."""
        return None

    def _set(self, name: str, value: object) -> None:
        msgspec.structs.force_setattr(self, name, value)

    def _require_integers(self, *names: str) -> None:
        """Check whole numbers, and turn numpy's into Python's so that they can be stored as JSON."""
        for name in ("window", *names, *(() if self.item is None else ("item",))):
            self._set(name, _integer(name, getattr(self, name)))


class _InValue(_Upset, frozen=True, kw_only=True):
    model: str = "flip"
    """What happens at the bit: `flip`, `multi`, `burst`, `stuck0` or `stuck1`, with their arguments."""
    seed: int = 0
    """Chooses the other bits of `multi`, and seeds a user's fault model."""
    flips: tuple[int, ...] | None = None
    """In place of `model`, the very bits that flip, counted through the token's values as they are stored."""

    def __post_init__(self) -> None:
        self._require_integers("position", "element", "bit", "seed")
        self._set("model", str(bit_level_model(self.model)))
        if self.flips is not None:
            flips: list[Any] = as_list(self.flips)
            self._set("flips", tuple(sorted({_integer("flips", bit) for bit in flips})))
        if self.seed < 0:
            raise InputError(f"{option('seed')} can't be negative.")


class ActivationFault(_InValue, frozen=True, tag="activation"):
    """A bit of the float32 result of the product that reads `tensor`, for one token, before any bias."""

    tensor: str
    position: int
    element: int
    """With experts, it counts across the ones that the token is routed to."""
    bit: int

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.tensor, str):
            raise InputError(f"`tensor` takes a name, not {self.tensor!r}.")

    @property
    def step(self) -> int:
        return self.position


class CacheFault(_InValue, frozen=True, tag="cache"):
    """A bit of the key or the value that `layer` has cached for `position`, struck at a later `step`."""

    part: CachePart
    layer: int
    position: int
    step: int
    element: int
    """It counts across the KV heads."""
    bit: int
    """Of the element's own float or code, or else of `field`."""
    field: str | None = None
    """In a quantized cache, a number that the element's block shares, such as its scale `d`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_integers("layer", "step")
        if self.part not in ("key", "value"):
            raise InputError(f"`part` takes 'key' or 'value', not {self.part!r}.")


class TimedFault(_Upset, frozen=True, tag="timed"):
    """Flipped bits of the file's weights, which the tokens from `step` on see, for `duration` tokens."""

    bits: tuple[int, ...]
    step: int
    duration: int | None = None
    """None lasts to the end."""

    def __post_init__(self) -> None:
        self._require_integers("step", *(() if self.duration is None else ("duration",)))
        given: list[Any] = as_list(self.bits)
        addresses = {
            listed_address(bit, "`bits`") if isinstance(bit, str) else _integer("bits", bit) for bit in given
        }
        if not all(0 <= address < 1 << 63 for address in addresses):
            raise InputError("`bits` takes addresses within the file, from 0.")
        self._set("bits", tuple(sorted(addresses)))
        if self.duration is not None and self.duration < 1:
            raise InputError(f"{option('duration')} must be at least 1, not {self.duration:,}.")

    @property
    def flipped(self) -> Fault:
        return Fault.of(self.bits)

    @property
    def end(self) -> int | None:
        return None if self.duration is None else self.step + self.duration


ValueFault = ActivationFault | CacheFault
Upset = ValueFault | TimedFault


class CombinedFault(_Running, frozen=True, tag="combined"):
    """Several faults in one sequence."""

    faults: tuple[Upset, ...]

    def __post_init__(self) -> None:
        faults: list[Any] = as_list(self.faults)
        if not 1 <= len(faults) <= MAX_COMBINED or not all(isinstance(each, Upset) for each in faults):
            raise InputError(f"`faults` takes 1 to {MAX_COMBINED:,} activation, cache or timed faults.")
        if len({(each.window, each.item) for each in faults}) > 1:
            raise InputError("Faults that are combined must strike one window, or one item.")
        msgspec.structs.force_setattr(self, "faults", tuple(faults))

    @property
    def upsets(self) -> tuple[Upset, ...]:
        return self.faults

    @property
    def window(self) -> int:
        return self.faults[0].window

    @property
    def item(self) -> int | None:
        return self.faults[0].item


RunningFault = Upset | CombinedFault


class Strike(msgspec.Struct, frozen=True, kw_only=True):
    """What a fault in an activation or the cache hit."""

    at: Literal["activation", "key", "value"]
    tensor: str
    """The weight that the product reads, or the cache's tensor."""
    role: str
    layer: int | None
    position: int
    step: int
    element: int
    head: int | None = None
    """In the cache, the KV head."""
    expert: int | None = None
    type: str
    field: str
    bit: int
    bit_class: BitClass
    rank: int
    """The bit's place in its exponent, mantissa or code, from the lowest."""
    n_bits_changed: int
    value_before: float | None
    value_after: float | None
    """The element as the model reads it. In JSON, a value that is not finite is null."""


def bit_level_model(text: str) -> FaultModel:
    model = parse_fault_model(text) if isinstance(text, str) else None
    if model is None or model.kind not in BIT_LEVEL_MODELS:
        raise InputError(
            f"An activation or the cache takes the fault models {', '.join(BIT_LEVEL_MODELS)}, not {text!r}."
        )
    return model


def _integer(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise InputError(f"`{name}` takes a whole number, not {value!r}.")
    return operator.index(value)
