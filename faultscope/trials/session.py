"""A model that stays loaded, for running one fault after another."""

import weakref
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Annotated, Any, Self, Unpack

import msgspec
import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from faultscope.base.arguments import NonNegative, as_list, checked
from faultscope.base.errors import InputError
from faultscope.base.files import StrPath
from faultscope.base.functions import DEFAULT_TIMEOUT_S, UserFunction
from faultscope.base.progress import progress_bar
from faultscope.engine import Baseline, Continuation, NoiseFloor, Settings, server
from faultscope.engine.built_in_defences import parse_defences
from faultscope.engine.controls import USUAL_CONTROLS
from faultscope.engine.lanes.width import PASSES_PER_BATCH
from faultscope.engine.metrics.base import Metric
from faultscope.engine.metrics.built_in import MetricFunction, metrics_of
from faultscope.engine.metrics.tasks import Tasks
from faultscope.engine.options import TrialOptions, trial_probe_of
from faultscope.engine.types import COLLAPSE_RATIO, TokenCount
from faultscope.faults import Fault, FaultModel, Intervention, RunningFault, parse_fault_model
from faultscope.faults.running import TimedFault, ValueFault
from faultscope.layout.container import open_model
from faultscope.layout.model_file import Address, ModelFile, fault_of
from faultscope.llamacpp.builds import on_build
from faultscope.llamacpp.settings import settings_of
from faultscope.trials.defences import DefenceLike, FileChecks, own_defences
from faultscope.trials.runner import TrialRunner
from faultscope.trials.striking import FaultFunction, strike_each, striking
from faultscope.trials.trial import Trial, judged

FaultLike = Address | Iterable[Address] | Fault | RunningFault
"""A bit, several bits that flip together, or a fault object."""

# The defences work through one batch while the engine does.
_BATCH_FAULTS = 64


class Session:
    """One model, resident in a worker process, and one probe on which faults are measured.

    Every fault is undone after its trial. One that crashes llama.cpp is a result, and the session goes on.
    `metrics` are built-in names or functions. `defences` is True for the checks of the file, or your own.
    `tasks` adds the metric `tasks`, and each defence that corrects one of its name. `lanes` is how many
    faults share a pass: by default 1 on the CPU, and on a GPU as many as keep it busy. Use it from one thread
    at a time.
    """

    @checked
    @on_build
    def __init__(
        self,
        model: StrPath,
        *,
        metrics: str | MetricFunction | Iterable[str | MetricFunction] | None = None,
        defences: bool | DefenceLike | Iterable[DefenceLike] | None = None,
        defend: str | Iterable[str] | None = None,
        function_timeout_s: float = DEFAULT_TIMEOUT_S,
        **options: Unpack[TrialOptions],
    ) -> None:
        probe, settings = trial_probe_of(options), settings_of(options, Settings(lanes=None))
        built_in: list[Metric] = [Tasks()] if probe.tasks else []
        correcting = parse_defences(defend)
        own_metrics: list[Any] = as_list(metrics)
        listed: list[DefenceLike] = [] if isinstance(defences, int) else as_list(defences)
        file_checks = [FileChecks()] if defences else []
        self._function_timeout_s = function_timeout_s
        self._model = open_model(model)
        self._runner = TrialRunner(
            self._model,
            probe,
            settings,
            metrics=[*built_in, *metrics_of(own_metrics, function_timeout_s)],
            defences=[*file_checks, *own_defences(listed, function_timeout_s), *correcting],
            few_faults=self._model.is_large,
        )
        # A notebook's cell that is run again drops its session without closing it.
        self._close = weakref.finalize(self, self._runner.close)
        self.model = ModelFile(self._model)

    @cached_property
    def baseline(self) -> Baseline:
        """The clean model on the probe, and what it ran on."""
        engine = self._runner.engine
        return engine.proved_baseline() if self._close.alive else engine.baseline

    @cached_property
    def noise_floor(self) -> NoiseFloor:
        """How far harmless flips move the output. Drift within it is `benign`."""
        return self._open().engine.noise_floor()

    @cached_property
    def tokens(self) -> list[int]:
        """The probe's token ids, one for each row of `logits`."""
        return [token for window in self._open().engine.tokens() for token in window]

    @checked
    def measure(
        self,
        faults: Iterable[FaultLike],
        *,
        fault: str | FaultFunction = "flip",
        seed: NonNegative = 0,
        collapse_ratio: Annotated[float, Meta(gt=1)] = COLLAPSE_RATIO,
    ) -> list[Trial]:
        """Run each fault alone, and return a record for each, in order.

        `fault` is the fault model, which says what happens at each given bit: a name such as `"burst:8"`, or
        a function of the model, the bit and a random generator that returns the bits that flip.

        Up to 20 faults get only as much of the noise floor as their outcomes depend on, unless `noise_floor`
        has been read. Their `floor_kl` is then None where none is needed, and a lower bound if benign.
        """
        runner, given = self._open(), [self._fault(each) for each in faults]
        fault_model = (
            parse_fault_model(fault)
            if isinstance(fault, str)
            else UserFunction.of("fault model", fault, self._function_timeout_s)
        )
        function = fault_model if isinstance(fault_model, UserFunction) else None
        struck = self._struck(given, fault_model, seed)
        trials: list[Trial] = []
        whole = self.noise_floor if len(struck) > USUAL_CONTROLS or "noise_floor" in vars(self) else None
        baseline = runner.engine.baseline
        size = max(_BATCH_FAULTS, PASSES_PER_BATCH * baseline.lanes)
        with progress_bar("measuring", total=len(struck), unit="trial") as bar:
            for first in range(0, len(struck), size):
                batch = slice(first, first + size)
                results = runner.run(struck[batch], [_first_bit(each) for each in given[batch]], function)
                for made, result in zip(struck[batch], results, strict=True):
                    floor = whole or runner.engine.floor_for(result.measured, collapse_ratio)
                    trials.append(judged(made, result, baseline, floor, collapse_ratio))
                bar.update(len(results))
        return trials

    @checked
    def logits(self, fault: FaultLike | None = None) -> NDArray[np.float32]:
        """Positions x vocabulary, where a row predicts the token after its own. With no fault, clean."""
        return self._open().engine.output(server.logits, self._fault(fault))

    @checked
    def losses(self, fault: FaultLike | None = None) -> NDArray[np.float64]:
        """The log-loss of each token but a window's first, in nats. Their mean is a trial's `nll`."""
        return self._open().engine.output(server.losses, self._fault(fault))

    @checked
    def generate(
        self, prompt: str, fault: FaultLike | None = None, *, tokens: TokenCount = 32
    ) -> Continuation:
        """The greedy continuation of a prompt, of up to `tokens` tokens."""
        return self._open().engine.generate(self._fault(fault), [prompt], tokens)[0]

    def close(self) -> None:
        """End the worker processes."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self) -> TrialRunner:
        if not self._close.alive:
            raise InputError("This session is closed. Open a new one.")
        return self._runner

    @checked
    def _fault(self, fault: FaultLike | None) -> Intervention:
        if isinstance(fault, Intervention):
            return fault
        return fault_of(self._model, () if fault is None else fault)

    def _struck(
        self, given: Sequence[Intervention], fault_model: FaultModel | UserFunction, seed: int
    ) -> Sequence[Intervention]:
        """The faults that a fault model makes of the given sites."""
        if fault_model == FaultModel():
            return given
        struck: list[Intervention] = []
        with striking(self._model, fault_model) as strike:
            for number, sites in enumerate(given):
                if not sites.upsets:
                    struck.append(strike_each(strike, sites.in_file, [seed, number]))
                elif isinstance(sites, TimedFault):
                    bits = strike_each(strike, Fault.of(sites.bits), [seed, number]).bits
                    struck.append(msgspec.structs.replace(sites, bits=tuple(bits.tolist())))
                elif isinstance(sites, ValueFault) and sites.model == "flip" and sites.flips is None:
                    # A function needs the values, which the runner gets for it.
                    name = "flip" if isinstance(fault_model, UserFunction) else str(fault_model)
                    struck.append(msgspec.structs.replace(sites, model=name, seed=sites.seed ^ seed ^ number))
                else:
                    raise InputError("This fault object brings its own fault model, so leave `fault` out.")
        return struck


def _first_bit(fault: Intervention) -> int | None:
    return int(fault.in_file.bits[0]) if fault.in_file else None
