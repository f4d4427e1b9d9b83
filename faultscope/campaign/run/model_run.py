"""One model's part in a campaign: its design, its workers' calibration, and its single trials."""

import contextlib
import itertools
from collections.abc import Iterator
from concurrent.futures import Future
from functools import cached_property

import msgspec

from faultscope.base.errors import EngineError, InputError, option
from faultscope.base.progress import Progress, waiting
from faultscope.campaign.design.populations import population_of
from faultscope.campaign.design.populations.base import FaultMaker
from faultscope.campaign.design.sampler import Draw
from faultscope.campaign.design.strata import Design, group_spans
from faultscope.campaign.run.resume import settings_for
from faultscope.campaign.run.targets import digest_of, facts_of
from faultscope.campaign.run.workers.dispatch import Dispatch, Planned
from faultscope.campaign.run.workers.local import WorkerPool
from faultscope.campaign.run.workers.worker import CampaignWorker
from faultscope.campaign.spec import Spec
from faultscope.campaign.store.records import FileFacts, Target, WorkerCalibration
from faultscope.campaign.store.store import Store, first_trial_id
from faultscope.campaign.store.writer import Writer
from faultscope.campaign.supplied import Supplied
from faultscope.engine.lanes.width import lane_width
from faultscope.engine.runnable import expected_start_s
from faultscope.layout.container import Model
from faultscope.risk.threads import expected_scoring_s

_TRIALS_WORTH_A_WORKER = 8


class ModelRun:
    def __init__(
        self,
        store: Store,
        spec: Spec,
        supplied: Supplied,
        target: Target,
        model: Model,
        pool: WorkerPool,
    ) -> None:
        self.store, self.spec, self.supplied = store, spec, supplied
        self.target, self.model, self.pool = target, model, pool
        self.population = population_of(spec)
        self._calibrating: Future[WorkerCalibration] | None = None
        self._strikers = contextlib.ExitStack()

    @cached_property
    def facts(self) -> FileFacts:
        return facts_of(self.model)

    def load(self) -> None:
        """Have a worker load the model, and hash it meanwhile. One that llama.cpp refuses fails here."""
        loading = self.pool.submit(CampaignWorker.baseline)
        digest_of(self.model)
        loading.result()

    @property
    def designed(self) -> bool:
        return self.target.facts is not None

    def design(self) -> None:
        """Have the population draw up its cells, unless they are stored already."""
        if not self.designed:
            with self.drawing_up():
                design = self.population.design(self.model, self.pool, self.supplied)
            self.freeze(design)

    def drawing_up(self) -> contextlib.AbstractContextManager[None]:
        """Shows the time left while bits are scored by their risk, which takes minutes on a large model."""
        if not self.spec.uses_risk or self.pool.rough:
            return contextlib.nullcontext()
        probe, settings = self.store.info().probe, self.spec.engine
        start_s = expected_start_s(self.model, probe, settings, n_passes=3)
        return waiting("scoring bits", start_s + expected_scoring_s(self.model, probe, settings))

    def freeze(self, design: Design) -> None:
        if (n_groups := len(group_spans(design.cells))) > self.spec.budget:
            raise InputError(
                f"{option('by')} makes {n_groups:,} groups of {self.target.name}, and each needs a trial. "
                f"Raise {option('trials')}."
            )
        text = self.pool.submit(CampaignWorker.text_read).result() if self.spec.has_own_probe else None
        self.target = msgspec.structs.replace(self.target, facts=self.facts, text_read=text)
        self.store.put_target(self.target, design)

    def start_calibrating(self) -> None:
        """Start the controls on one worker, and the other workers' loads. It returns at once."""
        if self._calibrating is None:
            self._calibrating = self.pool.submit(CampaignWorker.calibrate)
            for _ in range(min(self.pool.size(), self.spec.budget // _TRIALS_WORTH_A_WORKER) - 1):
                self.pool.submit(CampaignWorker.baseline)

    def calibration(self) -> WorkerCalibration:
        """One worker's, as it is stored. The design must be frozen."""
        self.start_calibrating()
        assert self._calibrating
        return self.admit(self._calibrating.result())

    def admit(self, calibration: WorkerCalibration) -> WorkerCalibration:
        self._writer.admit(calibration, alike=self.pool.alike)
        return self._writer.calibrations[calibration.kind]

    @cached_property
    def _writer(self) -> Writer:
        return Writer(self.store, self.target)

    @cached_property
    def _striker(self) -> FaultMaker:
        design = self.store.design(self.target)
        return self._strikers.enter_context(self.population.striker(self.model, design, self.supplied))

    def _planned(self, limit: int) -> Iterator[Planned | None]:
        rule = self._writer.rule
        number = len(rule)
        order: Iterator[Draw | None]
        if self.spec.by:
            order = rule.grouped_draws(self.spec.seed)
        else:
            order = itertools.islice(self.population.draws(self.store.cells(self.target)), number, None)
        for draw in order:
            if number >= limit:
                return
            if draw is None:
                yield None
                continue
            fault, place = self._striker(draw, number)
            yield Planned(first_trial_id(self.target) + number, draw, fault, place)
            number += 1

    def run_trials(
        self, *, limit: int, precision: float | None = None, progress: Progress | None = None
    ) -> None:
        """Go on until `limit` trials are stored, or the precision is reached. Whatever ends it keeps them."""
        writer = self._writer
        writer.rule.aim(limit=limit, precision=precision)
        if writer.rule.done:
            return
        self.start_calibrating()
        assert self._calibrating
        spare = self.store.spare_trials.get(self.facts.sha256, {})
        lanes = lane_width(
            self.model, self.spec.probe.tokens, settings_for(self.store, self.spec, self.target)
        )
        dispatch = Dispatch(self.pool, self._planned(limit), spare, lanes)
        try:
            while not writer.rule.done:
                dispatch.top_up()
                # Workers that are alike share one calibration. Others send their own with each batch.
                for batch in dispatch.finished():
                    if batch.calibration:
                        self.admit(batch.calibration)
                if self.pool.alike:
                    if dispatch.running and not self._calibrating.done():
                        continue
                    self.calibration()
                self._store_ready(dispatch)
                if progress:
                    progress.show(len(writer.rule), max(writer.rule.forecast, len(writer.rule)))
        finally:
            writer.save(now=True)

    def _store_ready(self, dispatch: Dispatch) -> None:
        for trial in dispatch.ready():
            if trial.kind not in self._writer.calibrations:
                raise EngineError(
                    f"{self.target.name} failed the determinism check: two workers' clean logits differ."
                )
            self._writer.add(trial)
        self._writer.save()

    def close(self) -> None:
        self._strikers.close()
