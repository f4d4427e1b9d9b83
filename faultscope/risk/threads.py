"""Spreading numpy's work over threads. Results come in order, so none depends on how many there are."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from faultscope.base.system import system
from faultscope.engine import Probe
from faultscope.layout.container import Model, Tensor
from faultscope.llamacpp.machine import usable_cores
from faultscope.llamacpp.settings import Settings

T = TypeVar("T")
R = TypeVar("R")

# More would mostly wait for the interpreter.
_MOST_THREADS = 16
# What a thread holds for each weight of the tensor that it scores.
_BYTES_A_WEIGHT = 3
# So many threads are quicker by their number to this power.
_GAIN_BY_THREADS = 0.55
# Weights times tokens, on one core.
_PRODUCTS_PER_S = 4e9
_TENSOR_S = 0.01


def scoring_threads(model: Model, settings: Settings) -> int:
    """Beside a GPU the cores are idle, whatever a worker's share of them. A small model needs only one."""
    if not model.is_large:
        return 1
    threads = usable_cores() if settings.gpu_layers else settings.threads or usable_cores()
    # One tensor may hold all of a layer's experts.
    largest = max(tensor.n_weights for tensor in model.tensors)
    in_memory = system.free_memory_bytes() // (_BYTES_A_WEIGHT * largest)
    return max(min(threads, in_memory, _MOST_THREADS), 1)


def expected_scoring_s(model: Model, probe: Probe, settings: Settings) -> float:
    """About how long it takes to score every scale of a model."""
    n_products = model.n_weights * probe.tokens * probe.windows
    threaded_s = n_products / _PRODUCTS_PER_S / float(scoring_threads(model, settings) ** _GAIN_BY_THREADS)
    return threaded_s + _TENSOR_S * len(model.tensors)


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
    results = in_threads(lambda batch: [each for item in batch for each in work(item)], batches, threads)
    yield from itertools.chain.from_iterable(results)
