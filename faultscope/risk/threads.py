"""Spreading numpy's work over threads. Results come in order, so none depends on how many there are."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from faultscope.engine import Probe
from faultscope.layout.container import Model, Tensor
from faultscope.llamacpp.machine import usable_cores
from faultscope.llamacpp.settings import Settings

T = TypeVar("T")
R = TypeVar("R")

# More would mostly wait for the interpreter.
_MOST_THREADS = 16
# So many threads are quicker by their number to this power.
_GAIN_BY_THREADS = 0.55
# Weights times tokens, on one core.
_PRODUCTS_PER_S = 4e9


def scoring_threads(model: Model, settings: Settings) -> int:
    """Beside a GPU the cores are idle, whatever a worker's share of them. A small model needs only one."""
    threads = usable_cores() if settings.gpu_layers else settings.threads or usable_cores()
    return min(threads, _MOST_THREADS) if model.is_large else 1


def expected_scoring_s(model: Model, probe: Probe, settings: Settings) -> float:
    """About how long it takes to score every scale of a model."""
    n_products = sum(tensor.n_weights for tensor in model.tensors) * probe.tokens * probe.windows
    return n_products / _PRODUCTS_PER_S / float(scoring_threads(model, settings) ** _GAIN_BY_THREADS)


def in_threads(work: Callable[[T], R], items: Iterable[T], threads: int) -> Iterator[R]:
    if threads == 1:
        yield from map(work, items)
        return
    with ThreadPoolExecutor(threads) as pool:
        yield from pool.map(work, items)


def tensorwise(
    work: Callable[[T], Iterable[R]],
    items: Iterable[T],
    tensor_of: Callable[[T], Tensor | None],
    threads: int,
) -> Iterator[R]:
    """All that `work` makes of the items. Neighbours that belong to one tensor stay on one thread."""
    batches = (list(own) for _, own in itertools.groupby(items, tensor_of))
    for results in in_threads(
        lambda batch: [each for item in batch for each in work(item)], batches, threads
    ):
        yield from results
