"""Running the probe in a watched context, where faults strike and defences correct on the way.

Any intervention can be run so. One that strikes a lone value is computed only from where it strikes.
"""

import contextlib
from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np

from faultscope.base.arrays import Floats
from faultscope.base.errors import InputError
from faultscope.engine.defence import Defence
from faultscope.engine.metrics.logits import Reference, TokenScores
from faultscope.engine.resident import Resident
from faultscope.engine.running.sequence import Logits, Openings, StruckSequence
from faultscope.engine.running.sites import find_sites
from faultscope.engine.running.splits import Splits
from faultscope.engine.running.striker import Striker, probe_striker, striker_on
from faultscope.engine.running.trial import StruckScores, measurement
from faultscope.engine.types import Measurement, Method
from faultscope.faults import Intervention
from faultscope.faults.running import ValueFault

# Of a pass, on average, when a fault in a lone value skips the nodes before it.
_PASSES_SKIPPED = 0.25


def struck_windows(resident: Resident, fault: Intervention) -> Sequence[int]:
    return range(len(resident.windows)) if fault.window is None else [fault.window]


def measure(resident: Resident, fault: Intervention, defence: Defence | None = None) -> Measurement:
    """Score a fault. A `defence` acts in the struck windows, for the fault and its baseline alike."""
    require_in_probe(resident, fault)
    windows = struck_windows(resident, fault)
    others = [window.reference.clean for index, window in enumerate(resident.windows) if index not in windows]
    if isinstance(fault, ValueFault):
        scores, method = _from_the_fault(_splits(resident, defence), fault)
        return measurement(resident, fault, [scores], method, others)
    # These are made before the fault is written in. With upsets, the baseline is split where they are.
    unsplit = {} if fault.upsets else dict(enumerate(defended_references(resident, defence)))
    with _striker_with(resident, fault) as striker:
        struck = [
            _decoded(striker, resident.windows[index].tokens, fault, defence, unsplit.get(index))
            for index in windows
        ]
    return measurement(resident, fault, struck, "full_pass", others)


def logits(
    resident: Resident, fault: Intervention, struck: bool = True, defence: Defence | None = None
) -> list[Logits]:
    """Each window's logits with a fault. Unless `struck` they are clean, but split where its upsets are."""
    require_in_probe(resident, fault)
    every = [reference.logits for reference in defended_references(resident, defence)]
    if isinstance(fault, ValueFault) and defence is None:
        every[fault.window] = _splits(resident, None).logits(fault, struck=struck)
    elif fault.upsets or struck:
        with _striker_with(resident, fault) as striker:
            for index in struck_windows(resident, fault):
                sequence = StruckSequence(striker, fault.upsets, struck=struck, defence=defence)
                every[index] = sequence.feed(resident.windows[index].tokens)
    return every


@contextlib.contextmanager
def _striker_with(resident: Resident, fault: Intervention) -> Iterator[Striker]:
    """A striker for the probe, on a model that has the fault's part in the file."""
    with (
        resident.with_fault(fault.in_file) as loaded,
        striker_on(resident, loaded, resident.probe.tokens) as striker,
    ):
        yield striker


def require_in_probe(resident: Resident, fault: Intervention) -> None:
    if fault.item is not None:
        raise InputError("A fault in an item of a task set gives an answer, but no logits of the probe.")
    if fault.window is None:
        return
    if not 0 <= fault.window < len(resident.windows):
        raise InputError(f"The probe has windows 0 to {len(resident.windows) - 1:,}, not {fault.window:,}.")
    find_sites(resident).check(fault, resident.probe.tokens)


@cache
def defended_references(resident: Resident, defence: Defence | None) -> list[Reference]:
    """The clean model's windows with a defence on, which defended faults are judged against."""
    if defence is None:
        return [window.reference for window in resident.windows]
    references = []
    for window in resident.windows:
        own = StruckSequence(probe_striker(resident), defence=defence).feed(window.tokens)
        unharmed = np.array_equal(own, window.reference.logits)
        references.append(window.reference if unharmed else Reference(own, window.tokens[1:]))
    return references


def _splits(resident: Resident, defence: Defence | None) -> Splits:
    # Nodes are skipped by the reasoning that replay has proven on this model's graph.
    resident.count_saving(_PASSES_SKIPPED)
    return _kept_splits(resident, defence, resident.replays)


@cache
def _kept_splits(resident: Resident, defence: Defence | None, skips: bool) -> Splits:
    return Splits(probe_striker(resident), resident.tokens(), defence, skips=skips)


def _decoded(
    striker: Striker,
    tokens: Sequence[int],
    fault: Intervention,
    defence: Defence | None,
    clean: Reference | None,
) -> StruckScores:
    """Decode a whole window with the fault, and first its baseline if that is not given."""
    openings: Openings | None = None
    if clean is None:
        openings = {}
        baseline = StruckSequence(striker, fault.upsets, struck=False, defence=defence, openings=openings)
        clean = Reference(baseline.feed(tokens), tokens[1:])
    sequence = StruckSequence(striker, fault.upsets, defence=defence, openings=openings)
    step = min((upset.step for upset in fault.upsets), default=0)
    later = clean.rows(step).score(sequence.feed(tokens)[step:])
    return StruckScores(
        _joined(clean.clean.nll[:step], later, np.zeros(0)), clean.clean.nll, sequence.strikes
    )


def _from_the_fault(splits: Splits, fault: ValueFault) -> tuple[StruckScores, Method]:
    before, suffix = splits.prefix(fault.window, fault.step).nll, splits.suffix(fault.window, fault.step)
    run, reference = splits.run(fault, suffix), suffix.reference
    n_rows, after = len(run.logits), reference.clean.nll
    scored = _joined(before, reference.rows(0, n_rows).score(run.logits), after[n_rows:])
    return StruckScores(scored, np.concatenate([before, after]), [run.strike]), run.method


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
