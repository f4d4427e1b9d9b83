"""A route: how far a change in each element of a tensor moves the residual stream.

A move is measured where the model reads the stream, at the next norm and at the last one, as a fraction of
what that norm sees. Moves are squared, so that those of different paths add.
"""

import enum
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

AnyArray = NDArray[Any]

# Past this move the stream holds nothing but the fault, so a larger one is no worse.
FULL_MOVE = 300.0
# A move counts twice, as it is and as a norm's gains weigh it. This is a change as large as the stream.
WHOLE_STREAM_MOVE2 = 2.0
# Float32 ends at 3e38, and what follows a change sums or multiplies it.
FLOAT_LIMIT = 1e37
TINY = 1e-20


class Kind(enum.IntEnum):
    """The kind of a route. Where an element has several paths, the lowest kind names them all."""

    TRACED = 0
    """The way into the stream is known, element by element."""
    FALLBACK = 1
    """It passes an operation that has no rule, whose output is taken to change by the same fraction."""
    SCORES = 2
    """A query or a key: it can only move attention between tokens."""
    NONE = 3


@dataclass(frozen=True)
class Route:
    """How a change in a tensor reaches the residual stream.

    Each array broadcasts to the tensor's shape: the windows, then ggml's four dimensions reversed.
    """

    gain2: AnyArray
    """The squared move at the next norm for a unit change."""
    last_gain2: AnyArray
    rise_cap2: AnyArray
    """The largest squared move at the next norm that any rise can make."""
    fall_cap2: AnyArray
    limit: AnyArray
    """The change that overflows."""
    kind: AnyArray
    hides_nan: bool = False
    """It passes a K or IQ product, whose rounding of its inputs turns NaN into zero."""

    @staticmethod
    def direct(gain2: AnyArray, last_gain2: AnyArray, kind: Kind = Kind.TRACED) -> "Route":
        cap2 = uniform(FULL_MOVE**2)
        return Route(gain2, last_gain2, cap2, cap2, uniform(FLOAT_LIMIT), uniform(kind))

    @property
    def cap2(self) -> AnyArray:
        """The squared bound on a move, for a change of unknown direction."""
        if self.rise_cap2 is self.fall_cap2:
            return self.rise_cap2
        either: AnyArray = np.maximum(self.rise_cap2, self.fall_cap2)
        return either

    def scaled(self, factor2: AnyArray | float) -> "Route":
        return replace(self, gain2=self.gain2 * factor2, last_gain2=self.last_gain2 * factor2)

    def capped(self, cap2: AnyArray) -> "Route":
        return replace(self, rise_cap2=cap2, fall_cap2=cap2)

    def limited(self, limit: float) -> "Route":
        return replace(self, limit=uniform(limit))

    def bounded(self, rise: AnyArray | float | None, fall: AnyArray | float) -> "Route":
        """The route before an operation whose output can rise and fall only so far."""
        rise_cap2 = self.cap2 if rise is None else np.minimum(self.cap2, self.gain2 * np.square(rise))
        return replace(
            self, rise_cap2=rise_cap2, fall_cap2=np.minimum(self.cap2, self.gain2 * np.square(fall))
        )

    def mapped(self, function: Callable[[AnyArray, float], AnyArray]) -> "Route":
        """The same rearrangement of every array. It is told the value for an element that has no route."""
        rise_cap2 = function(self.rise_cap2, 0)
        return Route(
            function(self.gain2, 0),
            function(self.last_gain2, 0),
            rise_cap2,
            rise_cap2 if self.fall_cap2 is self.rise_cap2 else function(self.fall_cap2, 0),
            function(self.limit, np.inf),
            function(self.kind, Kind.NONE),
            self.hides_nan,
        )

    def reshaped(self, shape: tuple[int, ...], new_shape: tuple[int, ...]) -> "Route":
        def reshape(array: AnyArray, _: float) -> AnyArray:
            if array.size == 1:
                return array.reshape([1] * len(new_shape))
            return np.broadcast_to(array, shape).reshape(new_shape)

        return self.mapped(reshape)

    def reduced(self, shape: tuple[int, ...], axes: tuple[int, ...]) -> "Route":
        """The route of an element that is used all along some axes of a tensor of this shape."""

        def total(array: AnyArray) -> AnyArray:
            repeats = np.prod([shape[axis] // array.shape[axis] for axis in axes], dtype=np.float32)
            summed: AnyArray = array.sum(axes, keepdims=True) * repeats
            return summed

        return Route(
            total(self.gain2),
            total(self.last_gain2),
            self.rise_cap2.mean(axes, keepdims=True),
            self.fall_cap2.mean(axes, keepdims=True),
            self.limit.min(axes, keepdims=True),
            self.kind.min(axes, keepdims=True),
            self.hides_nan,
        )

    def merged(self, other: "Route") -> "Route":
        """Both paths. A steep but bounded one through attention's scores gives way to any other."""
        own, others = (_counts(a.kind, b.kind) for a, b in ((self, other), (other, self)))
        return Route(
            self.gain2 * own + other.gain2 * others,
            self.last_gain2 * own + other.last_gain2 * others,
            self.rise_cap2 * own + other.rise_cap2 * others,
            self.fall_cap2 * own + other.fall_cap2 * others,
            np.minimum(self.limit, other.limit),
            np.minimum(self.kind, other.kind),
            self.hides_nan and other.hides_nan,
        )


def _counts(kind: AnyArray, beside: AnyArray) -> AnyArray:
    counts: AnyArray = (kind != Kind.SCORES) | (beside >= Kind.SCORES)
    return counts


def uniform(value: float) -> AnyArray:
    return np.full((1, 1, 1, 1, 1), value, np.int8 if isinstance(value, Kind) else np.float32)
