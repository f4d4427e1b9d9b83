"""The predicted probability of a hard failure for any bit of a model, worked out one tensor at a time."""

import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from faultscope.base.arrays import Ints
from faultscope.base.progress import waiting
from faultscope.engine.client import Engine
from faultscope.engine.head import Values
from faultscope.layout.bitmap import BitGroup, BitMap
from faultscope.layout.container import Model, Tensor
from faultscope.layout.quants import BitClass, GgmlType, Number
from faultscope.llamacpp.codec import can_decode
from faultscope.risk.body import FEATURES, BodyRisk
from faultscope.risk.coefficients import Coefficients, Examples, floor_share, load_coefficients, probability
from faultscope.risk.head import HeadRisk
from faultscope.risk.route import Kind
from faultscope.risk.survey import Survey, survey
from faultscope.risk.threads import expected_scoring_s

# Bits that aren't scored one by one get the mean of this many of their kind. The head is far larger.
_SAMPLE, _HEAD_SAMPLE = 64, 8192
# After a rough survey, the bits where most of the risk lies are sampled too, this many of each kind.
_ROUGH_SAMPLE = 256
# Of the time that scoring takes.
_SURVEY_SHARE = 0.2
_HEAD_CLASSES = (BitClass.SCALE_EXPONENT, BitClass.SCALE_SIGN)
# The log-odds of a flip in the head that is computed to be harmless. Only an unread bit has -inf.
_HARMLESS = -60.0


class Scores(NamedTuple):
    """The log-odds of a group's bits: of each in order, or of a sample."""

    log_odds: Values
    floor: float
    sampled: bool = False
    share: float = 1.0
    """The share of the group that a sample stands for. The rest is never read."""

    def mean(self, shift: float = 0.0) -> float:
        """The group's mean probability, with the log-odds shifted."""
        # Most bits are at the floor, and leaving them out saves most of the time.
        doubtful = self.log_odds[self.log_odds > -40]
        n_at_floor = np.count_nonzero(self.log_odds > -np.inf) - len(doubtful)
        total = probability(doubtful + shift, self.floor).sum(dtype=np.float64) + self.floor * n_at_floor
        return float(self.share * total / len(self.log_odds))


_UNREAD = Scores(np.full(1, -np.inf, np.float32), 0.0, sampled=True)


class _TensorRisk:
    def __init__(self, model: Model, tensor: Tensor, seen: Survey, coefficients: Coefficients) -> None:
        self.tensor, self._floor, self._weights = tensor, coefficients.floor, coefficients.vector()
        self._blocks, self._sheets = model.read_blocks(tensor), seen.sheets.get(tensor.name, [])
        self._body = BodyRisk(tensor, self._sheets)
        self.head = HeadRisk(tensor, seen.head) if tensor is model.head and seen.head else None
        self._rough = seen.rough and tensor.n_blocks > _ROUGH_SAMPLE
        self._scales: dict[tuple[tuple[int, ...], BitClass], dict[int, Values]] = {}

    def places(self, bits: Ints) -> tuple[Ints, Ints]:
        """The block of each address, and its position there."""
        return np.divmod(bits - 8 * self.tensor.byte_offset, 8 * self.tensor.type.layout.n_bytes)

    def floor_shares(self, positions: Ints) -> Values:
        """Each position's share of the floor. The head is computed, so its exponents get no extra."""
        bits = self.tensor.type.layout.bits
        return np.array(
            [floor_share(None if self.head else bits[p].bit_class) for p in positions], np.float32
        )

    def features(self, indices: Ints, positions: Ints) -> Values:
        with np.errstate(all="ignore"):
            return self._body.of_bits(self._blocks, indices, positions)

    def log_odds(self, indices: Ints, positions: Ints) -> Values:
        features = self.features(indices, positions)
        log_odds: Values = np.where(features[0], self._weights @ features, np.float32(-np.inf))
        if self.head:
            with np.errstate(all="ignore"):
                return _with_head(log_odds, self.head.of_bits(self._blocks, indices, positions))
        return log_odds

    def of_group(self, group: BitGroup) -> Scores:
        run, bits = group.run, self.tensor.type.layout.bits
        floor = self._floor * float(self.floor_shares(np.array(run.positions[:1]))[0])
        if self._rough or not self._is_risky(group.bit_class):
            positions, log_odds, share = self._sample
            in_group = np.zeros(run.period, bool)
            in_group[list(run.positions)] = True
            return Scores(log_odds[in_group[positions]], floor, sampled=True, share=share)
        whole = np.stack([self._of_scale(bits[p].number, group.bit_class)[p] for p in run.positions], 1)
        block, position = divmod(run.address(0) - run.origin, run.period)
        first = block * len(run.positions) + run.positions.index(position)
        return Scores(whole.ravel()[first : first + run.size], floor)

    def is_roughly_scored(self, bit_class: BitClass) -> bool:
        return self._is_risky(bit_class) and self._rough

    def _is_risky(self, bit_class: BitClass) -> bool:
        return bit_class in _HEAD_CLASSES if self.head else bit_class is BitClass.SCALE_EXPONENT

    def _of_scale(self, scale: Number, bit_class: BitClass) -> dict[int, Values]:
        if (scale.positions, bit_class) not in self._scales:
            positions = [p for p in scale.positions if self.tensor.type.layout.bits[p].bit_class is bit_class]
            with np.errstate(all="ignore"):
                log_odds = self._body.of_scale(self._blocks, scale, positions, self._weights)
                if self.head:
                    log_odds = _with_head(log_odds, self.head.of_scale(self._blocks, scale, positions))
            self._scales[scale.positions, bit_class] = dict(zip(positions, log_odds, strict=True))
        return self._scales[scale.positions, bit_class]

    @cached_property
    def _sample(self) -> tuple[Ints, Values, float]:
        """Positions, the log-odds of their flips in blocks that are read, and the share of such blocks."""
        spans = [(0, len(self._blocks))] if self.head else [(s.first_block, s.n_blocks) for s in self._sheets]
        firsts, lengths = np.array(spans).T
        ends, n_read = np.cumsum(lengths), int(lengths.sum())
        counts = np.minimum(
            _samples_by_position(self.tensor.type, _HEAD_SAMPLE if self.head else _SAMPLE), n_read
        )
        risky = [self._is_risky(bit.bit_class) for bit in self.tensor.type.layout.bits]
        counts[risky] = np.maximum(counts[risky], min(_ROUGH_SAMPLE, n_read)) if self._rough else 0
        positions = np.repeat(np.arange(len(counts)), counts)
        places = np.arange(len(positions))
        # Steps of the golden ratio spread evenly, and fall in step with no row length.
        spread = ((places + 1) * (5**0.5 - 1) / 2 % 1 * n_read).astype(np.int64)
        places = np.where(counts[positions] == n_read, places % n_read, spread)
        indices = places + (firsts + lengths - ends)[np.searchsorted(ends, places, "right")]
        return positions, self.log_odds(indices, positions), n_read / len(self._blocks)


def _with_head(log_odds: Values, hard: NDArray[np.bool_]) -> Values:
    return np.where(hard, np.float32(np.inf), np.maximum(log_odds, np.float32(_HARMLESS)))


@cache
def _samples_by_position(ggml_type: GgmlType, n_of_a_kind: int) -> Ints:
    kinds = [(bit.bit_class, bit.field, bit.rank) for bit in ggml_type.layout.bits]
    n_alike = Counter(kinds)
    return np.array([-(-n_of_a_kind // n_alike[kind]) for kind in kinds])


class RiskMap:
    """Predictions for one model and probe.

    For each thread it keeps one tensor's workings, so ask in the file's order, or through `tensorwise`.
    """

    def __init__(self, model: Model, seen: Survey, coefficients: Coefficients) -> None:
        self.model, self.coefficients, self._seen = model, coefficients, seen
        self.threads = seen.threads
        self._kept = threading.local()

    @property
    def fallback_tensors(self) -> list[str]:
        """Those of which some weights are read by a way that is not traced."""
        sheets = self._seen.sheets
        untraced = {name for name in sheets if any(Kind.FALLBACK in sheet.kind for sheet in sheets[name])}
        return [name for name in self.model.by_name if name in untraced]

    @property
    def unread_tensors(self) -> list[str]:
        return [tensor.name for tensor in self.model.tensors if not self._is_read(tensor)]

    def probabilities(self, group: BitGroup) -> Values | float:
        """The probability for each bit of a group in order, or one number for all of them.

        After a rough survey, those of a sample may stand in for each bit's.
        """
        scores, risk = self.group_scores(group), self._of(group.tensor)
        if risk and risk.is_roughly_scored(group.bit_class):
            n_unread = round(len(scores.log_odds) * (1 / scores.share - 1))
            return np.pad(probability(scores.log_odds, scores.floor), (0, n_unread))
        return scores.mean() if scores.sampled else probability(scores.log_odds, scores.floor)

    def group_scores(self, group: BitGroup) -> Scores:
        """Score a group: every bit where most of the risk lies, and elsewhere a fixed sample."""
        risk = self._of(group.tensor)
        return risk.of_group(group) if risk else _UNREAD

    def of_bits(self, bits: ArrayLike) -> Values:
        """Each address's own probability. Bits outside the weights are not predicted, and get 0."""
        addresses = np.asarray(bits, np.int64)
        probabilities = np.zeros(len(addresses), np.float32)
        for risk, chosen in self._by_tensor(addresses):
            indices, positions = risk.places(addresses[chosen])
            floors = self.coefficients.floor * risk.floor_shares(positions)
            probabilities[chosen] = probability(risk.log_odds(indices, positions), floors)
        return probabilities

    def examples(self, name: str, hard_by_bit: Mapping[int, bool]) -> Examples:
        """Measured flips, less those where the fitted model has no say: in the head, or unread."""
        addresses = np.array(list(hard_by_bit), np.int64)
        features = np.zeros((len(FEATURES), len(addresses)), np.float32)
        floor_shares = np.zeros(len(addresses), np.float32)
        for risk, chosen in self._by_tensor(addresses):
            if not risk.head:
                indices, positions = risk.places(addresses[chosen])
                features[:, chosen] = risk.features(indices, positions)
                floor_shares[chosen] = risk.floor_shares(positions)
        read, hard = features[0] > 0, np.array(list(hard_by_bit.values()), bool)
        return Examples(name, addresses[read], features[:, read], floor_shares[read], hard[read])

    @cached_property
    def _bitmap(self) -> BitMap:
        return BitMap(self.model)

    def _by_tensor(self, addresses: Ints) -> Iterator[tuple[_TensorRisk, NDArray[np.intp]]]:
        order = np.argsort(addresses)
        ordered = addresses[order]
        for region in self._bitmap.regions:
            first, last = np.searchsorted(ordered, (8 * region.start, 8 * region.end))
            if first < last and region.kind == "tensor" and (risk := self._of(region.tensor)):
                yield risk, order[first:last]

    def _is_read(self, tensor: Tensor) -> bool:
        head = self.model.head if self._seen.head else None
        return tensor.name in self._seen.sheets or bool(
            head and head.name == tensor.name and can_decode(head.type)
        )

    def _of(self, tensor: Tensor | None) -> _TensorRisk | None:
        if tensor is None or not self._is_read(tensor):
            return None
        current: _TensorRisk | None = getattr(self._kept, "risk", None)
        if current is None or current.tensor.name != tensor.name:
            own = self.model.by_name[tensor.name]
            self._kept.risk = current = _TensorRisk(self.model, own, self._seen, self.coefficients)
        return current


def score_bits(engine: Engine, *, coefficients: Coefficients | None = None) -> RiskMap:
    """Watch one clean pass. The map no longer needs the engine."""
    reading_s = _SURVEY_SHARE * expected_scoring_s(engine.model, engine.probe, engine.settings)
    with waiting("watching a pass", engine.baseline.pass_s + reading_s):
        seen = engine.call(survey)
    return RiskMap(engine.model, seen, coefficients or load_coefficients())
