"""Running the probe with a fault that strikes on the way. Each function takes the worker's resident model."""

from functools import cache

import numpy as np

from faultscope.base.errors import InputError
from faultscope.engine.metrics.logits import Floats, Reference, TokenScores
from faultscope.engine.resident import Resident
from faultscope.engine.running.answers import strike_item
from faultscope.engine.running.sequence import Logits, Openings, StruckSequence
from faultscope.engine.running.sites import find_sites
from faultscope.engine.running.splits import Splits
from faultscope.engine.running.striker import Limits, Striker
from faultscope.engine.running.trial import StruckTrial, measurement
from faultscope.engine.types import Measurement
from faultscope.faults.running import (
    ActivationFault,
    CacheFault,
    RunningFault,
    first_step,
    single_faults,
)


@cache
def probe_striker(resident: Resident) -> Striker:
    return Striker(resident, resident.probe.tokens)


@cache
def _splits(resident: Resident, limits: Limits | None) -> Splits:
    windows = [window.tokens for window in resident.windows]
    # Nodes are skipped by the reasoning that replay has proven on this model's graph.
    return Splits(probe_striker(resident), windows, limits, skips=resident.replays)


def measure(resident: Resident, fault: RunningFault, limits: Limits | None = None) -> Measurement:
    """With `limits`, products are clamped in the struck window, for the fault and its baseline alike."""
    if fault.item is not None:
        return strike_item(resident, fault, limits).measured
    trial = _trial(resident, fault, limits)
    others = [
        window.reference.clean for index, window in enumerate(resident.windows) if index != fault.window
    ]
    return measurement(resident, fault, trial, others)


def scores(resident: Resident, fault: RunningFault) -> list[TokenScores | None]:
    every: list[TokenScores | None] = [window.reference.clean for window in resident.windows]
    every[fault.window] = _trial(resident, fault, None).scores
    return every


def logits(resident: Resident, fault: RunningFault, struck: bool = True) -> list[Logits]:
    """Each window's logits. Unless `struck`, they are the fault's baseline: clean, and split where it is."""
    require_in_probe(resident, fault)
    if isinstance(fault, ActivationFault | CacheFault):
        splits, step = _splits(resident, None), first_step(fault)
        prefix, suffix = splits.prefix_logits(fault.window, step), splits.suffix(fault.window, step)
        own = np.concatenate([prefix, suffix.reference.logits])
        if struck:
            changed = splits.run(fault, suffix).logits
            own[step : step + len(changed)] = changed
    else:
        sequence = StruckSequence(probe_striker(resident), single_faults(fault), struck=struck)
        own = sequence.feed(resident.windows[fault.window].tokens)
    return [own if index == fault.window else w.reference.logits for index, w in enumerate(resident.windows)]


def require_in_probe(resident: Resident, fault: RunningFault) -> None:
    if fault.item is not None:
        raise InputError("A fault in an item of a task set gives an answer, but no logits of the probe.")
    if not 0 <= fault.window < len(resident.windows):
        raise InputError(f"The probe has windows 0 to {len(resident.windows) - 1:,}, not {fault.window:,}.")
    for each in single_faults(fault):
        find_sites(resident).check(each, resident.probe.tokens)


def _trial(resident: Resident, fault: RunningFault, limits: Limits | None) -> StruckTrial:
    require_in_probe(resident, fault)
    if isinstance(fault, ActivationFault | CacheFault):
        return _from_the_fault(_splits(resident, limits), fault)
    striker, faults = probe_striker(resident), single_faults(fault)
    tokens = resident.windows[fault.window].tokens
    openings: Openings = {}
    clean = StruckSequence(striker, faults, struck=False, limits=limits, openings=openings).feed(tokens)
    sequence = StruckSequence(striker, faults, limits=limits, openings=openings)
    faulty, step = sequence.feed(tokens), min(map(first_step, faults))
    reference = Reference(clean, tokens[1:])
    later = reference.tail(step).score(faulty[step:])
    scored = _joined(reference.clean.nll[:step], later, np.zeros(0))
    return StruckTrial(scored, reference.clean.nll, sequence.strikes, "full_pass")


def _from_the_fault(splits: Splits, fault: ActivationFault | CacheFault) -> StruckTrial:
    step = first_step(fault)
    before, suffix = splits.prefix(fault.window, step).nll, splits.suffix(fault.window, step)
    run, reference = splits.run(fault, suffix), suffix.reference
    n_rows, after = len(run.logits), reference.clean.nll
    if not n_rows:
        changed: TokenScores | None = reference.clean
    elif n_rows == len(reference.logits):
        changed = reference.score(run.logits)
    else:
        changed = Reference(reference.logits[:n_rows], reference.targets[:n_rows].tolist()).score(run.logits)
    scored = _joined(before, changed, after[n_rows:] if n_rows else after[:0])
    return StruckTrial(scored, np.concatenate([before, after]), [run.strike], run.method)


def _joined(before: Floats, changed: TokenScores | None, after: Floats) -> TokenScores | None:
    """The scores of the rows that a fault changed, between the losses of those that it left alone."""
    if changed is None:
        return None
    margins = (len(before), len(after))
    return changed._replace(
        nll=np.concatenate([before, changed.nll, after]),
        kl=np.pad(changed.kl, margins),
        top_changed=np.pad(changed.top_changed, margins),
    )
