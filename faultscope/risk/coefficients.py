"""The fitted part of a prediction: a logistic model over physical features."""

from collections.abc import Sequence
from importlib import resources
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from faultscope.engine.activations import Values
from faultscope.errors import FormatError, InputError
from faultscope.files import StrPath, read_text
from faultscope.risk.body import FEATURES

FORMAT_VERSION = 1
MIN_TRIALS = 20
# What the physics alone suggests: the odds are even when the stream moves by its own size, and an overflow
# ruins. A fit is pulled gently toward it, which decides the features that a campaign happens to lack.
_PRIOR = np.array([0.0, 1.0, 1.0, 0.0, 0.0, 4.0, -3.0])
_PULL = 0.3


class Coefficients(msgspec.Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    weights: dict[str, float]
    trials: int
    hard_failures: int
    fitted_on: list[str]


def load_coefficients(path: StrPath | None = None) -> Coefficients:
    """A user's own fit, or the one that ships."""
    shipped = resources.files("faultscope.risk") / "coefficients.json"
    try:
        found = msgspec.json.decode(
            shipped.read_text() if path is None else read_text(path), type=Coefficients
        )
    except msgspec.DecodeError as error:
        raise FormatError(
            f"{path} holds no risk coefficients: {error}. Make them with `fit-risk`."
        ) from error
    if found.format_version != FORMAT_VERSION:
        raise FormatError(
            f"{path} is of format version {found.format_version}. Upgrade faultscope to read it."
        )
    if set(found.weights) != set(FEATURES):
        raise FormatError(f"{path} must hold exactly the weights {', '.join(FEATURES)}.")
    return found


class Examples(NamedTuple):
    """One model's measured flips: a column of features, and an outcome, for each."""

    name: str
    features: Values
    hard: NDArray[np.bool_]


def fit(examples: Sequence[Examples]) -> Coefficients:
    """Maximum likelihood. Trials need no population weights, since strata depend only on the features."""
    from scipy.optimize import minimize
    from scipy.special import expit

    features = np.hstack([np.empty((len(FEATURES), 0)), *(each.features for each in examples)])
    hard = np.concatenate([np.empty(0, bool), *(each.hard for each in examples)])
    if min(hard.sum(), (~hard).sum()) < MIN_TRIALS:
        raise InputError(
            f"A fit needs {MIN_TRIALS} hard failures and {MIN_TRIALS} other single flips outside the head, "
            f"and there are {hard.sum():,} and {(~hard).sum():,}. Run more trials of --only scale_exponent."
        )

    def loss(weights: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        scores, away = weights @ features, weights - _PRIOR
        value = (np.logaddexp(0, scores) - hard * scores).sum() + _PULL * away @ away / 2
        return value, features @ (expit(scores) - hard) + _PULL * away

    # A larger move is never safer, however one family's two moves happen to be correlated.
    bounds = [(0 if name.startswith("log_move") else None, None) for name in FEATURES]
    weights = np.round(minimize(loss, _PRIOR, jac=True, bounds=bounds).x, 3).tolist()
    fitted_on = list(dict.fromkeys(each.name for each in examples))
    named = dict(zip(FEATURES, weights, strict=True))
    return Coefficients(weights=named, trials=len(hard), hard_failures=int(hard.sum()), fitted_on=fitted_on)
