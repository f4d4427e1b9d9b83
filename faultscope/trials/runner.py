"""The core of a `Session`, which a campaign's workers hold too: faults go in, and raw results come out."""

import contextlib
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import repeat
from typing import Any

import msgspec

from faultscope.base.errors import InputError
from faultscope.engine import Measurement, Probe, Settings
from faultscope.engine.client import Engine
from faultscope.engine.defence import Alarms, Defence
from faultscope.engine.metrics.base import Metric
from faultscope.engine.metrics.correction import Correction
from faultscope.engine.metrics.from_passes import PassMetric
from faultscope.engine.types import Readings
from faultscope.faults import Fault, Intervention
from faultscope.faults.values import Number, struck_values
from faultscope.layout.bitmap import BitMap
from faultscope.layout.container import Model
from faultscope.llamacpp.builds import using
from faultscope.trials.defences import DefenceWatch


class Result(msgspec.Struct, frozen=True):
    """A trial before it is judged."""

    measured: Measurement
    alarms: Alarms = {}
    metrics: dict[str, Readings] = {}


def scoring_metrics(
    metrics: Sequence[Metric], defences: Sequence[Defence], *, timed: bool = True
) -> list[Metric]:
    """All that a trial records: these metrics, and one for each defence that corrects. Names must differ."""
    every = [*metrics, *(Correction(defence, timed) for defence in defences if defence.corrects)]
    # Users' functions come last, in rows and tables.
    every.sort(key=lambda metric: isinstance(metric, PassMetric))
    for name, count in Counter(metric.name for metric in every).items():
        if count > 1:
            raise InputError(f"{count} metrics are named {name}. Give each function a name of its own.")
    return every


class TrialRunner:
    """Runs faults with their metrics and defences. Only `abort` may be called while another method runs.

    With `timed`, `clean_readings` holds the defences' cost in time. The other options are the engine's.
    """

    def __init__(
        self,
        model: Model,
        probe: Probe,
        settings: Settings,
        *,
        metrics: Sequence[Metric] = (),
        defences: Sequence[Defence] = (),
        env: Mapping[str, str] | None = None,
        timed: bool = False,
        few_faults: bool = False,
        shares_weights: bool = False,
    ) -> None:
        self._metrics, self._bitmap = scoring_metrics(metrics, defences, timed=timed), BitMap(model)
        detecting = [defence for defence in defences if defence.detects]
        with contextlib.ExitStack() as processes:
            # The defences' process starts while the model loads.
            with using(settings.llama_cpp):
                self._watch = DefenceWatch(model, detecting) if detecting else None
            if self._watch:
                processes.callback(self._watch.close)
            self.engine = processes.enter_context(
                Engine(model, probe, settings, env=env, few_faults=few_faults, shares_weights=shares_weights)
            )
            self._processes = processes.pop_all()

    @cached_property
    def clean_readings(self) -> dict[str, Any]:
        """What each metric measured of the clean model."""
        return {metric.name: metric.calibrate(self.engine) for metric in self._metrics}

    @property
    def defence_bytes(self) -> dict[str, int]:
        return self._watch.overhead_bytes.result() if self._watch else {}

    def alarms(self, faults: Sequence[Fault]) -> list[Alarms]:
        return self._watch.alarms(faults).result() if self._watch else [{} for _ in faults]

    def run(self, faults: Sequence[Intervention], sites: Sequence[int | None] | None = None) -> list[Result]:
        """Run each fault alone. `sites` has for each a bit of the file whose number is recorded."""
        # A guard looks at the file, which a fault in the running model leaves as it is.
        in_file = {index: fault.in_file for index, fault in enumerate(faults) if not fault.upsets}
        watching = self._watch.alarms(list(in_file.values())) if self._watch else None
        # The numbers are read from the file while this thread waits for the lanes.
        with ThreadPoolExecutor(1) as thread:
            reading = thread.submit(lambda: list(map(self._struck_values, faults, sites or repeat(None))))
            in_lanes = self.engine.measure_in_lanes(faults)
        trials = list(map(self._trial, faults, reading.result(), in_lanes))
        alarms = dict(zip(in_file, watching.result(), strict=True)) if watching else {}
        return [
            Result(measured, alarms.get(index, {}), readings)
            for index, (measured, readings) in enumerate(trials)
        ]

    def _struck_values(self, fault: Intervention, site: int | None) -> tuple[Number, Number] | None:
        return None if site is None or fault.upsets else struck_values(self._bitmap, fault.in_file, site)

    def _trial(
        self, fault: Intervention, values: tuple[Number, Number] | None, in_lane: Measurement | None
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
        }

    def abort(self) -> None:
        self.engine.abort()
        if self._watch:
            self._watch.abort()

    def close(self) -> None:
        self._processes.close()
