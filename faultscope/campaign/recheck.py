"""Whether the functions that resume a run are the ones that began it.

A results file has only their names, which an edited notebook cell shares with its former self. So a few
stored trials are run again.
"""

from collections.abc import Iterator

from faultscope.campaign.records import StoredTrial, Target
from faultscope.campaign.spec import Spec
from faultscope.campaign.store.store import Store, first_trial_id
from faultscope.campaign.workers.local import Pool
from faultscope.campaign.workers.worker import CampaignWorker
from faultscope.container import Model
from faultscope.errors import OutputError, option
from faultscope.faults import Fault
from faultscope.functions import UserFunction
from faultscope.trials.striking import striking

_N_TRIALS = 8


def some_trials(store: Store, target: Target) -> list[StoredTrial]:
    count, first = store.count(target), first_trial_id(target)
    numbers = sorted({count * index // _N_TRIALS for index in range(_N_TRIALS) if count})
    return [trial for number in numbers if (trial := store.trial(first + number))]


def require_same_faults(
    store: Store, target: Target, model: Model, seed: int, function: UserFunction
) -> None:
    with striking(model, function) as strike:
        for trial in some_trials(store, target):
            assert trial.place.site is not None
            if (
                strike(trial.place.site, [seed, trial.trial_id - first_trial_id(target)]).bits.tolist()
                != trial.bits
            ):
                raise OutputError(
                    f"{store.path} can't be resumed: the fault model {function.name} now flips other bits in "
                    f"trial {trial.trial_id}. It has changed, or doesn't draw from the generator that it is "
                    f"given. Name a new results file, or pass {option('force')} to start this one again."
                )


def changed_functions(trials: list[StoredTrial], spec: Spec, pool: Pool) -> Iterator[str]:
    """The user's metrics and defences that now answer differently."""
    faults = [trial.running_fault or Fault.of(trial.bits) for trial in trials]
    again = pool.submit(CampaignWorker.measure, faults).result()
    pairs = [pair for pair in zip(trials, again.results, strict=True) if pair[0].kind == again.kind]
    for name in spec.functions.metrics:
        if any(stored.metrics.get(name) != now.metrics.get(name) for stored, now in pairs):
            yield f"metric {name}"
    for name in spec.functions.defences:
        if any((name in stored.alarms) != now.alarms[name] for stored, now in pairs):
            yield f"defence {name}"
