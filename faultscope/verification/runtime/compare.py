"""Does a second build of llama.cpp, or a GPU, compute what our build computes on the CPU?"""

import math
import tempfile
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from faultscope.base.errors import BuildError, EngineError, InputError, option
from faultscope.layout.container import Model
from faultscope.llamacpp.builds import proved
from faultscope.llamacpp.settings import Settings
from faultscope.verification.findings import CostlyRounding, Parting, Unrepeatable, WrongKernel
from faultscope.verification.gguf_side import GgufSide
from faultscope.verification.layers import layer_errors, logit_error
from faultscope.verification.records import Discrepancy, Operation, Verification
from faultscope.verification.runtime.operations import Following, Lead, follow, lead
from faultscope.verification.samples import TEXTS, passage_tokens
from faultscope.verification.sides import Activations, Stimulus
from faultscope.verification.texts import first_split

# ggml turns to its kernels for large batches at 32 rows, and for attention at 64.
DEFAULT_TOKENS = 64
_N_LOGITS = 32
_MARGIN = 4
_NOTICEABLE_KL = 0.02


def against_runtime(model: Model, ours: Settings, theirs: Settings, n_tokens: int | None) -> Verification:
    """`ours` is taken to be right."""
    n_tokens = DEFAULT_TOKENS if n_tokens is None else n_tokens
    longest = model.hyperparameter("context_length") or n_tokens + 1
    if n_tokens >= longest:
        raise InputError(f"{option('tokens')} must be from 2 to {longest - 1:,} for {model.name}.")
    name, failed_proof = _name(theirs, ours)
    with (
        tempfile.TemporaryDirectory(prefix="faultscope-") as scratch,
        GgufSide(model, ours, name="our build") as leader,
        GgufSide(model, theirs, name=name, proves=False) as follower,
    ):
        result = Verification(model=model.name, against=name, llama_cpp=leader.build)
        notebook = Path(scratch) / "operations"
        stimulus = Stimulus(passage_tokens(leader, n_tokens), max(n_tokens - _N_LOGITS, 0))
        led = leader.call(lead, stimulus, notebook)
        if not np.isfinite(led.activations.logits).all():
            raise InputError(
                f"{model.name} gives numbers that are not finite on the CPU, so it can't test a runtime. "
                "Run `faultscope check` on it."
            )
        try:
            following = follower.call(follow, stimulus, led, notebook)
        except EngineError as error:
            raise EngineError(f"{model.name} runs with our build, but not {name}. {error}") from None
        result.compared["tokens"] = f"{len(TEXTS)} texts"
        if split := first_split(leader, follower, TEXTS):
            result.findings.append(split)
    n_judged = len(following.operations)
    n_run = n_judged + following.n_passed_over
    result.compared["layer"] = f"{n_judged:,} of {n_run:,} operations, on {n_tokens} tokens and on one"
    result.compared["logits"] = f"{len(led.activations.logits)} tokens"
    _compare_repeats(result, following.passes)
    _compare_operations(result, model, following.operations)
    _compare_layers(result, model, ours, stimulus, led, following)
    if not result.findings:
        _note_costly_rounding(result, following.operations)
    if failed_proof and not result.findings:
        raise failed_proof
    if failed_proof:
        result.warnings.append(Discrepancy(stage="layer", kind="unproved"))
    return result


def _name(theirs: Settings, ours: Settings) -> tuple[str, BuildError | None]:
    """A build that fails its proof is still run, since a faulty kernel is one way to fail it."""
    failure = None
    try:
        build = f"the build {proved(theirs.llama_cpp).build}"
    except BuildError as error:
        build, failure = "the other build", error
    if not theirs.gpu_layers:
        return build, failure
    return "the GPU" if theirs.llama_cpp == ours.llama_cpp else f"{build} on the GPU", failure


def _compare_repeats(result: Verification, passes: Sequence[Activations]) -> None:
    first, second = ([*each.layers, each.logits] for each in passes)
    differing = [
        index for index, pair in enumerate(zip(first, second, strict=True)) if not np.array_equal(*pair, True)
    ]
    result.compared["memory"] = "the same pass twice, bit for bit"
    if differing:
        index = differing[0]
        layer = index if index < len(first) - 1 else None
        one, other = first[index], second[index]
        result.findings.append(
            Unrepeatable(
                stage="memory",
                kind="unrepeatable",
                layer=layer,
                n_differing=int(np.count_nonzero(one != other)),
                n_numbers=one.size,
                largest_difference=float(np.abs(one - other).max()),
            )
        )


def _compare_operations(result: Verification, model: Model, operations: Sequence[Operation]) -> None:
    """One finding for each kernel: the first time that it is wrong."""
    by_kernel, n_runs = defaultdict(list), Counter(map(_kernel, operations))
    for each in operations:
        if each.parts:
            by_kernel[_kernel(each)].append(each)
    result.operations = [wrong[0] for wrong in by_kernel.values()]
    if not by_kernel and operations:
        closest = max(operations, key=lambda each: each.error / each.tolerance)
        share = closest.error / closest.tolerance
        result.compared["layer"] += f"; {closest.op} comes closest to its tolerance, at {share:.0%}"
    for first, *later in by_kernel.values():
        weight = next((source for source in first.sources if source.is_weight), first.result)
        result.findings.append(
            WrongKernel(
                stage="logits" if first.layer is None else "layer",
                kind="operation",
                layer=first.layer,
                tensor=weight.name,
                operation=first,
                n_wrong=1 + len(later),
                n_runs=n_runs[_kernel(first)],
                architecture=model.architecture,
                label=model.label.name if model.label else None,
            )
        )


def _kernel(operation: Operation) -> tuple[str, str, str]:
    return operation.op, operation.backend, operation.sources[0].type


def _compare_layers(
    result: Verification,
    model: Model,
    ours: Settings,
    stimulus: Stimulus,
    led: Lead,
    following: Following,
) -> None:
    """This finds what no single operation shows: a fused kernel, or a graph that is built wrongly."""
    # Some builds give the last layer's output another name. It then counts as part of the head.
    n_layers = min(len(led.activations.layers), len(following.passes[0].layers))
    expected, found = (
        each._replace(layers=each.layers[:n_layers]) for each in (led.activations, following.passes[0])
    )
    measured = layer_errors(expected, found, 0.0)
    result.layers = [replace(each, tolerance=led.layer_tolerances[each.layer]) for each in measured]
    result.logits = logit_error(
        expected, found, math.hypot(led.logit_tolerance, *led.layer_tolerances[n_layers:])
    )
    if any(finding.stage != "tokens" for finding in result.findings):
        return
    if any(each.parts for each in result.layers):
        # Some layers magnify rounding. Our own other kernels show by how much.
        other_kernels = replace(ours, flash_attention=not ours.flash_attention, repack=False)
        with GgufSide(model, other_kernels) as control:
            rounding = layer_errors(led.activations, control.run(stimulus, led.activations), 0.0)
        result.layers = [
            replace(each, tolerance=max(each.tolerance, _MARGIN * own.error))
            for each, own in zip(result.layers, rounding, strict=False)
        ]
    parting = [each.layer for each in result.layers if each.parts]
    if parting or result.logits.parts:
        result.findings.append(
            Parting(
                stage="layer" if parting else "logits",
                kind="graph",
                layer=parting[0] if parting else None,
                layers=parting,
                in_logits=not parting,
            )
        )


def _note_costly_rounding(result: Verification, operations: Sequence[Operation]) -> None:
    """Two sound runtimes can give a model quite different perplexities, if its head meets outliers."""
    heads = [each for each in operations if each.layer is None and each.op == "MUL_MAT"]
    if heads and result.logits and result.logits.kl > _NOTICEABLE_KL:
        weight = heads[0].sources[0]
        result.warnings.append(
            CostlyRounding(
                stage="logits", kind="rounding", tensor=weight.name, type=weight.type, kl=result.logits.kl
            )
        )
