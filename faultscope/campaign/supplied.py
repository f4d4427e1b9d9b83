"""What a campaign needs that its results file doesn't hold: code, and the contents of other files."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from faultscope.base.functions import DEFAULT_TIMEOUT_S, UserFunction, digest_of_functions
from faultscope.campaign.spec import Spec
from faultscope.engine.built_in_defences import parse_defences
from faultscope.engine.defence import Defence
from faultscope.engine.metrics.base import Metric, SummarizingMetric
from faultscope.engine.metrics.built_in import MetricFunction, metrics_of
from faultscope.engine.metrics.generation import Generation
from faultscope.engine.metrics.tasks import Tasks
from faultscope.risk import Coefficients, load_coefficients
from faultscope.trials.defences import DefenceLike, FileChecks, hooks_of, own_defences
from faultscope.trials.runner import scoring_metrics
from faultscope.trials.striking import FaultFunction


@dataclass(frozen=True)
class Supplied:
    fault_models: tuple[UserFunction, ...] = ()
    metrics: tuple[Metric, ...] = ()
    defences: tuple[Defence, ...] = ()
    functions_sha256: str | None = None
    """The digest of the user's functions, if there are any."""
    coefficients: Coefficients | None = None

    @staticmethod
    def of_functions(
        fault_models: Sequence[FaultFunction],
        metrics: Sequence[MetricFunction],
        defences: Sequence[DefenceLike],
        timeout_s: float,
    ) -> "Supplied":
        """A user's own functions, packed for the workers."""
        hooks = [hook for defence in defences for hook in hooks_of(defence).values()]
        every: list[Callable[..., Any]] = [*fault_models, *metrics, *hooks]
        return Supplied(
            fault_models=tuple(UserFunction.of("fault model", each, timeout_s) for each in fault_models),
            metrics=tuple(metrics_of(metrics, timeout_s)),
            defences=tuple(own_defences(defences, timeout_s)),
            functions_sha256=digest_of_functions(every) if every else None,
        )

    def with_built_ins(self, spec: Spec, timeout_s: float = DEFAULT_TIMEOUT_S) -> "Supplied":
        """Add all that a spec's own keys ask for."""
        metrics = (*summarizing_metrics(spec), *metrics_of(spec.metrics, timeout_s), *self.metrics)
        file_checks = [FileChecks()] if spec.defences and spec.faults.in_file else []
        defences = (*file_checks, *self.defences, *parse_defences(spec.defend))
        scoring_metrics(metrics, defences)
        coefficients = None if spec.coefficients is None else load_coefficients(spec.coefficients)
        return replace(self, metrics=metrics, defences=defences, coefficients=coefficients)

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
