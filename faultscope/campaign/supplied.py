"""What a campaign needs that its results file doesn't hold: code, and the contents of other files."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from faultscope.base.errors import InputError
from faultscope.base.functions import DEFAULT_TIMEOUT_S, UserFunction, digest_of_functions, name_of
from faultscope.campaign.spec import Spec
from faultscope.engine.defence import Defence
from faultscope.engine.metrics.base import Metric, SummarizingMetric
from faultscope.engine.metrics.built_in import MetricFunction, metrics_of
from faultscope.engine.metrics.correction import Correction
from faultscope.engine.metrics.generation import Generation
from faultscope.engine.metrics.tasks import Tasks
from faultscope.engine.running.ranges import parse_defence
from faultscope.risk import Coefficients, load_coefficients
from faultscope.trials.defences import DefenceFunction, defences_of
from faultscope.trials.runner import scoring_metrics
from faultscope.trials.striking import FaultFunction


@dataclass(frozen=True)
class Functions:
    """A user's own functions, as given."""

    fault_model: FaultFunction | None = None
    metrics: Sequence[MetricFunction] = ()
    defences: Sequence[DefenceFunction] = ()
    timeout_s: float = DEFAULT_TIMEOUT_S

    @property
    def sha256(self) -> str | None:
        """Their digest, or None if there are none."""
        given: list[Callable[..., Any]] = [*filter(None, [self.fault_model]), *self.metrics, *self.defences]
        return digest_of_functions(given) if given else None

    @property
    def names(self) -> dict[str, object]:
        """Their names, as the spec's `functions` table."""
        return {
            "fault_model": name_of(self.fault_model) if self.fault_model else None,
            "metrics": [name_of(function) for function in self.metrics],
            "defences": [name_of(function) for function in self.defences],
        }


@dataclass(frozen=True)
class Supplied:
    fault_model: UserFunction | None
    metrics: tuple[Metric, ...]
    defences: tuple[Defence, ...]
    coefficients: Coefficients | None


def summarizing_metrics(spec: Spec) -> list[SummarizingMetric]:
    """The metrics that a spec's own keys ask for, and those that score its defences that correct."""
    metrics = _metrics_in(spec)
    if spec.defend:
        metrics.append(Correction(parse_defence(spec.defend)))
    return metrics


def _metrics_in(spec: Spec) -> list[SummarizingMetric]:
    metrics: list[SummarizingMetric] = []
    if spec.generation:
        metrics.append(Generation(spec.generation.prompts, spec.generation.tokens))
    if spec.probe.tasks:
        metrics.append(Tasks(harmless_on="one item" if spec.strikes_tasks else "all items"))
    return metrics


def supplied_for(spec: Spec, functions: Functions, *, in_file: bool) -> Supplied:
    if functions.defences and not in_file:
        raise InputError("A defence looks at the file, which these faults leave as it is.")
    metrics: list[Metric] = [*_metrics_in(spec)]
    metrics += metrics_of([*spec.metrics, *functions.metrics], functions.timeout_s)
    defences = defences_of(spec.defences and in_file, functions.defences, functions.timeout_s)
    if spec.defend:
        defences.append(parse_defence(spec.defend))
    scoring_metrics(metrics, defences)
    fault_model = functions.fault_model
    return Supplied(
        fault_model=UserFunction.of("fault model", fault_model, functions.timeout_s) if fault_model else None,
        metrics=tuple(metrics),
        defences=tuple(defences),
        coefficients=None if spec.coefficients is None else load_coefficients(spec.coefficients),
    )
