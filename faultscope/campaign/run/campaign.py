"""A campaign from its spec to its last trial, one model after another."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import msgspec

from faultscope.base.errors import BuildError, FaultscopeError, FunctionError, OutputError, SourceError
from faultscope.base.progress import Progress, log
from faultscope.campaign.analysis.estimator import Estimator, read_estimator
from faultscope.campaign.analysis.schedule import RunTrials, next_step
from faultscope.campaign.run.forecast import forecast_passes
from faultscope.campaign.run.model_run import ModelRun
from faultscope.campaign.run.resume import settings_for
from faultscope.campaign.run.steps import Steps, WorkerPasses
from faultscope.campaign.run.targets import open_target
from faultscope.campaign.run.workers.local import ClusterError, MakePool
from faultscope.campaign.store.database import DamagedError
from faultscope.campaign.store.evidence import Abandonment, EvidenceRecord, Goal
from faultscope.campaign.store.records import RunInfo, Target, WorkerJob
from faultscope.campaign.store.store import Store
from faultscope.campaign.store.table import read_table
from faultscope.campaign.supplied import Supplied
from faultscope.engine.runnable import require_runnable
from faultscope.layout.sources import ChangedError

# None of these is a failure of the model at hand, so they end the whole campaign.
_FATAL = (BuildError, OutputError, ClusterError, FunctionError, DamagedError, ChangedError)


@dataclass(frozen=True)
class Campaign:
    store: Store
    info: RunInfo
    supplied: Supplied
    make_pool: MakePool

    def each_model(self, work: Callable[[ModelRun], None]) -> None:
        """Work on each model in turn. One that can't be run has its error recorded, and the others go on."""
        for index, target in enumerate(self.store.targets()):
            try:
                with self._opened(target) as run:
                    work(run)
            except _FATAL:
                raise
            except FaultscopeError as error:
                log.info("%s was skipped: %s", target.name, error)
                self.store.put_target(msgspec.structs.replace(self.store.targets()[index], error=str(error)))

    @contextlib.contextmanager
    def _opened(self, target: Target) -> Iterator[ModelRun]:
        spec, model = self.info.spec.under(target.fault), open_target(target.source)
        require_runnable(model, self.info.probe.tokens)
        job = WorkerJob(
            source=target.source,
            path=str(model.paths[0]),
            probe=self.info.probe,
            settings=settings_for(self.store, spec, target),
            metrics=self.supplied.metrics,
            defences=self.supplied.defences,
            in_file=spec.faults.in_file,
            fault_model=None if spec.faults.in_file else self.supplied.function_for(spec),
        )
        target = msgspec.structs.replace(target, path=job.path, error=None)
        with contextlib.closing(self.make_pool(model, job)) as pool:
            run = ModelRun(self.store, spec, self.supplied, target, model, pool)
            if target.facts and run.facts.sha256 != target.facts.sha256:
                raise SourceError(f"{target.source} has changed since its trials were planned.")
            self.store.put_target(target)
            run.population.require_selection(model)
            yield run


class _PassProgress(Progress):
    """Shows passes of all kinds, when it is told how many single trials are done."""

    def __init__(self, run: ModelRun, estimator: Estimator) -> None:
        super().__init__(run.target.name, "pass")
        ahead = forecast_passes(estimator.cells, run.spec)
        self._estimator, self._budget = estimator, run.spec.budget
        self._n_expected = ahead.trials + ahead.other_passes

    def show(self, done: int, total: int) -> None:
        n_passes = self._estimator.n_passes - self._estimator.n_trials + done
        super().show(n_passes, min(max(self._n_expected, n_passes + n_passes // 10), self._budget))


def run_model(run: ModelRun) -> None:
    """Gather evidence on a model until its rates are precise enough, or its passes are spent.

    Each step is stored as it ends.
    """
    if not run.target.facts:
        run.start_calibrating()
    run.prepare()
    estimator = read_estimator(run.store, run.target)
    progress = _PassProgress(run, estimator) if estimator.survey else Progress(run.target.name, "trial")
    steps = Steps(estimator.cells, run.spec.seed, WorkerPasses(run))
    with progress:
        while step := next_step(estimator):
            if isinstance(step, RunTrials):
                # All at once, since workers idle at the end of each call, and its first batches are small.
                run.run_trials(estimator.stopping_rule(step.limit, step.precision), progress)
                estimator.set_trials(read_table(run.store, run.target))
                continue
            progress.show(estimator.n_trials, estimator.goal)
            records: Sequence[EvidenceRecord]
            if isinstance(step, Goal | Abandonment):
                records = [step]
            else:
                # A resumed run must first show that its engine is the one that it began with.
                run.admit(run.start_calibrating().result())
                records = steps.carry_out(step)
            run.store.add(run.target, *records)
            for record in records:
                estimator.add(record)
