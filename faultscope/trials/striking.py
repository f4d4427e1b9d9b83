"""From a site to the bits that flip, by a built-in fault model or by a user's function."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from faultscope.base.functions import UserFunction
from faultscope.faults import Fault, FaultModel
from faultscope.faults.models import MAX_FAULT_BITS
from faultscope.layout.container import Model
from faultscope.layout.model_file import ModelFile
from faultscope.trials.process import SideProcess

FaultFunction = Callable[[ModelFile, int, np.random.Generator], Any]
FaultAtSite = Callable[[int, Sequence[int]], Fault]
"""From a site, and a seed for whatever else is random, to the fault."""

_opened = cache(ModelFile)


@contextlib.contextmanager
def striking(model: Model, fault_model: FaultModel | UserFunction) -> Iterator[FaultAtSite]:
    if isinstance(fault_model, UserFunction):
        with SideProcess(model) as process:
            yield lambda site, seed: fault_model.sent(
                lambda function: process.run(_strike, function, site, seed, blaming=fault_model)
            )
    elif fault_model.kind == "flip":
        # Making a generator would take longer than all the rest of drawing a trial.
        yield lambda site, _seed: Fault.of_bit(site)
    else:
        yield lambda site, seed: fault_model.strike(model, site, rng=np.random.default_rng(seed))


def _strike(model: Model, function: UserFunction, site: int, seed: Sequence[int]) -> Fault:
    return function.call(
        _opened(model), site, np.random.default_rng(seed), convert=partial(_fault, 8 * model.n_bytes)
    )


def _fault(n_bits: int, answer: Any) -> Fault:
    expected = (
        f"A fault model returns a list of up to {MAX_FAULT_BITS:,} bit addresses, from 0 to {n_bits - 1:,}."
    )
    try:
        bits = np.atleast_1d(list(answer) if isinstance(answer, set | frozenset | Iterator) else answer)
    except Exception as error:
        raise TypeError(f"{expected} Reading it raised {error!r}.") from None
    if bits.ndim > 1 or bits.size > MAX_FAULT_BITS:
        raise TypeError(expected)
    if bits.size and (bits.dtype.kind not in "iu" or bits.min() < 0 or bits.max() >= n_bits):
        raise TypeError(expected)
    return Fault.of(bits)
