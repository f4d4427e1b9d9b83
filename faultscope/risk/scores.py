"""The predicted probability of a hard failure for any bit of a model, worked out one tensor at a time."""

from collections.abc import Iterator, Mapping
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

from faultscope.bitmap import BitGroup, BitMap
from faultscope.container import Model, Tensor
from faultscope.engine.activations import Activations, Values, capture
from faultscope.engine.client import Engine
from faultscope.llamacpp.codec import can_decode
from faultscope.quants import BitClass, Number
from faultscope.risk.body import FEATURES, BodyRisk
from faultscope.risk.changes import Indices
from faultscope.risk.coefficients import Coefficients, Examples, load_coefficients
from faultscope.risk.head import HeadRisk
from faultscope.risk.routes import Routes

# Groups that aren't scored bit by bit get the mean of this many of their bits. The head is far larger.
_SAMPLE, _HEAD_SAMPLE = 64, 8192
_HEAD_CLASSES = (BitClass.SCALE_EXPONENT, BitClass.SCALE_SIGN)


def probability(scores: Values) -> Values:
    """From log-odds. They are infinite where the answer is computed, not fitted."""
    with np.errstate(over="ignore"):
        probabilities: Values = 1 / (1 + np.exp(-scores))
    return probabilities


class _TensorRisk:
    def __init__(
        self, model: Model, tensor: Tensor, seen: Activations, routes: Routes, weights: Values
    ) -> None:
        self.tensor, self._weights = tensor, weights
        self._blocks = model.read_blocks(tensor)
        self._body = BodyRisk(tensor, list(routes.sheets(tensor)))
        self.head = HeadRisk(tensor, seen.head) if tensor is model.head and seen.head else None
        self._scales: dict[tuple[tuple[int, ...], BitClass], dict[int, Values]] = {}

    def _places(self, bits: Indices) -> tuple[Indices, Indices]:
        return np.divmod(bits - 8 * self.tensor.byte_offset, 8 * self.tensor.type.layout.n_bytes)

    def features(self, bits: Indices) -> Values:
        with np.errstate(all="ignore"):
            return self._body.of_bits(self._blocks, *self._places(bits))

    def scores(self, bits: Indices) -> Values:
        features = self.features(bits)
        scores = np.where(features[0], self._weights @ features, -np.inf).astype(np.float32)
        if self.head:
            with np.errstate(all="ignore"):
                scores[self.head.of_bits(self._blocks, *self._places(bits))] = np.inf
        return scores

    def of_group(self, group: BitGroup) -> Values:
        bits = self.tensor.type.layout.bits
        return np.stack(
            [self._of_scale(bits[p].number, group.bit_class)[p] for p in group.run.positions], 1
        ).ravel()

    def _of_scale(self, scale: Number, bit_class: BitClass) -> dict[int, Values]:
        if (scale.positions, bit_class) not in self._scales:
            positions = [p for p in scale.positions if self.tensor.type.layout.bits[p].bit_class is bit_class]
            with np.errstate(all="ignore"):
                scores = self._body.of_scale(self._blocks, scale, positions, self._weights)
                if self.head:
                    scores[self.head.of_scale(self._blocks, scale, positions)] = np.inf
            self._scales[scale.positions, bit_class] = dict(zip(positions, scores, strict=True))
        return self._scales[scale.positions, bit_class]


class RiskMap:
    """Predictions for one model and probe. It keeps one tensor's workings, so ask in the file's order."""

    def __init__(self, model: Model, seen: Activations, coefficients: Coefficients) -> None:
        self.model, self.coefficients = model, coefficients
        self._seen, self._routes = seen, Routes(model, seen)
        self._weights = np.array([coefficients.weights[name] for name in FEATURES], np.float32)
        self._current: _TensorRisk | None = None

    @property
    def doubling(self) -> float:
        """What twice the move in the activations adds to the log-odds."""
        return float(np.log(2) * abs(self._weights[1] + self._weights[2]))

    def probabilities(self, group: BitGroup) -> Values | float:
        """For each bit of a group in order, or one number for all of them."""
        scores = probability(self.group_scores(group))
        return scores if len(scores) == group.run.size else float(scores.mean())

    def group_scores(self, group: BitGroup) -> Values:
        """Log-odds of every bit where most of the risk lies, and elsewhere of a fixed sample."""
        risk = self._of(group.tensor)
        if risk is None:
            return np.full(1, -np.inf, np.float32)
        if group.bit_class is BitClass.SCALE_EXPONENT or (risk.head and group.bit_class in _HEAD_CLASSES):
            return risk.of_group(group)
        run, n_sampled = group.run, _HEAD_SAMPLE if risk.head else _SAMPLE
        chosen = np.arange(min(run.size, n_sampled))
        if run.size > n_sampled:
            # Steps of the golden ratio spread evenly, and fall in step with no row length.
            chosen = ((chosen + 1) * (5**0.5 - 1) / 2 % 1 * run.size).astype(np.int64)
        blocks, which = np.divmod(chosen, len(run.positions))
        return risk.scores(run.origin + blocks * run.period + np.array(run.positions)[which])

    def of_bits(self, bits: ArrayLike) -> Values:
        """Each address's own probability. Bits outside the weights are not predicted, and get 0."""
        addresses = np.asarray(bits, np.int64)
        scores = np.full(len(addresses), -np.inf, np.float32)
        for risk, chosen in self._by_tensor(addresses):
            scores[chosen] = risk.scores(addresses[chosen])
        return probability(scores)

    def features(self, bits: ArrayLike) -> Values:
        """A column for each address, all zero where the fitted model has no say: in the head, or unread."""
        addresses = np.asarray(bits, np.int64)
        features = np.zeros((len(FEATURES), len(addresses)), np.float32)
        for risk, chosen in self._by_tensor(addresses):
            if not risk.head:
                features[:, chosen] = risk.features(addresses[chosen])
        return features

    def examples(self, name: str, hard_by_bit: Mapping[int, bool]) -> Examples:
        features = self.features(list(hard_by_bit))
        read = features[0] > 0
        return Examples(name, features[:, read], np.array(list(hard_by_bit.values()), bool)[read])

    @cached_property
    def _bitmap(self) -> BitMap:
        return BitMap(self.model)

    def _by_tensor(self, addresses: Indices) -> Iterator[tuple[_TensorRisk, NDArray[np.intp]]]:
        order = np.argsort(addresses)
        ordered = addresses[order]
        for region in self._bitmap.regions:
            first, last = np.searchsorted(ordered, (8 * region.start, 8 * region.end))
            if first < last and region.kind == "tensor" and (risk := self._of(region.tensor)):
                yield risk, order[first:last]

    def _of(self, tensor: Tensor | None) -> _TensorRisk | None:
        if tensor is None or not can_decode(tensor.type):
            return None
        if self._current is None or self._current.tensor.name != tensor.name:
            own = self.model.by_name[tensor.name]
            self._current = _TensorRisk(self.model, own, self._seen, self._routes, self._weights)
        return self._current


def score_bits(engine: Engine, *, coefficients: Coefficients | None = None) -> RiskMap:
    """Watch one clean pass. The map no longer needs the engine."""
    return RiskMap(engine.model, engine.call(capture), coefficients or load_coefficients())
