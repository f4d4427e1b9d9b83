"""The stages that compute: how far each layer's output, and the logits, lie apart on one input."""

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_softmax

from faultscope.base.errors import InputError
from faultscope.verification.records import LayerError, LogitError
from faultscope.verification.sides import Activations

# Medians are taken over stretches, so that a mistake which only late positions meet is not outvoted.
STRETCH_TOKENS = 32


def layer_errors(
    leader: Activations, follower: Activations, tolerance: float, fed: Activations | None = None
) -> list[LayerError]:
    """Each layer's error, where the follower was fed the leader's activations, or both were fed `fed`."""
    if len(leader.layers) != len(follower.layers):
        raise InputError(
            f"One side computes {len(leader.layers)} layers and the other {len(follower.layers)}, "
            "so they are different models."
        )
    errors = []
    inputs = [np.zeros_like(leader.layers[0]), *(fed or leader).layers]
    for layer, states in enumerate(zip(inputs, leader.layers, follower.layers, strict=False)):
        n_rows = min(map(len, states))
        given, ours, theirs = (state[-n_rows:] for state in states)
        with np.errstate(all="ignore"):
            error = _typical_ratio(ours - theirs, theirs - given)
        errors.append(LayerError(layer=layer, error=error, tolerance=tolerance))
    return errors


def logit_error(leader: Activations, follower: Activations, tolerance: float) -> LogitError:
    """Over the tokens that both vocabularies have, since either may be padded."""
    n_tokens = min(leader.logits.shape[1], follower.logits.shape[1])
    ours, theirs = leader.logits[:, :n_tokens], follower.logits[:, :n_tokens]
    with np.errstate(all="ignore"):
        error = _typical_ratio(_centred(ours - theirs), _centred(theirs))
        ours, theirs = log_softmax(ours, axis=1), log_softmax(theirs, axis=1)
        kl = float(np.mean(np.sum(np.exp(theirs) * (theirs - ours), axis=1, dtype=np.float64)))
    return LogitError(error=error, tolerance=tolerance, kl=max(kl, 0.0))


def _centred(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    centred: NDArray[np.float32] = logits - logits.mean(axis=1, keepdims=True)
    return centred


def _typical_ratio(differences: NDArray[np.float32], scales: NDArray[np.float32]) -> float:
    sizes = np.linalg.norm(differences, axis=1)
    ratios = np.where(sizes == 0, 0, sizes / np.linalg.norm(scales, axis=1))
    stretches = np.array_split(ratios, max(len(ratios) // STRETCH_TOKENS, 1))
    return float(np.max([np.median(stretch) for stretch in stretches]))
