"""One model of a results file, read into memory: what reports, comparisons and rows are made from."""

from collections.abc import Iterator

import numpy as np

from faultscope.base.arrays import Ints
from faultscope.base.system import system
from faultscope.campaign.analysis.estimator import read_estimator
from faultscope.campaign.analysis.fault_set import FaultSet
from faultscope.campaign.analysis.results import WorstFault
from faultscope.campaign.analysis.schedule import next_step
from faultscope.campaign.design.populations import population_of
from faultscope.campaign.store.records import Target
from faultscope.campaign.store.store import Store, first_trial_id
from faultscope.campaign.store.table import OUTCOMES, TrialTable
from faultscope.engine import Outcome, saturating_exp
from faultscope.engine.types import COLLAPSE_RATIO

N_WORST = 10


class MeasuredModel:
    """The judged trials and the other evidence of a model whose design is stored."""

    def __init__(self, store: Store, target: Target, collapse_ratio: float) -> None:
        assert target.facts
        self.run, self.target, self.facts = store.path, target, target.facts
        self.estimator = read_estimator(store, target, collapse_ratio)
        self.table, self.faults = self.estimator.table, FaultSet.of(self.estimator)
        self.info, self.spec = store.info(), self.table.spec
        """The spec has only this model's fault model."""
        self.population = population_of(self.spec)
        self.n_bits = self.population.size(self.table.cells, self.facts)
        # A run stops by the usual threshold, whichever one is applied here.
        as_run = self.estimator if collapse_ratio == COLLAPSE_RATIO else read_estimator(store, target)
        self.complete = next_step(as_run) is None
        self.worst = list(_worst(store, target, self.table))
        self.stored_notes = store.read(target, str)


def _worst(store: Store, target: Target, table: TrialTable) -> Iterator[WorstFault]:
    """The largest rises in perplexity, after a few faults that left no number to rank them by."""

    def varied(trials: Ints) -> Ints:
        """Keep each cell's first trial, so that one kind of fault doesn't fill the list."""
        return trials[np.sort(np.unique(table.cell[trials], return_index=True)[1])]

    unranked = varied(np.flatnonzero(table.having(Outcome.NON_FINITE)))
    harmful = np.flatnonzero(table.having(Outcome.COLLAPSED, Outcome.DEGRADED))
    ranked = varied(harmful[np.argsort(-table.log_ppl_ratio[harmful], kind="stable")])
    picked = [*unranked[: max(N_WORST // 3, N_WORST - len(ranked))], *ranked[:N_WORST]][:N_WORST]
    for index in map(int, picked):
        trial = store.trial(first_trial_id(target) + index)
        assert trial
        cell = table.cells[trial.cell]
        yield WorstFault(
            trial_id=trial.trial_id,
            site=trial.place.site,
            n_bits=len(trial.bits),
            tensor=trial.place.tensor,
            bit_class=cell.bit_class,
            rank=cell.rank,
            outcome=OUTCOMES[table.outcome[index]],
            ppl_ratio=None if trial.measured.nll is None else saturating_exp(table.log_ppl_ratio[index]),
            kl_mean=trial.measured.kl_mean,
            command=replay_command(store.path, trial.trial_id),
        )


def replay_command(run: str, trial_id: int) -> str:
    return system.command_line(["faultscope", "inject", "--from", run, "--trial", str(trial_id)])
