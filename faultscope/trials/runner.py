"""The core of a `Session`, which a campaign's workers hold too: faults go in, and raw results come out."""

import contextlib
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import repeat
from typing import Any

import msgspec

from faultscope.base.errors import InputError
from faultscope.base.functions import UserFunction
from faultscope.engine import Measurement, Probe, Settings
from faultscope.engine.client import Engine
from faultscope.engine.defence import Alarms, Defence
from faultscope.engine.lanes.width import lane_width
from faultscope.engine.metrics.base import Metric
from faultscope.engine.metrics.correction import Correction
from faultscope.engine.metrics.from_passes import PassMetric
from faultscope.engine.types import Readings
from faultscope.faults import Fault, Intervention, RunningFault
from faultscope.faults.running import ValueFault
from faultscope.faults.values import StoredValue, struck_values
from faultscope.layout.bitmap import BitMap
from faultscope.layout.container import Model
from faultscope.llamacpp.builds import using
from faultscope.llamacpp.machine import usable_cores
from faultscope.trials.defences import DefenceWatch, FileChecks, Response, sees_bits
from faultscope.trials.process import SideProcess
from faultscope.trials.striking import strike_row

_LANES_A_CHECKER = 10


class Result(msgspec.Struct, frozen=True):
    """A trial before it is judged."""

    measured: Measurement
    alarms: Alarms = {}
    metrics: dict[str, Readings] = {}
    shaped: RunningFault | None = None
    """The fault that ran, if a user's fault model chose its bits in the running model."""


def scoring_metrics(
    metrics: Sequence[Metric], defences: Sequence[Defence], *, timed: bool = True
) -> list[Metric]:
    """All that a trial records: these metrics, and one for each defence that corrects. Names must differ."""
    of_passes = tuple(metric for metric in metrics if isinstance(metric, PassMetric))
    every: list[Metric] = [
        *metrics,
        *(Correction(defence, timed, of_passes) for defence in defences if defence.corrects),
    ]
    # Users' functions come last, in rows and tables.
    every.sort(key=lambda metric: isinstance(metric, PassMetric))
    for name, count in Counter(metric.name for metric in every).items():
        if count > 1:
            raise InputError(f"{count} metrics are named {name}, counting defences that correct. Rename one.")
    return every


def _checkers(model: Model, probe: Probe, settings: Settings) -> int:
    """How many processes run the built-in checks. One can't keep up with a GPU's lanes."""
    if not settings.gpu_layers:
        return 1
    idle_cores = (settings.threads or usable_cores()) // 2
    return max(min(lane_width(model, probe.tokens, settings) // _LANES_A_CHECKER, idle_cores), 1)


class TrialRunner:
    """Runs faults with their metrics and defences. Only `abort` may be called while another method runs.

    With `timed`, `clean_readings` holds the defences' cost in time.
    """

    def __init__(
        self,
        model: Model,
        probe: Probe,
        settings: Settings,
        *,
        metrics: Sequence[Metric] = (),
        defences: Sequence[Defence] = (),
        timed: bool = False,
        **engine_options: Any,
    ) -> None:
        self._metrics, self._bitmap = scoring_metrics(metrics, defences, timed=timed), BitMap(model)
        watching = [defence for defence in defences if sees_bits(defence) or isinstance(defence, FileChecks)]
        self._needs_rows = any(map(sees_bits, defences))
        self._mending = {defence.name for defence in defences if defence.defines("mend")}
        self._shaping: SideProcess | None = None
        with contextlib.ExitStack() as processes:
            # The defences' processes start while the model loads.
            with using(settings.llama_cpp):
                self._watch = (
                    DefenceWatch(model, watching, _checkers(model, probe, settings)) if watching else None
                )
            if self._watch:
                processes.callback(self._watch.close)
            self.engine = processes.enter_context(Engine(model, probe, settings, **engine_options))
            self._processes = processes.pop_all()

    @cached_property
    def clean_readings(self) -> dict[str, Any]:
        """What each metric measured of the clean model."""
        return {metric.name: metric.calibrate(self.engine) for metric in self._metrics}

    @property
    def defence_bytes(self) -> dict[str, int]:
        return self._watch.overhead_bytes.result() if self._watch else {}

    def alarms(self, faults: Sequence[Fault]) -> list[Alarms]:
        if self._watch is None:
            return [{} for _ in faults]
        return [verdict.alarms for verdict in self._watch.verdicts(faults, {}).result()]

    def run(
        self,
        faults: Sequence[Intervention],
        sites: Sequence[int | None] | None = None,
        fault_model: UserFunction | None = None,
    ) -> list[Result]:
        """Run each fault alone. `sites` has for each a bit of the file whose number is recorded.

        A `fault_model` chooses the bits of those that strike an activation or the cache.
        """
        given, rows = faults, self.engine.rows_met(faults) if fault_model or self._needs_rows else {}
        if fault_model:
            faults = list(given)
            for index, fault in enumerate(given):
                if isinstance(fault, ValueFault) and fault in rows:
                    flips = strike_row(self._shaper(), fault_model, fault, rows[fault])
                    faults[index] = shaped = msgspec.structs.replace(fault, flips=tuple(flips.bits.tolist()))
                    rows[shaped] = rows[fault]
        watching = self._watch.verdicts(faults, rows) if self._watch else None
        # The numbers are read from the file while this thread waits for the lanes.
        with ThreadPoolExecutor(1) as thread:
            reading = thread.submit(lambda: list(map(self._struck_values, faults, sites or repeat(None))))
            in_lanes = self.engine.measure_in_lanes(faults)
        trials = list(map(self._trial, faults, reading.result(), in_lanes))
        verdicts = watching.result() if watching else [Response({}, {}) for _ in faults]
        for metric in self._metrics:
            if isinstance(metric, Correction):
                self._add_defended(metric, faults, trials, verdicts)
        order = [metric.name for metric in self._metrics]
        return [
            Result(
                measured,
                verdict.alarms,
                {name: readings[name] for name in order if name in readings},
                None if fault is drawn else fault.running,
            )
            for drawn, fault, (measured, readings), verdict in zip(
                given, faults, trials, verdicts, strict=True
            )
        ]

    def _shaper(self) -> SideProcess:
        self._shaping = self._shaping or self._processes.enter_context(SideProcess(self.engine.model))
        return self._shaping

    def _add_defended(
        self,
        metric: Correction,
        faults: Sequence[Intervention],
        trials: Sequence[tuple[Measurement, dict[str, Readings]]],
        verdicts: Sequence[Response],
    ) -> None:
        """Add each trial's readings under a defence. Only one that mends can help a model that didn't run."""
        name, clean = metric.name, self.clean_readings[metric.name]
        mended = iter(self.engine.measure_all([each.left[name] for each in verdicts if name in each.left]))
        for fault, (measured, readings), verdict in zip(faults, trials, verdicts, strict=True):
            if name in verdict.left:
                readings[name] = metric.measure(self.engine, verdict.left[name], next(mended), clean)
            elif measured.status == "ran" or name in self._mending:
                readings[name] = metric.measure(self.engine, fault, measured, clean)

    def _struck_values(self, fault: Intervention, site: int | None) -> tuple[StoredValue, StoredValue] | None:
        return None if site is None or fault.upsets else struck_values(self._bitmap, fault.in_file, site)

    def _trial(
        self, fault: Intervention, values: tuple[StoredValue, StoredValue] | None, in_lane: Measurement | None
    ) -> tuple[Measurement, dict[str, Readings]]:
        clean = self.clean_readings
        keep_logits = any(isinstance(metric, PassMetric) for metric in self._metrics)
        measured = in_lane or self.engine.measure(fault, keep_logits=keep_logits)
        if values:
            before, after = values
            measured = msgspec.structs.replace(measured, value_before=before, value_after=after)
        if measured.status != "ran":
            return measured, {}
        return measured, {
            metric.name: metric.measure(self.engine, fault, measured, clean[metric.name])
            for metric in self._metrics
            if not isinstance(metric, Correction)
        }

    def abort(self) -> None:
        self.engine.abort()
        if self._watch:
            self._watch.abort()
        if self._shaping:
            self._shaping.abort()

    def close(self) -> None:
        self._processes.close()
