"""Steps that move weights without changing them: transposing a matrix, and permuting its rows."""

import numpy as np

from faultscope.base.arrays import Indices, Singles
from faultscope.compare.conversions.ends import Ends, ends_of, squared_distances
from faultscope.compare.conversions.records import Permuted, Transposed
from faultscope.compare.layout import same_shape
from faultscope.compare.records import Which
from faultscope.compare.sample import (
    GROUP,
    TensorPair,
    read_weights,
    relative_gap,
    rounding_noise,
    same_origin,
)
from faultscope.compare.values import PIECE_WEIGHTS, Samples
from faultscope.layout.bitmap import role_of
from faultscope.layout.container import Model, Tensor

_CORNER = 8
_FIRST_ROWS, _PROBED_ROWS = 3, 48
# Moving even one row in a hundred leaves a larger relative error than this; most fine-tunes don't.
_LEAST_MOVED_GAP = 0.1


def transposed(pair: TensorPair) -> Transposed | None:
    """Recognize a transposed matrix, also one that is stored under the other file's shape."""
    a, ours, b, theirs = pair
    if len(ours.shape) < 2 or min(ours.shape[:2]) < 2 or ours.n_weights != theirs.n_weights:
        return None
    width, height = ours.shape[:2]
    if same_shape(ours, theirs):
        row_lengths = {(width, height), (height, width)}
    elif theirs.shape[:2] == (height, width):
        row_lengths = {(width, height)}
    else:
        return None
    size, noise = min(_CORNER, width, height), rounding_noise(pair.types)
    for ours_length, theirs_length in row_lengths:
        left, right = _corner(a, ours, ours_length, size), _corner(b, theirs, theirs_length, size)
        symmetric = relative_gap(left, left.T) <= noise
        if relative_gap(left, right.T) <= noise and not symmetric:
            return Transposed(ours.name)
    return None


def _corner(model: Model, tensor: Tensor, row_length: int, size: int) -> Singles:
    return read_weights(model, tensor, 0, size * row_length).reshape(size, row_length)[:, :size]


def permuted(pair: TensorPair, samples: Samples) -> Permuted | None:
    """Recognize reordered rows, by looking for some of each file's among all those of the other."""
    if pair.ours.n_rows == 1:
        return _permuted_vector(pair)
    if pair.ours.shape[0] < GROUP or not relative_gap(*samples) > _LEAST_MOVED_GAP:
        return None
    n_rows = pair.ours.n_rows
    ours, theirs = ends_of(pair, n_rows)
    rows = np.random.default_rng(0).choice(n_rows, min(n_rows, _PROBED_ROWS), replace=False)
    # Most tensors that get here hold other weights, which a few rows show at less cost.
    if _find_rows(pair, rows[:_FIRST_ROWS], theirs, ours) is None:
        return None
    in_a = _find_rows(pair, rows, theirs, ours)
    # Without the second search, a file that repeats some rows and drops others would pass.
    in_b = _find_rows(pair, rows, ours, theirs)
    if in_a is None or in_b is None or np.array_equal(in_a, rows):
        return None
    head_rows = _head_rows(pair.a, pair.ours) or _head_rows(pair.b, pair.theirs)
    if not head_rows or not np.array_equal(in_a // head_rows, rows // head_rows):
        return Permuted(pair.ours.name)
    # Row 2j of an interleaved head is row j of the plain one, and row 2j + 1 is row j of its second half.
    place = rows % head_rows
    plain_rows = rows - place + place // 2 + place % 2 * (head_rows // 2)
    interleaved: Which | None = None
    if np.array_equal(in_a, plain_rows):
        interleaved = "b"
    elif np.array_equal(in_b, plain_rows):
        interleaved = "a"
    return Permuted(pair.ours.name, within_heads=True, interleaved=interleaved)


def _permuted_vector(pair: TensorPair) -> Permuted | None:
    """Recognize a reordered vector. Vectors aren't quantized, so the values must be exactly the same."""
    n_weights = pair.ours.n_weights
    if not GROUP <= n_weights <= PIECE_WEIGHTS:
        return None
    ours, theirs = (
        read_weights(pair.a, pair.ours, 0, n_weights),
        read_weights(pair.b, pair.theirs, 0, n_weights),
    )
    return Permuted(pair.ours.name) if np.array_equal(np.sort(ours), np.sort(theirs)) else None


def _find_rows(pair: TensorPair, rows: Indices, here: Ends, there: Ends) -> Indices | None:
    """The nearest row `there` to each of these, if all are roundings of the same weights."""
    wanted = here.at(rows)
    found, nearest = rows.copy(), np.zeros_like(wanted)
    least = np.full(len(rows), np.inf, np.float32)
    first = 0
    for piece in there.pieces():
        distances = np.fmin(squared_distances(wanted, piece), np.inf)
        best, smallest = distances.argmin(axis=1), distances.min(axis=1)
        closer = smallest < least
        least[closer], nearest[closer] = smallest[closer], piece[best[closer]]
        found[closer] = first + best[closer]
        first += len(piece)
    return found if same_origin(wanted, nearest, pair.types) and _all_near(pair, wanted, nearest) else None


def _all_near(pair: TensorPair, wanted: Singles, nearest: Singles) -> bool:
    """Whether all the rows lie near their matches.

    A row of zeros keeps the order of any other, so the test of order alone would let it stand for one.
    """
    noise = rounding_noise(pair.types)
    return not any(
        relative_gap(ours, theirs) > 2 * noise for ours, theirs in zip(wanted, nearest, strict=True)
    )


def _head_rows(model: Model, tensor: Tensor) -> int | None:
    """How many rows make one head, in a matrix of the attention's inputs."""
    if not role_of(tensor.name).startswith(("attn_q", "attn_k", "attn_v")):
        return None
    width, n_heads = model.hyperparameter("embedding_length"), model.hyperparameter("attention.head_count")
    return model.hyperparameter("attention.key_length") or (width // n_heads if width and n_heads else None)
