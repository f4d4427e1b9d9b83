"""One model's part in a campaign: its design, its workers' calibration, and its single trials."""

import contextlib
import itertools
import time
from collections.abc import Iterator
from concurrent.futures import Future
from functools import cached_property

import msgspec

from faultscope.base.errors import EngineError, InputError, OutputError, option
from faultscope.base.progress import Progress, waiting
from faultscope.campaign.design.populations import population_of
from faultscope.campaign.design.populations.base import FaultMaker
from faultscope.campaign.design.sampler import Draw
from faultscope.campaign.design.stopping import StoppingRule
from faultscope.campaign.design.strata import Design, group_spans
from faultscope.campaign.run.resume import settings_for
from faultscope.campaign.run.survey import survey_model
from faultscope.campaign.run.targets import facts_of
from faultscope.campaign.run.workers.dispatch import Dispatch, Planned
from faultscope.campaign.run.workers.local import WorkerPool
from faultscope.campaign.run.workers.worker import CampaignWorker, require_scratch_room, text_read
from faultscope.campaign.spec import Spec
from faultscope.campaign.store.records import FileFacts, StoredTrial, Target, WorkerCalibration
from faultscope.campaign.store.store import Store, first_trial_id
from faultscope.campaign.supplied import Supplied
from faultscope.engine import Outcome
from faultscope.engine.lanes.width import lane_width
from faultscope.engine.runnable import expected_start_s
from faultscope.layout.container import Model
from faultscope.risk.threads import expected_scoring_s

_TRIALS_WORTH_A_WORKER = 8
_COMMIT_EVERY_S = 0.5


class ModelRun:
    def __init__(
        self, store: Store, spec: Spec, supplied: Supplied, target: Target, model: Model, pool: WorkerPool
    ) -> None:
        self.store, self.spec, self.supplied = store, spec, supplied
        self.target, self.model, self.pool = target, model, pool
        self.population = population_of(spec)
        self._engine, self._calibrations = store.info().engine, store.calibrations(target)
        self._calibrating: Future[WorkerCalibration] | None = None

    @cached_property
    def facts(self) -> FileFacts:
        return facts_of(self.model)

    @cached_property
    def design(self) -> Design:
        """The stored one, which `prepare` sees to."""
        return self.store.design(self.target)

    def prepare(self) -> None:
        """Draw up the model's cells and store them, unless that was done before."""
        if self.target.facts:
            # A salvaged file may have its design and not its survey.
            if self.spec.uses_screens and not self.store.survey(self.target):
                self._draw_up()
            return
        # The file is hashed while a worker loads it. One that llama.cpp refuses fails here.
        loading, facts = self.pool.submit(CampaignWorker.baseline), self.facts
        loading.result()
        design = self._draw_up()
        if (n_groups := len(group_spans(design.cells))) > self.spec.budget:
            raise InputError(
                f"{option('by')} makes {n_groups:,} groups of {self.target.name}, and each needs a trial. "
                f"Raise {option('trials')}."
            )
        text = self.pool.submit(CampaignWorker.call, text_read).result() if self.spec.has_own_probe else None
        self.target = msgspec.structs.replace(self.target, facts=facts, text_read=text)
        self.store.put_target(self.target, design)

    def _draw_up(self) -> Design:
        with self._showing_scoring():
            if not self.spec.uses_screens:
                return self.population.design(self.model, self.pool, self.supplied)
            design, survey = survey_model(self.model, self.spec, self.pool, self.supplied.coefficients)
        self.store.add(self.target, survey)
        return design

    def _showing_scoring(self) -> contextlib.AbstractContextManager[None]:
        """Show the time left while bits are scored by their risk, which takes minutes on a large model."""
        if not self.spec.uses_risk or self.pool.rough:
            return contextlib.nullcontext()
        probe, settings = self.store.info().probe, self.spec.engine
        start_s = expected_start_s(self.model, probe, settings, n_passes=3)
        return waiting("scoring bits", start_s + expected_scoring_s(self.model, probe, settings))

    def start_calibrating(self) -> Future[WorkerCalibration]:
        """Start the controls on one worker, and the other workers' loads, without waiting for them."""
        if self._calibrating is None:
            if self.population.strikes_header(self.model):
                self.pool.submit(require_scratch_room).result()
            self._calibrating = self.pool.submit(CampaignWorker.calibrate)
            for _ in range(min(self.pool.size(), self.spec.budget // _TRIALS_WORTH_A_WORKER) - 1):
                self.pool.submit(CampaignWorker.baseline)
        return self._calibrating

    def admit(self, calibration: WorkerCalibration) -> None:
        """Accept a kind of worker, unless its results would differ from those of the run's other trials.

        Workers that are known to be alike may carry a run on, on a machine that rounds differently.
        """
        new, name = calibration.baseline, self.target.name
        if new.llama_cpp and str(new.llama_cpp) != self._engine:
            raise OutputError(
                f"A worker runs {new.llama_cpp}, but this run is on {self._engine}. Give all the same build."
            )
        if calibration.kind in self._calibrations:
            return
        known = [each.baseline for each in self._calibrations.values()]
        hardware = (new.backend, new.device, new.cpu_features)
        if any((old.backend, old.device, old.cpu_features) == hardware for old in known):
            raise OutputError(
                f"{self.store.path} was run with another engine: {name} now gives other clean logits on "
                f"the same {new.device}. Name a new results file, or pass {option('force')} to start this "
                "one again."
            )
        if known and not self.pool.alike and all(old.logits_sha256 != new.logits_sha256 for old in known):
            raise OutputError(
                f"A worker on {new.device} ({new.backend}) gives other clean logits for {name} than one on "
                f"{known[0].device} ({known[0].backend}), so their results would differ. The trials so far "
                "are kept. Go on with workers of one kind. CUDA_VISIBLE_DEVICES chooses among GPUs."
            )
        self.store.add(self.target, calibration)
        self._calibrations[calibration.kind] = calibration

    def run_trials(self, rule: StoppingRule, progress: Progress) -> None:
        """Store single trials in the order of draws until the rule is done. Whatever ends it keeps them."""
        calibrating = self.start_calibrating()
        spare = self.store.spare_trials.get(self.facts.sha256, {})
        settings = settings_for(self.store, self.spec, self.target)
        lanes = lane_width(self.model, self.spec.probe.tokens, settings)
        unsaved: list[StoredTrial] = []
        saved_at = time.monotonic()
        with self.population.striker(self.model, self.design, self.supplied) as strike:
            dispatch = Dispatch(self.pool, self._planned(rule, strike), spare, lanes)
            try:
                while not rule.done:
                    dispatch.top_up()
                    # Workers that are alike share one calibration. Others send their own with each batch.
                    for batch in dispatch.finished():
                        if batch.calibration:
                            self.admit(batch.calibration)
                    if self.pool.alike:
                        if dispatch.running and not calibrating.done():
                            continue
                        self.admit(calibrating.result())
                    for trial in dispatch.ready():
                        hard = self._judge(trial).hard
                        # Those beyond the stop are dropped.
                        if not rule.done:
                            unsaved.append(trial)
                            rule.add(trial.cell, trial.cut, hard=hard)
                    if time.monotonic() > saved_at + _COMMIT_EVERY_S:
                        self.store.append(self.target, unsaved)
                        unsaved, saved_at = [], time.monotonic()
                    progress.show(len(rule), max(rule.forecast, len(rule)))
            finally:
                self.store.append(self.target, unsaved)

    def _planned(self, rule: StoppingRule, strike: FaultMaker) -> Iterator[Planned | None]:
        number = len(rule)
        order: Iterator[Draw | None]
        if self.spec.by:
            order = rule.grouped_draws(self.spec.seed)
        else:
            order = itertools.islice(self.population.draws(self.design.cells), number, None)
        for draw in order:
            if number >= rule.limit:
                return
            if draw is None:
                yield None
                continue
            yield Planned(first_trial_id(self.target) + number, draw, *strike(draw, number))
            number += 1

    def _judge(self, trial: StoredTrial) -> Outcome:
        if trial.kind not in self._calibrations:
            raise EngineError(
                f"{self.target.name} failed the determinism check: two workers' clean logits differ."
            )
        return self._calibrations[trial.kind].judge(trial.measured)
