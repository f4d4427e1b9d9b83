"""A campaign from its spec to its last trial, one model after another."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import msgspec

from faultscope.base.errors import BuildError, FaultscopeError, FunctionError, OutputError, SourceError
from faultscope.base.progress import log
from faultscope.campaign.design.populations import population_of
from faultscope.campaign.run.loop import run_model
from faultscope.campaign.run.model_run import ModelRun
from faultscope.campaign.run.resume import settings_for
from faultscope.campaign.run.targets import open_target
from faultscope.campaign.run.workers.local import ClusterError, MakePool
from faultscope.campaign.spec import Spec
from faultscope.campaign.store.database import DamagedError
from faultscope.campaign.store.records import RunInfo, Target, WorkerJob
from faultscope.campaign.store.store import Store
from faultscope.campaign.supplied import Supplied
from faultscope.engine import Probe
from faultscope.engine.memory import require_memory
from faultscope.engine.runnable import require_runnable
from faultscope.layout.container import Model
from faultscope.layout.sources import ChangedError

# None of these is a failure of the model at hand, so they end the whole campaign.
_FATAL = (BuildError, OutputError, ClusterError, FunctionError, DamagedError, ChangedError)
_ROUGH_TOKENS = 32


@dataclass(frozen=True)
class Campaign:
    store: Store
    info: RunInfo
    supplied: Supplied
    make_pool: MakePool
    rough: bool = False
    """Whether it serves a plan that isn't kept. Its pool is then rough too."""

    def each_model(self, work: Callable[[ModelRun], None]) -> None:
        """A model that can't be run has its error recorded, and the others go on."""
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
            probe=self._probe_for(model, spec),
            settings=settings_for(self.store, spec, target),
            metrics=self.supplied.metrics,
            defences=self.supplied.defences,
            fault_model=None if population_of(spec).in_file else self.supplied.function_for(spec),
        )
        target = msgspec.structs.replace(target, path=job.path, error=None)
        with (
            contextlib.closing(self.make_pool(model, job)) as pool,
            contextlib.closing(ModelRun(self.store, spec, self.supplied, target, model, pool)) as run,
        ):
            if target.facts and run.facts.sha256 != target.facts.sha256:
                raise SourceError(f"{target.source} has changed since its trials were planned.")
            self.store.put_target(target)
            run.population.require_selection(model)
            yield run

    def _probe_for(self, model: Model, spec: Spec) -> Probe:
        """Where a pass is costly, a rough plan goes by the probe's first tokens."""
        probe = self.info.probe
        if not (self.rough and spec.has_costly_passes(model) and population_of(spec).in_file):
            return probe
        require_memory(model, probe, spec.engine)
        return msgspec.structs.replace(probe, tokens=min(probe.tokens, _ROUGH_TOKENS), windows=1)


def run_campaign(campaign: Campaign) -> None:
    campaign.each_model(run_model)
