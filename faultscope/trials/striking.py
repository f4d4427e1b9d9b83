"""From a site to the bits that flip, by a built-in fault model or by a user's function."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from faultscope.base.errors import InputError
from faultscope.base.functions import UserFunction
from faultscope.faults import NO_FAULT, Fault, FaultModel
from faultscope.faults.models import MAX_FAULT_BITS
from faultscope.faults.rows import ValueRow
from faultscope.faults.running import ValueFault
from faultscope.layout.container import Model
from faultscope.layout.model_file import ModelFile
from faultscope.trials.process import SideProcess, opened_once

FaultFunction = Callable[[ModelFile, int, np.random.Generator], Any]
FaultAtSite = Callable[[int, Sequence[int]], Fault]
"""From a site, and a seed for whatever else is random, to the fault."""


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


def strike_each(strike: FaultAtSite, sites: Fault, seed: Sequence[int]) -> Fault:
    """The fault that a fault model makes of several sites at once."""
    parts, n_bits = [NO_FAULT.bits], 0
    for index, site in enumerate(sites.bits.tolist()):
        parts.append(strike(site, [*seed, index]).bits)
        if (n_bits := n_bits + len(parts[-1])) > MAX_FAULT_BITS:
            raise InputError(
                f"At {len(sites):,} sites this fault model flips over {MAX_FAULT_BITS:,} bits, which is the "
                "limit for one fault."
            )
    return Fault.of(np.concatenate(parts))


def strike_row(process: SideProcess, function: UserFunction, fault: ValueFault, row: ValueRow) -> Fault:
    """The bits of a token's values that a user's fault model flips."""
    return function.sent(lambda sent: process.run(_strike_row, sent, fault, row, blaming=function))


def _strike(model: Model, function: UserFunction, site: int, seed: Sequence[int]) -> Fault:
    convert = partial(fault_from, "A fault model", 8 * model.n_bytes)
    return function.call(opened_once(model), site, np.random.default_rng(seed), convert=convert)


def _strike_row(_model: Model, function: UserFunction, fault: ValueFault, row: ValueRow) -> Fault:
    # A row is short, so a fault model often reaches past its ends. The built-in ones stop there too.
    convert = partial(fault_from, "A fault model", 8 * len(row.data), clipped=True)
    rng = np.random.default_rng(fault.seed)
    return function.call(ModelFile(row.as_model()), row.site_of(fault), rng, convert=convert)


def fault_from(who: str, n_bits: int, answer: Any, *, clipped: bool = False) -> Fault:
    """Check the addresses that a user's function returned. If `clipped`, those outside are dropped."""
    expected = f"{who} returns a list of up to {MAX_FAULT_BITS:,} bit addresses, from 0 to {n_bits - 1:,}."
    try:
        bits = np.atleast_1d(list(answer) if isinstance(answer, set | frozenset | Iterator) else answer)
    except Exception as error:
        raise TypeError(f"{expected} Reading it raised {error!r}.") from None
    if bits.ndim > 1 or bits.size > MAX_FAULT_BITS or (bits.size and bits.dtype.kind not in "iu"):
        raise TypeError(expected)
    inside = bits[(bits >= 0) & (bits < n_bits)] if bits.size else bits
    if len(inside) < len(bits) and not clipped:
        raise TypeError(expected)
    return Fault.of(inside)
