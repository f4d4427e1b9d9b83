"""Which of a checkpoint's values a GGUF's tensor holds, found by content.

A converter transposes, splits, stacks and reorders, each architecture in its own way. All of that leaves
every row of the file's matrix a row of some source, so rows are matched and no architecture needs a table.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

from faultscope.base.arrays import Singles
from faultscope.compare.sample import BF16_ERROR, read_weights, rounding_limit, rounding_noise
from faultscope.layout.bitmap import layer_of
from faultscope.layout.container import Model, Tensor
from faultscope.layout.quants import type_by_name
from faultscope.zoo.weights import StoredTensor, widened

EXACT = type_by_name("F32")
"""The type that a checkpoint's values count as."""

_SAMPLE_ROWS = 32
_SEARCHED_COLUMNS = 256
_SEARCHED_ROWS = 128
# A tensor that is this near to a source comes from it, however it was changed.
_NEAR = 0.3
# F16 keeps fewer digits of anything smaller than 2**-14.
_LEAST_FLOAT_ERROR = 2.0**-24
# Rows of smaller weights may round to anything.
_DEAD_WEIGHT = 2.0**-14


@dataclass(frozen=True, eq=False)
class Origin:
    """The rows of some sources, one after another, then picked and shifted."""

    sources: tuple[StoredTensor, ...]
    transposed: bool = False
    order: NDArray[np.intp] | None = None
    """None takes every row in its place. In a vector, it orders the values."""
    shift: float = 0.0
    """What the converter added: 1 where a checkpoint stores a norm's weights less 1."""

    def rows(self, row_length: int, picked: NDArray[np.intp] | slice = slice(None)) -> Singles:
        return self._taken(self._pool(row_length), picked)

    def bands(self, tensor: Tensor, n_rows: int) -> Iterator[Singles]:
        """All of a tensor's rows, that many at a time."""
        pool = self._pool(tensor.shape[0])
        return (self._taken(pool, slice(first, first + n_rows)) for first in range(0, tensor.n_rows, n_rows))

    def _pool(self, row_length: int) -> NDArray[Any]:
        parts = [_rows_of(source, self.transposed, row_length) for source in self.sources]
        if len({part.dtype for part in parts}) > 1:
            parts = [widened(part) for part in parts]
        return np.concatenate(parts) if parts[1:] else parts[0]

    def _taken(self, pool: NDArray[Any], picked: NDArray[np.intp] | slice) -> Singles:
        if self.order is None:
            stored = pool[picked]
        else:
            stored = pool[self.order[picked]] if len(pool) > 1 else pool[:, self.order]
        values = widened(stored)
        return values + np.float32(self.shift) if self.shift else values

    @property
    def arrangement(self) -> tuple[object, ...]:
        """Equal for origins that differ only in their layer."""
        names = tuple(source.name_in(None) for source in self.sources)
        return names, self.transposed, None if self.order is None else self.order.tobytes(), self.shift


def _rows_of(source: StoredTensor, transposed: bool, row_length: int) -> NDArray[Any]:
    values = source.mapped()
    return (values.swapaxes(-1, -2) if transposed else values).reshape(-1, row_length)


def kind_of(tensor: Tensor) -> str:
    """A name that the same tensor of every layer shares."""
    return tensor.name.removeprefix(f"blk.{layer_of(tensor.name)}.")


def floats_match(stored: Singles, source: Singles) -> NDArray[np.bool_]:
    """Where a float is the source's, after a pass through F16 or BF16 at worst."""
    with np.errstate(all="ignore"):
        near = np.abs(stored - source) <= BF16_ERROR * np.abs(source) + _LEAST_FLOAT_ERROR
    return np.asarray(near | (stored == source))


def mean_gap(ours: Singles, theirs: Singles) -> float:
    """The mean of the rows' relative distances: about 1.4 for unrelated rows, and 1 against zeros."""
    with np.errstate(all="ignore"):
        sizes = np.maximum(np.linalg.norm(ours, axis=1), np.linalg.norm(theirs, axis=1))
        gaps = np.linalg.norm(ours - theirs, axis=1) / np.maximum(sizes, _DEAD_WEIGHT * ours.shape[1] ** 0.5)
    return float(np.nan_to_num(gaps, nan=1, posinf=1).mean())


class RowSample(NamedTuple):
    picked: NDArray[np.intp]
    values: Singles


def sample_rows(model: Model, tensor: Tensor) -> RowSample:
    """Some of a tensor's rows. They are drawn at random, since a stride can fall in step with heads."""
    n_rows, length = tensor.n_rows, tensor.shape[0]
    picked = np.sort(np.random.default_rng(0).choice(n_rows, min(_SAMPLE_ROWS, n_rows), replace=False))
    rows = [read_weights(model, tensor, row * length, length) for row in picked.tolist()]
    return RowSample(picked, np.stack(rows))


class OriginFinder:
    """It tries what served for the same tensor of earlier layers, then what names suggest, then searches."""

    def __init__(self, model: Model, sources: Mapping[str, StoredTensor]) -> None:
        self._model, self._sources = model, sources
        self._known: dict[str, list[Origin]] = defaultdict(list)
        self._bias_orders: dict[str, NDArray[np.intp]] = {}
        self.named: dict[str, list[StoredTensor]] = defaultdict(list)
        """By a GGUF's name for a tensor, the sources that gguf-py gives that name."""
        architectures = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
        if (architecture := architectures.get(model.architecture or "")) in gguf.MODEL_TENSORS:
            names = gguf.get_tensor_name_map(architecture, model.hyperparameter("block_count") or 0)
            for source in sources.values():
                plain = source.name.replace("language_model.", "")
                if name := names.get_name(plain, try_suffixes=(".weight", ".bias")):
                    self.named[name].append(source)

    def find(self, tensor: Tensor, sample: RowSample) -> Origin | None:
        """The origin that fits best, if any is near. Ask for a matrix before its bias."""
        if tensor.n_rows == 1:
            return self._find_vector(tensor, sample.values[0])
        origin = self._find_matrix(tensor, *sample)
        if origin and origin.order is not None:
            self._bias_orders[tensor.name.removesuffix("weight") + "bias"] = origin.order
        return origin

    def _find_vector(self, tensor: Tensor, values: Singles) -> Origin | None:
        named = [each for each in self.named.get(tensor.name, ()) if np.prod(each.shape) == len(values)]
        guesses = [Origin((source,), shift=shift) for source in named for shift in (0.0, 1.0, -1.0)]
        order = self._bias_orders.get(tensor.name)
        if order is not None and len(order) == len(values) > order.max():
            guesses += [Origin((source,), order=order) for source in named]
        others = [each for each in self._sources.values() if each.shape == values.shape]
        others.sort(key=lambda each: each.layer != layer_of(tensor.name))
        for origin in (*guesses, *(Origin((each,), shift=shift) for each in others for shift in (0.0, 1.0))):
            if floats_match(values, origin.rows(len(values))[0]).all():
                return origin
        return min(guesses, key=lambda each: mean_gap(values[None], each.rows(len(values))), default=None)

    def _find_matrix(self, tensor: Tensor, picked: NDArray[np.intp], sample: Singles) -> Origin | None:
        types = tensor.type, EXACT
        best, least = None, 1.0
        for origin in self._guesses(tensor):
            gap = mean_gap(sample, origin.rows(tensor.shape[0], picked))
            if gap <= rounding_noise(types):
                return origin
            if gap < least:
                best, least = origin, gap
        if least <= _NEAR:
            return best
        for pool in self._pools(tensor):
            if found := self._search(tensor, pool, sample, min(rounding_limit(types), least / 2)):
                self._known[kind_of(tensor)].append(found)
                return found
        return best

    def _guesses(self, tensor: Tensor) -> Iterator[Origin]:
        layer = layer_of(tensor.name)
        for source in self.named.get(tensor.name, ()):
            for transposed in (False, True):
                if _fits(source, transposed, tensor) and np.prod(source.shape) == tensor.n_weights:
                    yield Origin((source,), transposed)
            if layer is None and source.shape[1:] == tensor.shape[:1] and source.shape[0] > tensor.n_rows:
                # A converter may drop the rows that only pad a vocabulary.
                yield Origin((source,), order=np.arange(tensor.n_rows))
        for origin in self._known[kind_of(tensor)]:
            moved = [self._sources.get(source.name_in(layer)) for source in origin.sources]
            if [each and each.shape for each in moved] == [each.shape for each in origin.sources]:
                yield replace(origin, sources=tuple(filter(None, moved)))

    def _pools(self, tensor: Tensor) -> Iterator[Origin]:
        """The sources of its name, then all of its layer, then those of its name in each other layer."""
        layer = layer_of(tensor.name)
        groups = [self.named.get(tensor.name, []), [s for s in self._sources.values() if s.layer == layer]]
        if layer is not None:
            usual = [*groups[0], *(s for known in self._known[kind_of(tensor)] for s in known.sources)]
            names = dict.fromkeys(source.name_in(None) for source in usual)
            elsewhere = defaultdict(list)
            for source in self._sources.values():
                if source.layer != layer and source.name_in(None) in names:
                    elsewhere[source.layer].append(source)
            groups += elsewhere.values()
        for group in groups:
            for transposed in (False, True):
                if fitting := tuple(source for source in group if _fits(source, transposed, tensor)):
                    yield Origin(fitting, transposed)

    def _search(self, tensor: Tensor, pool: Origin, sample: Singles, limit: float) -> Origin | None:
        """Give each row the pool's nearest, judged by their first columns."""
        length = tensor.shape[0]
        starts = [_rows_of(source, pool.transposed, length)[:, :_SEARCHED_COLUMNS] for source in pool.sources]
        rows = _NearestRows(np.concatenate([*map(widened, starts)]))
        sample = sample[:, :_SEARCHED_COLUMNS]
        if mean_gap(sample, rows.pool[rows.nearest(sample)]) > limit:
            return None
        runs = []
        for first in range(0, tensor.n_rows, _SEARCHED_ROWS):
            n_weights = min(_SEARCHED_ROWS, tensor.n_rows - first) * length
            values = read_weights(self._model, tensor, first * length, n_weights).reshape(-1, length)
            runs.append(rows.matches(values[:, :_SEARCHED_COLUMNS], rounding_noise((tensor.type, EXACT))))
        return _narrowed(pool, [len(start) for start in starts], np.concatenate(runs))


def _fits(source: StoredTensor, transposed: bool, tensor: Tensor) -> bool:
    """Whether its rows, or equal parts of them, are as long as the tensor's."""
    return len(source.shape) > 1 and source.shape[-2 if transposed else -1] % tensor.shape[0] == 0


class _NearestRows:
    def __init__(self, pool: Singles) -> None:
        self.pool = pool
        self._half_squares = np.einsum("ij,ij->i", pool, pool) / 2

    def nearest(self, rows: Singles) -> NDArray[np.intp]:
        with np.errstate(all="ignore"):
            return np.asarray(np.argmax(rows @ self.pool.T - self._half_squares, axis=1))

    def matches(self, rows: Singles, noise: float) -> NDArray[np.intp]:
        """Rows mostly follow one another, which spares the search for all but the largest."""
        sizes = np.abs(rows).max(axis=1)
        anchor = int(sizes.argmax())
        first = self.nearest(rows[anchor : anchor + 1]) - anchor
        following = np.clip(first + np.arange(len(rows)), 0, len(self.pool) - 1)
        # A dead row rounds to zeros and is as near to any other dead one, so only its neighbours place it.
        dead = np.maximum(sizes, np.abs(self.pool[following]).max(axis=1)) <= _DEAD_WEIGHT
        if dead.all() or mean_gap(rows[~dead], self.pool[following[~dead]]) <= noise:
            return np.asarray(following, np.intp)
        return np.where(dead, following, self.nearest(rows))


def _narrowed(pool: Origin, n_rows: Sequence[int], order: NDArray[np.intp]) -> Origin:
    """Without the sources that gave no row."""
    owners = np.repeat(np.arange(len(n_rows)), n_rows)
    used = np.unique(owners[order])
    kept = np.flatnonzero(np.isin(owners, used))
    order = np.searchsorted(kept, order)
    in_place = np.array_equal(order, np.arange(len(kept)))
    return Origin(tuple(pool.sources[index] for index in used), pool.transposed, None if in_place else order)
