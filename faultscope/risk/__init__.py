"""Predicting which flips ruin a model, from one clean pass."""

from faultscope.risk.coefficients import Coefficients, fit, load_coefficients
from faultscope.risk.scores import RiskMap, score_bits

__all__ = ["Coefficients", "RiskMap", "fit", "load_coefficients", "score_bits"]
