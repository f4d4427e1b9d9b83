"""Whether the user's functions still give what a results file holds.

An edited function keeps its name. So if their digest is not the stored one, every stored result is worked out
again, and the run goes on only if none differs. With the same digest a few are, since a function can also
depend on what no digest covers, such as a file that it reads.
"""

from collections.abc import Iterator, Sequence
from typing import NoReturn, TypeVar

from faultscope.base.errors import OutputError, option
from faultscope.base.progress import Progress
from faultscope.campaign.run.campaign import Campaign
from faultscope.campaign.run.model_run import ModelRun
from faultscope.campaign.run.workers.worker import CampaignWorker
from faultscope.campaign.store.evidence import LoneFlip, PoolPass, Scouting
from faultscope.campaign.store.records import RunInfo, StoredTrial
from faultscope.campaign.store.store import first_trial_id
from faultscope.faults import Fault
from faultscope.trials.defences import UserDefence
from faultscope.trials.striking import striking

T = TypeVar("T")

_N_SAMPLED = 8
_BATCH_TRIALS = 16


def require_same_functions(campaign: Campaign, before: RunInfo) -> None:
    """Raise OutputError unless all stored results hold for the campaign's functions."""
    edited = before.functions_sha256 != campaign.info.functions_sha256
    # A file of version 2 has no digest, and must go on even where its results can't be worked out again.
    must_prove = edited and before.functions_sha256 is not None
    campaign.each_model(lambda run: _recheck(run, everything=edited, must_prove=must_prove))
    for target in campaign.store.targets():
        if must_prove and target.error and campaign.store.count(target):
            raise OutputError(
                f"{campaign.store.path} can't be resumed: its functions may have changed, and the trials of "
                f"{target.name} can't be run again to tell. {target.error}"
            )


def _recheck(run: ModelRun, *, everything: bool, must_prove: bool) -> None:
    salvaged = run.store.spare_trials.get(run.facts.sha256, {})
    trials, flips = [*run.store.trials(run.target), *salvaged.values()], list(_flips_with_alarms(run))
    if not everything:
        trials, flips = _sampled(trials), _sampled(flips)
    _require_same_faults(run, trials)
    _require_same_readings(run, trials, must_prove=must_prove)
    _require_same_alarms(run, trials, flips)


def _sampled(items: list[T]) -> list[T]:
    return items[:: len(items) // _N_SAMPLED + 1]


def _batches(run: ModelRun, items: Sequence[T]) -> Iterator[list[Sequence[T]]]:
    """A batch for each worker at a time, with progress."""
    batches = [items[first : first + _BATCH_TRIALS] for first in range(0, len(items), _BATCH_TRIALS)]
    with Progress(f"Checking the functions on {run.target.name}", "trial") as progress:
        step = run.pool.size()
        for first in range(0, len(batches), step):
            progress.show(first * _BATCH_TRIALS, len(items))
            yield batches[first : first + step]


def _flips_with_alarms(run: ModelRun) -> Iterator[LoneFlip]:
    """The hard failures that a census or a screen found, on which the defences were scored too."""
    survey = run.store.survey(run.target)
    if survey and survey.census:
        yield from survey.census.failures
    for record in run.store.steps(run.target):
        if isinstance(record, PoolPass | Scouting) and record.flip and record.flip.alarms:
            yield record.flip


def _require_same_faults(run: ModelRun, trials: list[StoredTrial]) -> None:
    function = run.supplied.fault_model
    if function is None:
        return
    with striking(run.model, function) as strike:
        for trial in trials:
            assert trial.place.site is not None
            number = trial.trial_id - first_trial_id(run.target)
            if strike(trial.place.site, [run.spec.seed, number]).bits.tolist() != trial.bits:
                _refuse(
                    run, f"the fault model {function.name} now flips other bits in trial {trial.trial_id}"
                )


def _require_same_readings(run: ModelRun, trials: list[StoredTrial], *, must_prove: bool) -> None:
    names = run.spec.functions.metrics
    if not names:
        return
    for batches in _batches(run, trials):
        faults = ([trial.running_fault or Fault.of(trial.bits) for trial in batch] for batch in batches)
        tasks = [run.pool.submit(CampaignWorker.measure, each) for each in faults]
        for batch, again in zip(batches, (task.result() for task in tasks), strict=True):
            for trial, now in zip(batch, again.results, strict=True):
                changed = [name for name in names if trial.metrics.get(name) != now.metrics.get(name)]
                if changed and trial.kind == again.kind:
                    _refuse(
                        run, f"the metric {changed[0]} now gives other readings in trial {trial.trial_id}"
                    )
                if changed and must_prove:
                    _refuse(run, f"another kind of processor can't confirm the metric {changed[0]}")


def _require_same_alarms(run: ModelRun, trials: list[StoredTrial], flips: list[LoneFlip]) -> None:
    own = [defence for defence in run.supplied.defences if isinstance(defence, UserDefence)]
    costs = {defence.function.name: defence.overhead_bytes for defence in own}
    if not costs:
        return
    for clean in run.store.calibrations(run.target).values():
        for name, cost in costs.items():
            if clean.defence_bytes[name] != cost:
                _refuse(run, f"the defence {name} now has other overhead_bytes")
    stored = [(Fault.of(trial.bits), set(trial.alarms)) for trial in trials]
    stored += [(Fault.of([flip.site]), set(filter(flip.alarms.get, flip.alarms))) for flip in flips]
    for batches in _batches(run, stored):
        tasks = [run.pool.submit(CampaignWorker.alarms, [fault for fault, _ in batch]) for batch in batches]
        for batch, task in zip(batches, tasks, strict=True):
            for (_, fired), now in zip(batch, task.result(), strict=True):
                for name in costs:
                    if now[name] != (name in fired):
                        _refuse(run, f"the defence {name} now gives another verdict on a stored fault")


def _refuse(run: ModelRun, reason: str) -> NoReturn:
    raise OutputError(
        f"{run.store.path} can't be resumed: {reason}. The function has changed, or doesn't answer alike "
        f"each time. Name a new results file, or pass {option('force')} to start this one again."
    )
