"""A campaign's keywords, and the key of the spec that each overrides."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from faultscope.base.arguments import as_list
from faultscope.base.errors import option
from faultscope.base.files import StrPath
from faultscope.base.functions import DEFAULT_TIMEOUT_S
from faultscope.campaign.spec import Spec, make_spec
from faultscope.campaign.supplied import Supplied
from faultscope.engine.metrics.built_in import MetricFunction
from faultscope.engine.options import ProbeOptions, TaskOptions, TrialOptions
from faultscope.layout.bitmap.selectors import Names, Selectors
from faultscope.llamacpp.settings import EngineOptions, TuningOptions
from faultscope.trials.defences import DefenceLike
from faultscope.trials.striking import FaultFunction


class CampaignOptions(Selectors, TrialOptions, total=False):
    """Each overrides a key of the spec, which docs/reference/campaigns.md describes."""

    trials: int | None
    precision: float | None
    by: str | None
    seed: int | None
    sampling: str | None
    screens: bool | None
    risk: bool | None
    coefficients: StrPath | None
    at: str | None
    fault: str | FaultFunction | Iterable[str | FaultFunction] | None
    sweep: float | str | Iterable[float] | None
    defences: bool | DefenceLike | Iterable[DefenceLike] | None
    metrics: str | MetricFunction | Iterable[str | MetricFunction] | None
    defend: str | Iterable[str] | None
    generate: int | None
    prompts: Names
    upset_rate: float | None
    workers: int | None
    function_timeout_s: float | None


SPEC_KEYS = {
    **{name: name for name in CampaignOptions.__annotations__},
    **{name: f"probe.{name}" for name in ProbeOptions.__annotations__ | TaskOptions.__annotations__},
    **{name: f"engine.{name}" for name in EngineOptions.__annotations__ | TuningOptions.__annotations__},
    **{name: f"faults.{name}s" for name in Selectors.__annotations__},
    "only": "faults.only",
    "at": "faults.at",
    "fault": "faults.model",
    "sweep": "faults.sweep",
    "generate": "generation.tokens",
    "prompts": "generation.prompts",
}
# These are for the caller to say, and never for a spec.
del SPEC_KEYS["function_timeout_s"], SPEC_KEYS["llama_cpp"]


def read_options(
    table: Mapping[str, Any], options: CampaignOptions, origin: str | None
) -> tuple[Spec, Supplied]:
    """The spec with the options on top of it, and the user's functions, which a spec only names."""
    given: dict[str, Any] = {name: options.get(name) for name in SPEC_KEYS}
    metrics, faults = as_list(given["metrics"]), as_list(given.pop("fault"))
    timeout_s = options.get("function_timeout_s")
    timeout_s = DEFAULT_TIMEOUT_S if timeout_s is None else timeout_s
    own = Supplied.of_functions(
        fault_models=[fault for fault in faults if not isinstance(fault, str)],
        metrics=[metric for metric in metrics if not isinstance(metric, str)],
        defences=[] if isinstance(given["defences"], int) else as_list(given["defences"]),
        timeout_s=timeout_s,
    )
    if given["defend"] is not None:
        given["defend"] = as_list(given["defend"])
    if given["defences"] is not None and not isinstance(given["defences"], int):
        # Functions join whatever the spec has. An empty list asks for no defence at all.
        given["defences"] = None if own.defences else False
    if given["metrics"] is not None:
        given["metrics"] = [metric for metric in metrics if isinstance(metric, str)]
    overrides = {
        SPEC_KEYS[name]: os.fspath(value) if isinstance(value, os.PathLike) else value
        for name, value in given.items()
    }
    overrides["functions.metrics"] = [metric.name for metric in own.metrics]
    overrides["functions.defences"] = [defence.name for defence in own.defences]
    built_in = [fault for fault in faults if isinstance(fault, str)]
    if len(faults) > 1:
        overrides["faults.models"] = built_in
        overrides["functions.fault_models"] = [function.name for function in own.fault_models]
    elif built_in:
        overrides["faults.model"] = built_in[0]
    elif faults:
        overrides["functions.fault_model"] = own.fault_models[0].name
    typed_as = {key: option(name) for name, key in SPEC_KEYS.items()}
    spec = make_spec(table, overrides, origin=origin, typed_as=typed_as)
    return spec, own.with_built_ins(spec, timeout_s)
