"""What a campaign needs that its results file doesn't hold: code, and the contents of other files."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from faultscope.base.functions import DEFAULT_TIMEOUT_S, UserFunction, digest_of_functions, name_of
from faultscope.campaign.spec import Spec
from faultscope.engine.built_in_defences import parse_defences
from faultscope.engine.defence import Defence
from faultscope.engine.metrics.base import Metric, SummarizingMetric
from faultscope.engine.metrics.built_in import MetricFunction, metrics_of
from faultscope.engine.metrics.generation import Generation
from faultscope.engine.metrics.tasks import Tasks
from faultscope.risk import Coefficients, load_coefficients
from faultscope.trials.defences import DefenceLike, defence_name, defences_of, hooks_of
from faultscope.trials.runner import scoring_metrics
from faultscope.trials.striking import FaultFunction


@dataclass(frozen=True)
class Functions:
    """A user's own functions, as given."""

    fault_models: Sequence[FaultFunction] = ()
    metrics: Sequence[MetricFunction] = ()
    defences: Sequence[DefenceLike] = ()
    timeout_s: float = DEFAULT_TIMEOUT_S

    @property
    def sha256(self) -> str | None:
        """Their digest, or None if there are none."""
        hooks = [hook for defence in self.defences for hook in hooks_of(defence).values()]
        given: list[Callable[..., Any]] = [*self.fault_models, *self.metrics, *hooks]
        return digest_of_functions(given) if given else None

    def names(self, *, several_faults: bool) -> dict[str, object]:
        """Their names, as the spec's `functions` table."""
        faults = [name_of(function) for function in self.fault_models]
        return {
            "fault_model": faults[0] if faults and not several_faults else None,
            "fault_models": faults if several_faults else [],
            "metrics": [name_of(function) for function in self.metrics],
            "defences": [defence_name(defence) for defence in self.defences],
        }


@dataclass(frozen=True)
class Supplied:
    fault_models: tuple[UserFunction, ...]
    metrics: tuple[Metric, ...]
    defences: tuple[Defence, ...]
    coefficients: Coefficients | None

    def function_for(self, spec: Spec) -> UserFunction | None:
        """The user's fault model of a spec that has only one, if it is theirs."""
        return next((each for each in self.fault_models if each.name == spec.functions.fault_model), None)


def summarizing_metrics(spec: Spec) -> list[SummarizingMetric]:
    """The metrics that a spec's own keys ask for."""
    metrics: list[SummarizingMetric] = []
    if spec.generation:
        metrics.append(Generation(spec.generation.prompts, spec.generation.tokens))
    if spec.probe.tasks:
        metrics.append(Tasks(harmless_on="one item" if spec.strikes_tasks else "all items"))
    return metrics


def supplied_for(spec: Spec, functions: Functions, *, in_file: bool) -> Supplied:
    metrics: list[Metric] = [*summarizing_metrics(spec)]
    metrics += metrics_of([*spec.metrics, *functions.metrics], functions.timeout_s)
    defences = defences_of(spec.defences and in_file, functions.defences, functions.timeout_s)
    defences += parse_defences(spec.defend)
    scoring_metrics(metrics, defences)
    return Supplied(
        fault_models=tuple(
            UserFunction.of("fault model", each, functions.timeout_s) for each in functions.fault_models
        ),
        metrics=tuple(metrics),
        defences=tuple(defences),
        coefficients=None if spec.coefficients is None else load_coefficients(spec.coefficients),
    )
