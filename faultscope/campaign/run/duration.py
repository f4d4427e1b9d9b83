"""How long a run should take, from what a load and a pass have taken on one of its workers."""

import itertools
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from faultscope.campaign.design.strata import DesignCell
from faultscope.campaign.run.forecast import Forecast
from faultscope.campaign.run.model_run import ModelRun
from faultscope.campaign.run.workers.worker import CampaignWorker
from faultscope.campaign.spec import has_costly_passes
from faultscope.campaign.store.evidence import CENSUS
from faultscope.engine import Probe
from faultscope.engine.client import Engine
from faultscope.engine.continuation import TOKEN_PASSES
from faultscope.engine.controls import USUAL_CONTROLS
from faultscope.engine.resident import Resident
from faultscope.engine.windows import fitted_probe, token_windows
from faultscope.layout.bitmap import select
from faultscope.layout.quants import BitClass
from faultscope.risk.threads import expected_scoring_s

# Starting Python, and the report.
_COMMAND_S = 2.5
# On one core.
_TOKENS_LOADED_PER_S = 7e5
_BYTES_RELOADED_PER_S = 1.2e9
"""Of a scratch copy, which is cached and mapped. A first load, from the disk, is slower."""
_POOL_S = 0.1
_CENSUS_AUDIT_S = 2.0
_HEAD_BITS_COUNTED_PER_S = 7e9
"""For each of the probe's tokens."""
# In full passes over the probe.
_HEAD_PASSES = 0.01
_RUNNING_PASSES = 0.3
_EARLY_PLANTING_PASSES = 0.5
_TASK_TOKENS = 50
_TIMED_LANE_PASSES = 8


class _Speeds(NamedTuple):
    """A worker's, on the run's whole probe."""

    start_s: float
    """All but its passes on the CPU."""
    pass_s: float
    lane_trial_s: float | None
    n_tokens: int
    replay: bool
    head_shortcut: bool


def _measure(worker: CampaignWorker, probe: Probe, costly: bool) -> _Speeds:
    engine, on_cpu = worker.engine, not worker.job.settings.gpu_layers
    baseline, n_tokens = engine.baseline, engine.call(_count_tokens, probe)
    # A first pass also warms things up, which counts for little only if it is long.
    own_pass_s = baseline.pass_s if costly else engine.call(_time_pass)
    # A rough worker leaves their proofs to the run, and they hold on nearly every graph.
    unproved = worker.rough and on_cpu
    return _Speeds(
        start_s=max(engine.start_s - on_cpu * (1 if unproved else 2) * own_pass_s, 0),
        pass_s=own_pass_s * n_tokens / (engine.probe.tokens * engine.probe.windows),
        lane_trial_s=_time_lanes(engine) if baseline.lanes > 1 else None,
        n_tokens=n_tokens,
        replay=baseline.replay or unproved,
        head_shortcut=baseline.head_shortcut or unproved,
    )


def _count_tokens(resident: Resident, probe: Probe) -> int:
    fitted = fitted_probe(resident.loaded, probe)
    return sum(map(len, token_windows(resident.loaded, fitted, at_least=probe.windows)))


def _time_pass(resident: Resident) -> float:
    started = time.perf_counter()
    resident.context.decode_window(resident.windows[0].tokens)
    return len(resident.windows) * (time.perf_counter() - started)


def _time_lanes(engine: Engine) -> float | None:
    """A trial's share of some passes of the harmless controls, after one that warms up."""
    controls, width = [each for own in engine.controls.values() for each in own], engine.baseline.lanes
    engine.measure_in_lanes(controls[:width])
    n_faults = max(_TIMED_LANE_PASSES * width, len(controls)) if engine.settings.gpu_layers else width
    faults = list(itertools.islice(itertools.cycle(controls), n_faults))
    return next((each.seconds for each in engine.measure_in_lanes(faults) if each), None)


class Duration:
    """Predicts a run's time. Each time is the whole machine's: what a piece of work adds to the run."""

    def __init__(self, run: ModelRun) -> None:
        self._run, self._spec, self._probe = run, run.spec, run.store.info().probe
        self._costly, self._on_cpu = (
            has_costly_passes(run.model, run.spec.engine),
            not run.spec.engine.gpu_layers,
        )
        self._speeds = speeds = run.pool.submit(_measure, self._probe, self._costly).result()
        self._n_workers = run.pool.size()
        # A rough worker has all the cores, and workers that are alike share one GPU.
        has_machine = run.pool.rough if self._on_cpu else run.pool.alike
        self._n_side_by_side = 1 if has_machine else self._n_workers
        self._pass_s = speeds.pass_s / self._n_side_by_side

    def expected_s(
        self, cells: Sequence[DesignCell], counts: Sequence[int], ahead: Forecast | None, share_left: float
    ) -> float:
        """The time for the share that is left of these trials in each cell, and of the screens' passes."""
        replay_s = self._replay_s(self._share_of_layers())
        work_s = float(np.dot(counts, [self._trial_s(cell, replay_s) for cell in cells]))
        if ahead:
            planting = _EARLY_PLANTING_PASSES if self._costly else 1
            work_s += (ahead.other_passes - (1 - planting) * ahead.plantings) * self._pass_s
            # Drawing a pool is serial work, which on the CPU the other workers hide.
            work_s += ahead.other_passes * _POOL_S / (self._n_workers if self._on_cpu else 1)
        return self._start_s(cells) + share_left * work_s

    def _start_s(self, cells: Sequence[DesignCell]) -> float:
        """Every worker loads, and makes the clean pass and its proof. One runs the controls."""
        start_s = _COMMAND_S + self._speeds.start_s
        start_s += USUAL_CONTROLS * self._replay_s(0.5)
        if self._on_cpu:
            start_s += 2 * self._n_workers * self._pass_s
        if not (self._run.pool.rough and self._spec.uses_risk):
            return start_s
        scoring_s = expected_scoring_s(self._run.model, self._probe, self._spec.engine)
        n_counted = sum(cell.population for cell in cells if cell.evidence == CENSUS)
        counting_s = _CENSUS_AUDIT_S if n_counted else 0.0
        if self._on_cpu:
            counting_s += n_counted * self._speeds.n_tokens / _HEAD_BITS_COUNTED_PER_S
        # One worker scores, while the others count.
        return start_s + self._pass_s + max(scoring_s, (scoring_s + counting_s) / self._n_workers)

    def _share_of_layers(self) -> float:
        """How many of them lie after a selected bit, on average."""
        model = self._run.model
        selected = select(model, self._spec.faults.selection) if self._run.spec.faults.in_file else []
        layers = [(group.layer, group.run.size) for group in selected if group.layer is not None]
        if not layers:
            return 0.5
        depth = np.average([layer for layer, _ in layers], weights=[size for _, size in layers])
        return max(1 - (float(depth) + 0.25) / (model.hyperparameter("block_count") or 1), 0)

    def _replay_s(self, share_of_layers: float) -> float:
        model, speeds = self._run.model, self._speeds
        if speeds.lane_trial_s:
            return speeds.lane_trial_s / self._n_side_by_side
        head = (model.head.n_weights if model.head else 0) / model.n_weights
        return self._pass_s * (head + (1 - head) * share_of_layers if speeds.replay else 1)

    def _trial_s(self, cell: DesignCell, replay_s: float) -> float:
        spec, n_tasks = self._spec, len(self._probe.tasks.items) if self._probe.tasks else 0
        task_s = _TASK_TOKENS * self._pass_s / self._speeds.n_tokens
        if spec.faults.in_file:
            generated = len(spec.generation.prompts) * spec.generation.tokens if spec.generation else 0
            once_s = self._file_trial_s(cell, replay_s) + n_tasks * task_s
            once_s += generated * TOKEN_PASSES * self._pass_s / spec.probe.windows
        elif n_tasks:
            once_s = 2 * task_s
        else:
            once_s = replay_s if self._speeds.lane_trial_s else _RUNNING_PASSES * self._pass_s
            once_s /= spec.probe.windows
        return 2 * once_s if spec.defend else once_s

    def _file_trial_s(self, cell: DesignCell, replay_s: float) -> float:
        model = self._run.model
        vocabulary_s = (model.head.n_rows if model.head else 0) / _TOKENS_LOADED_PER_S / self._n_workers
        # A flip in the metadata nearly always lies in the vocabulary, and one in the table is mostly refused.
        if cell.bit_class in (BitClass.METADATA, BitClass.TENSOR_TABLE):
            return vocabulary_s
        if cell.error_rate:
            return self._pass_s
        if cell.type is None:
            return self._pass_s + vocabulary_s + model.n_bytes / _BYTES_RELOADED_PER_S / self._n_workers
        if cell.only_in_head and self._speeds.head_shortcut and self._spec.single_flips:
            return _HEAD_PASSES * self._pass_s if self._on_cpu else replay_s
        return replay_s
