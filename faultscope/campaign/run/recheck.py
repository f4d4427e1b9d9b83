"""Whether the user's functions still give what a results file holds.

An edited function keeps its name. So if their digest is not the stored one, every stored result is worked out
again, and the run goes on only if none differs. With the same digest a few are, since a function can also
depend on what no digest covers, such as a file that it reads.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn, TypeVar

import msgspec

from faultscope.base.errors import OutputError, option
from faultscope.base.progress import Progress
from faultscope.campaign.design.sampler import Draw
from faultscope.campaign.run.campaign import Campaign
from faultscope.campaign.run.model_run import ModelRun
from faultscope.campaign.run.workers.worker import CampaignWorker
from faultscope.campaign.spec import MAX_TRIALS
from faultscope.campaign.store.evidence import LoneFlip, PoolPass, Scouting
from faultscope.campaign.store.records import RunInfo, StoredTrial
from faultscope.campaign.store.store import first_trial_id
from faultscope.faults import Fault, Intervention
from faultscope.faults.running import ValueFault
from faultscope.trials.defences import UserDefence
from faultscope.trials.runner import Result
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
    spare = run.store.spare_trials.get(run.facts.sha256, {}).values()
    salvaged = [trial for trial in spare if trial.trial_id // MAX_TRIALS == run.target.position]
    trials, flips = [*run.store.trials(run.target), *salvaged], list(_flips_with_alarms(run))
    if not everything:
        trials, flips = _sampled(trials), _sampled(flips)
    _require_same_costs(run)
    _require_same_faults(run, trials)
    _require_same_readings(run, trials, must_prove=must_prove)
    _require_same_alarms(run, trials, flips)


def _sampled(items: list[T]) -> list[T]:
    return items[:: len(items) // _N_SAMPLED + 1]


def _again(
    run: ModelRun, task: Callable[..., T], faults: Sequence[Intervention]
) -> Iterator[tuple[slice, T]]:
    """Run a worker's task on batches of faults, one for each worker at a time. Yields their answers."""
    batches = [slice(first, first + _BATCH_TRIALS) for first in range(0, len(faults), _BATCH_TRIALS)]
    with Progress(f"Checking the functions on {run.target.name}", "trial") as progress:
        step = run.pool.size()
        for first in range(0, len(batches), step):
            progress.show(first * _BATCH_TRIALS, len(faults))
            sent = [(batch, run.pool.submit(task, faults[batch])) for batch in batches[first : first + step]]
            yield from ((batch, answer.result()) for batch, answer in sent)


def _flips_with_alarms(run: ModelRun) -> Iterator[LoneFlip]:
    """The hard failures that a census or a screen found, on which the defences were scored too."""
    survey = run.store.survey(run.target)
    if survey and survey.census:
        yield from survey.census.failures
    for record in run.store.steps(run.target):
        if isinstance(record, PoolPass | Scouting) and record.flip and record.flip.alarms:
            yield record.flip


def _require_same_faults(run: ModelRun, trials: list[StoredTrial]) -> None:
    function = run.supplied.function_for(run.spec)
    if function is None or not run.spec.faults.in_file or not trials:
        return
    with contextlib.ExitStack() as stack:
        # A trial of a sweep has no one site, and its number draws them all.
        if run.spec.faults.error_rates:
            drawn = stack.enter_context(run.population.striker(run.model, run.design, run.supplied))
        else:
            strike = stack.enter_context(striking(run.model, function))
        for trial in trials:
            site, number = trial.place.site, trial.trial_id - first_trial_id(run.target)
            if site is None:
                fault = drawn(Draw(trial.cell, 0), number).fault.in_file
            else:
                fault = strike(site, [run.spec.seed, number])
            if fault.bits.tolist() != trial.bits:
                _refuse(
                    run, f"the fault model {function.name} now flips other bits in trial {trial.trial_id}"
                )


def _own_defences(run: ModelRun) -> list[UserDefence]:
    return [defence for defence in run.supplied.defences if isinstance(defence, UserDefence)]


def _as_drawn(trial: StoredTrial) -> Intervention:
    if isinstance(trial.running_fault, ValueFault):
        return msgspec.structs.replace(trial.running_fault, flips=None)
    return trial.fault


def _require_same_readings(run: ModelRun, trials: list[StoredTrial], *, must_prove: bool) -> None:
    """Check all that it takes the engine to work out. In the running model that is everything."""
    functions, in_file = run.spec.functions, run.spec.faults.in_file
    correcting = [defence.name for defence in _own_defences(run) if defence.corrects]
    if not (functions.metrics or correcting) and (
        in_file or not (functions.fault_model or functions.defences)
    ):
        return

    def changes(trial: StoredTrial, now: Result) -> Iterator[tuple[str, str]]:
        if now.shaped and now.shaped != trial.running_fault:
            yield f"the fault model {functions.fault_model}", "flips other bits"
        for purpose, names in (("metric", functions.metrics), ("defence", correcting)):
            for name in names:
                if trial.metrics.get(name) != now.metrics.get(name):
                    yield f"the {purpose} {name}", "gives other readings"
        for name, alarm in now.alarms.items():
            if name in functions.defences and alarm != (name in trial.alarms):
                yield f"the defence {name}", "gives another verdict"

    for batch, again in _again(run, CampaignWorker.measure, list(map(_as_drawn, trials))):
        for trial, now in zip(trials[batch], again.results, strict=True):
            for function, change in changes(trial, now):
                if trial.kind == again.kind:
                    _refuse(run, f"{function} now {change} in trial {trial.trial_id}")
                if must_prove:
                    _refuse(run, f"another kind of processor can't confirm {function}")


def _require_same_costs(run: ModelRun) -> None:
    for clean in run.store.calibrations(run.target).values():
        for defence in _own_defences(run):
            n_bytes = defence.bytes_for(run.model.n_bytes) if defence.defines("alarm") else None
            declared = defence.overhead_bytes, defence.overhead_share
            stored = clean.defence_overheads.get(defence.name, declared)
            if (clean.defence_bytes.get(defence.name), stored) != (n_bytes, declared):
                _refuse(run, f"the defence {defence.name} now has other overhead_bytes, or other methods")


def _require_same_alarms(run: ModelRun, trials: list[StoredTrial], flips: list[LoneFlip]) -> None:
    names = [defence.name for defence in _own_defences(run) if defence.defines("alarm")]
    if not names or not run.spec.faults.in_file:
        return
    stored = [(Fault.of(trial.bits), set(trial.alarms)) for trial in trials]
    stored += [(Fault.of([flip.site]), set(filter(flip.alarms.get, flip.alarms))) for flip in flips]
    for batch, alarms in _again(run, CampaignWorker.alarms, [fault for fault, _ in stored]):
        for (_, fired), now in zip(stored[batch], alarms, strict=True):
            for name in names:
                if now[name] != (name in fired):
                    _refuse(run, f"the defence {name} now gives another verdict on a stored fault")


def _refuse(run: ModelRun, reason: str) -> NoReturn:
    raise OutputError(
        f"{run.store.path} can't be resumed: {reason}. The function has changed, or doesn't answer alike "
        f"each time. Name a new results file, or pass {option('force')} to start this one again."
    )
