"""A campaign's options, defined once for Python's arguments and the command line's flags."""

import os
from collections.abc import Iterable
from typing import Annotated, Any, NamedTuple, TypedDict, get_type_hints

from faultscope.base.arguments import as_list, either_spelling
from faultscope.base.errors import InputError, option
from faultscope.base.files import StrPath
from faultscope.base.functions import DEFAULT_TIMEOUT_S
from faultscope.campaign.spec import DEFAULT_TRIALS, GROUPINGS, PLACES, PRECISION_TRIALS, SAMPLINGS
from faultscope.campaign.supplied import Functions
from faultscope.engine.metrics.built_in import BUILT_IN, MetricFunction
from faultscope.engine.types import DEFAULT_TOKENS
from faultscope.layout.bitmap.selectors import Names, Numbers
from faultscope.layout.quants import BitClass
from faultscope.trials.defences import DefenceFunction
from faultscope.trials.striking import FaultFunction


class Option(NamedTuple):
    key: str
    """The key of the spec that it overrides."""
    flag: str | None = None
    """With its metavar, such as `--trials N`. None for an option that only Python has."""
    help: str = ""
    choices: tuple[str, ...] = ()
    repeats: bool = False


class CampaignOptions(TypedDict, total=False):
    """docs/campaigns.md describes them."""

    trials: Annotated[
        int | None,
        Option(
            "trials",
            "--trials N",
            f"Each model's total.  [default: {DEFAULT_TRIALS}, or {PRECISION_TRIALS} with --precision]",
        ),
    ]
    precision: Annotated[
        float | None,
        Option("precision", "--precision P", "Stop when the interval is within P times the estimate."),
    ]
    by: Annotated[str | None, Option("by", "--by", "Share the trials equally among these.", GROUPINGS)]
    seed: Annotated[int | None, Option("seed", "--seed S", "[default: 0]")]
    sampling: Annotated[str | None, Option("sampling", "--sampling", "[default: stratified]", SAMPLINGS)]
    screens: Annotated[
        bool | None,
        Option("screens", "--screens/--no-screens", "Use a census and screens.  [default: with --precision]"),
    ]
    risk: Annotated[
        bool | None,
        Option("risk", "--risk/--no-risk", "Stratify by risk score.  [default: with --precision]"),
    ]
    coefficients: Annotated[
        StrPath | None,
        Option("coefficients", "--coefficients FILE", "Score risk with a fit made by fit-risk."),
    ]
    at: Annotated[str | None, Option("faults.at", "--at", "What is struck.  [default: weights]", PLACES)]
    only: Annotated[
        Names, Option("faults.only", "--only CLASS", "Only this class of bit.", tuple(BitClass), repeats=True)
    ]
    tensors: Annotated[Names, Option("faults.tensors", "--tensor GLOB", "Only these tensors.", repeats=True)]
    roles: Annotated[
        Names, Option("faults.roles", "--role ROLE", "Only these roles, such as ffn_down.", repeats=True)
    ]
    layers: Annotated[
        Numbers, Option("faults.layers", "--layer N", "Only these layers, such as 0-5,9.", repeats=True)
    ]
    types: Annotated[
        Names,
        Option("faults.types", "--type TYPE", "Only tensors of these types, such as Q6_K.", repeats=True),
    ]
    fields: Annotated[
        Names, Option("faults.fields", "--field NAME", "Only these fields, such as d.", repeats=True)
    ]
    field_bits: Annotated[
        Numbers, Option("faults.field_bits", "--field-bit N", "Only these bits of a field.", repeats=True)
    ]
    fault: Annotated[
        str | FaultFunction | None,
        Option("faults.model", "--fault MODEL", "A fault model as in `inject`: burst:8.  [default: flip]"),
    ]
    sweep: Annotated[
        float | str | Iterable[float] | None,
        Option("faults.sweep", "--sweep RATE,...", "Sweep over these bit-error rates."),
    ]
    defences: Annotated[
        bool | DefenceFunction | Iterable[DefenceFunction] | None,
        Option("defences", "--defences/--no-defences", "Score the defences too.  [default: on]"),
    ]
    metrics: Annotated[
        str | MetricFunction | Iterable[str | MetricFunction] | None,
        Option("metrics", "--metric NAME", f"Also record one of: {', '.join(BUILT_IN)}.", repeats=True),
    ]
    tasks: Annotated[
        StrPath | None,
        Option("probe.tasks", "--tasks FILE", "Questions with known answers; `default` is a built-in set."),
    ]
    chat: Annotated[
        bool | None, Option("probe.chat", "--chat/--no-chat", "Put each task in the model's chat template.")
    ]
    defend: Annotated[
        str | None,
        Option("defend", "--defend range[:MARGIN]", "Run each fault again with every product clamped."),
    ]
    generate: Annotated[
        int | None, Option("generation.tokens", "--generate N", "Also generate N tokens from a few prompts.")
    ]
    prompts: Annotated[
        Names, Option("generation.prompts", "--prompt TEXT", "A prompt to generate from.", repeats=True)
    ]
    upset_rate: Annotated[
        float | None,
        Option("upset_rate", "--upset-rate FIT", "Upsets per Mbit in 10^9 hours, for failures per year."),
    ]
    text: Annotated[
        StrPath | None,
        Option("probe.text", "--text FILE", "The probe's text.  [default: a built-in passage]"),
    ]
    passage: Annotated[str | None, Option("probe.passage")]
    tokens: Annotated[
        int | None, Option("probe.tokens", "--tokens N", f"Tokens in the probe.  [default: {DEFAULT_TOKENS}]")
    ]
    windows: Annotated[
        int | None, Option("probe.windows", "--windows N", "Windows of --tokens each.  [default: 1]")
    ]
    threads: Annotated[
        int | None, Option("engine.threads", "--threads N", "Threads for each worker.  [default: its share]")
    ]
    gpu_layers: Annotated[
        int | None,
        Option("engine.gpu_layers", "--gpu-layers N", "Layers on the GPU, -1 for all.  [default: 0]"),
    ]
    kv_type: Annotated[
        str | None, Option("engine.kv_type", "--kv-type TYPE", "The KV cache's type.  [default: f16]")
    ]
    flash_attention: Annotated[
        bool | None,
        Option(
            "engine.flash_attention",
            "--flash-attention/--no-flash-attention",
            "[default: on for a quantized --kv-type]",
        ),
    ]
    repack: Annotated[
        bool | None,
        Option("engine.repack", "--repack/--no-repack", "Repack weights for the CPU.  [default: on]"),
    ]
    lanes: Annotated[
        int | None,
        Option(
            "engine.lanes", "--lanes N", "Faults in one pass.  [default: 1; on a GPU, by the model's size]"
        ),
    ]
    workers: Annotated[
        int | None, Option("workers", "--workers N", "[default: as cores, memory and GPUs allow]")
    ]
    function_timeout_s: float | None
    llama_cpp: StrPath | None

    # Other spellings of the options above.
    tensor: Names
    role: Names
    layer: Numbers
    type: Names
    field: Names
    field_bit: Numbers
    prompt: Names
    metric: str | MetricFunction | Iterable[str | MetricFunction] | None
    defence: bool | DefenceFunction | Iterable[DefenceFunction] | None


TYPES = get_type_hints(CampaignOptions)
OPTIONS: dict[str, Option] = {
    name: hint.__metadata__[0]
    for name, hint in get_type_hints(CampaignOptions, include_extras=True).items()
    if hasattr(hint, "__metadata__")
}


def split_options(options: CampaignOptions) -> tuple[dict[str, Any], Functions]:
    """What overrides the spec, by dotted key, and the user's functions, which a spec only names."""
    if unknown := options.keys() - TYPES.keys():
        raise TypeError(f"A campaign has no option {min(unknown)!r}.")
    given = {name: either_spelling(options, name) for name in OPTIONS}
    metrics = as_list(given["metrics"])
    fault_model = given.pop("fault") if callable(given["fault"]) else None
    defences = [] if isinstance(given["defences"], int) else as_list(given["defences"])
    if given["defences"] is not None and not isinstance(given["defences"], int):
        # Functions join whatever the spec has. An empty list asks for no defence at all.
        given["defences"] = None if defences else False
    if fault_model and given["sweep"] is not None:
        raise InputError("`sweep` brings its own fault model. Leave `fault` out.")
    if given["metrics"] is not None:
        given["metrics"] = [metric for metric in metrics if isinstance(metric, str)]
    timeout_s = options.get("function_timeout_s")
    functions = Functions(
        fault_model=fault_model,
        metrics=[metric for metric in metrics if not isinstance(metric, str)],
        defences=defences,
        timeout_s=DEFAULT_TIMEOUT_S if timeout_s is None else timeout_s,
    )
    overrides = {
        OPTIONS[name].key: os.fspath(value) if isinstance(value, os.PathLike) else value
        for name, value in given.items()
    }
    return overrides | {"functions": functions.names}, functions


def option_names() -> dict[str, str]:
    """For each key of a spec, what its caller calls the option that overrides it."""
    return {each.key: option(name) for name, each in OPTIONS.items()}
