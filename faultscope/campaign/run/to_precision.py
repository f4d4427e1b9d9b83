"""One model's run to a precision: the survey, and then step after step, each stored as it ends."""

from collections.abc import Callable

import numpy as np

from faultscope.base.progress import Progress
from faultscope.campaign.analysis.findings import Findings
from faultscope.campaign.analysis.schedule import RunTrials, next_step
from faultscope.campaign.analysis.stored import read_findings, read_survey, trials_of
from faultscope.campaign.run.flips import effect_of, try_alone
from faultscope.campaign.run.forecast import Forecast, forecast_passes
from faultscope.campaign.run.model_run import ModelRun
from faultscope.campaign.run.steps import Steps
from faultscope.campaign.run.survey import survey_model
from faultscope.campaign.store.evidence import KINDS, SURVEY, Abandonment, Effect, Goal, LoneFlip, Record
from faultscope.faults import Fault
from faultscope.stats.estimate import Ints


class _PassProgress(Progress):
    """It is told how many single trials are done, and shows passes of all kinds."""

    def __init__(self, run: ModelRun, findings: Findings, n_expected: int) -> None:
        super().__init__(run.target.name, "pass")
        self._findings, self._n_expected, self._budget = findings, n_expected, run.spec.budget

    def show(self, done: int, total: int) -> None:
        n_passes = self._findings.n_passes - self._findings.n_trials + done
        super().show(n_passes, min(max(self._n_expected, n_passes + n_passes // 10), self._budget))


class _WorkerPasses:
    def __init__(self, run: ModelRun) -> None:
        self._pool, self._address = run.pool, run.store.design(run.target).addresses()

    def sites(self, places: Ints) -> Ints:
        return np.array([self._address(place) for place in places.tolist()], np.int64)

    def together(self, sites: Ints) -> Callable[[], Effect]:
        return self._pool.submit(effect_of, Fault.of(sites)).result

    def alone(self, site: int) -> Callable[[], LoneFlip]:
        task = self._pool.submit(try_alone, [site])
        return lambda: task.result()[0]


def forecast(run: ModelRun) -> Forecast:
    """The model is surveyed and its design frozen, unless they are stored already."""
    spec = run.spec
    assert spec.precision
    # A salvaged file may have its design and not its survey.
    if not run.designed or read_survey(run.store, run.target) is None:
        design, survey = survey_model(run.model, spec, run.pool, run.supplied.coefficients)
        run.store.add_evidence(run.target, SURVEY, [survey])
        if not run.designed:
            run.freeze(design)
    cells = run.store.cells(run.target)
    return forecast_passes(cells, precision=spec.precision, max_passes=spec.budget, seed=spec.seed)


def gather_evidence(run: ModelRun) -> None:
    if not run.designed:
        run.start_calibrating()
    spec, n_expected = run.spec, sum(forecast(run))
    findings = read_findings(run.store, run.target, run.table())
    assert findings and spec.precision
    steps = Steps(list(findings.cells), spec.seed, _WorkerPasses(run))
    with _PassProgress(run, findings, n_expected) as progress:
        while step := next_step(findings, spec.precision, spec.budget):
            progress.show(findings.n_trials, findings.goal)
            if isinstance(step, RunTrials):
                # All at once, since workers idle at the end of each call, and its first batches are small.
                run.run_trials(limit=step.limit, progress=progress)
                findings.set_trials(trials_of(run.table()))
                continue
            records: list[Record]
            if isinstance(step, Goal | Abandonment):
                records = [step]
            else:
                # A resumed run must first show that its engine is the one that it began with.
                run.calibration()
                records = steps.carry_out(step)
            run.store.add_evidence(run.target, KINDS[type(records[0])], records)
            for record in records:
                findings.add(record)
