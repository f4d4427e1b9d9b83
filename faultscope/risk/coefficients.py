"""The fitted part of a prediction: a logistic model over physical features, above a floor."""

from collections.abc import Sequence
from importlib import resources
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from faultscope.base.errors import FormatError, InputError
from faultscope.base.files import StrPath, read_text
from faultscope.engine.head import Values
from faultscope.layout.quants import BitClass
from faultscope.risk.body import FEATURES

FORMAT_VERSION = 2
MIN_TRIALS = 20
_FEATURES_BY_VERSION = {1: FEATURES[:7], 2: FEATURES}
# What the physics alone suggests: the odds are even when the stream moves by its own size, and an overflow
# ruins. A fit is pulled gently toward it, which decides the features that a campaign happens to lack.
_PRIOR = {"log_move_next": 1.0, "log_move_last": 1.0, "overflows": 4.0, "overflow_hidden": -3.0}
_PULL = 0.3
# The floor's fit starts from half a failure in this many harmless-looking flips.
_PRIOR_TRIALS = 2000
_PRIOR_FLOOR = 0.5 / _PRIOR_TRIALS
# Only an exponent can take a weight out of its block's range. Other bits fail too rarely for single trials
# to fit a floor for them.
_OTHER_BITS_FLOOR_SHARE = 1e-3
_EXPONENTS = (BitClass.SCALE_EXPONENT, BitClass.FLOAT_EXPONENT)


class Coefficients(msgspec.Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    weights: dict[str, Annotated[float, msgspec.Meta(ge=-1e6, le=1e6)]]
    floor: Annotated[float, msgspec.Meta(gt=0, lt=1)] = _PRIOR_FLOOR
    """The least probability of a flip in an exponent that is read. Version 1 has none, and takes this."""
    trials: int
    hard_failures: int
    fitted_on: list[str]

    def vector(self) -> Values:
        """The weights in the order of FEATURES. Features that are newer than the fit count for nothing."""
        return np.array([self.weights.get(name, 0.0) for name in FEATURES], np.float32)

    @property
    def doubling(self) -> float:
        """The most that twice the move in the activations adds to the log-odds."""
        moves = (weight for name, weight in self.weights.items() if name.startswith("log_"))
        return float(np.log(2) * abs(sum(moves)))


class _CoefficientsVersion(msgspec.Struct):
    format_version: int = 1


def load_coefficients(path: StrPath | None = None) -> Coefficients:
    """A user's own fit, or the one that ships."""
    shipped = resources.files("faultscope.risk") / "coefficients.json"
    text = shipped.read_text() if path is None else read_text(path)
    try:
        version = msgspec.json.decode(text, type=_CoefficientsVersion).format_version
        if version not in _FEATURES_BY_VERSION:
            raise FormatError(f"{path} is of format version {version}. Upgrade faultscope to read it.")
        found = msgspec.json.decode(text, type=Coefficients)
    except (msgspec.DecodeError, RecursionError) as error:
        why = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise FormatError(f"{path} holds no risk coefficients: {why}. Make them with `fit-risk`.") from error
    if set(found.weights) != set(_FEATURES_BY_VERSION[version]):
        raise FormatError(f"{path} must hold exactly the weights {', '.join(_FEATURES_BY_VERSION[version])}.")
    return msgspec.structs.replace(found, format_version=version)


def floor_share(bit_class: BitClass | None) -> float:
    """How much of the fitted floor a bit of this class has."""
    return 1.0 if bit_class in _EXPONENTS else _OTHER_BITS_FLOOR_SHARE


def probability(log_odds: NDArray[np.floating[Any]], floor: Values | float) -> Values:
    """Turn log-odds into probabilities. +inf is a computed failure, and -inf a bit that is never read."""
    with np.errstate(over="ignore"):
        fitted = 1 / (1 + np.exp(-log_odds))
    probabilities: Values = (fitted + floor * (1 - fitted)) * (log_odds > -np.inf)
    return probabilities


class Examples(NamedTuple):
    """One model's measured flips: an address, a column of features and an outcome for each."""

    name: str
    bits: NDArray[np.int64]
    features: Values
    floor_shares: Values
    hard: NDArray[np.bool_]

    def predicted(self, coefficients: Coefficients) -> Values:
        return probability(coefficients.vector() @ self.features, coefficients.floor * self.floor_shares)


def fit(examples: Sequence[Examples]) -> Coefficients:
    """Fit coefficients to measured flips.

    Maximum likelihood. Trials need no population weights, since strata depend only on the features.
    """
    from scipy.optimize import minimize
    from scipy.special import expit

    features = np.hstack([np.empty((len(FEATURES), 0)), *(each.features for each in examples)])
    floor_shares = np.concatenate([np.empty(0), *(each.floor_shares for each in examples)])
    hard = np.concatenate([np.empty(0, bool), *(each.hard for each in examples)])
    if min(hard.sum(), (~hard).sum()) < MIN_TRIALS:
        raise InputError(
            f"A fit needs {MIN_TRIALS} hard failures and {MIN_TRIALS} other single flips outside the head, "
            f"and there are {hard.sum():,} and {(~hard).sum():,}. Run more trials of scale_exponent bits."
        )
    prior = np.array([_PRIOR.get(name, 0.0) for name in FEATURES])

    def loss(guess: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        """The loss for the weights, followed by the floor's logarithm."""
        away, floor = guess[:-1] - prior, np.exp(guess[-1])
        log_odds, floors = guess[:-1] @ features, floor * floor_shares
        fitted = expit(log_odds)
        failing = fitted + floors * (1 - fitted)
        value = np.where(hard, -np.log(failing), np.logaddexp(0, log_odds) - np.log1p(-floors)).sum()
        by_log_odds = np.where(hard, -(1 - floors) * fitted * (1 - fitted) / failing, fitted)
        by_floor = np.where(hard, -floors * (1 - fitted) / failing, floors / (1 - floors)).sum()
        value += _PULL * away @ away / 2 + _PRIOR_TRIALS * floor - guess[-1] / 2
        return value, np.r_[features @ by_log_odds + _PULL * away, by_floor + _PRIOR_TRIALS * floor - 0.5]

    # A larger move is never safer, however one family's moves happen to be correlated.
    bounds = [(0 if name.startswith("log_") else None, None) for name in FEATURES]
    start = np.r_[prior, np.log(_PRIOR_FLOOR)]
    *weights, log_floor = minimize(loss, start, jac=True, bounds=[*bounds, (-20, -1)]).x.tolist()
    return Coefficients(
        weights={name: round(weight, 3) for name, weight in zip(FEATURES, weights, strict=True)},
        floor=float(f"{np.exp(log_floor):.2g}"),
        trials=len(hard),
        hard_failures=int(hard.sum()),
        fitted_on=list(dict.fromkeys(each.name for each in examples)),
    )
