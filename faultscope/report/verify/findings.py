"""The findings of `verify` in words: what differs, the evidence, and what to do."""

import itertools
import math
import os
from collections.abc import Sequence
from functools import singledispatch
from typing import NamedTuple

from msgspec.structs import replace

from faultscope.base.errors import option
from faultscope.base.system import system
from faultscope.layout.container.vocabulary import Token
from faultscope.report.lists import some
from faultscope.report.text import quoted_command
from faultscope.verification import findings
from faultscope.verification.records import Discrepancy, Operand, Verification

_SHOWN_BEFORE, _SHOWN_AFTER = 30, 50
_TOKENS_SHOWN = 3
_CONVERT = "Convert the checkpoint again, with a current converter."
_REPLACE = "If the file was not changed on purpose, download or convert it again."
_STEPS = {
    "pairing_left_out": "The rows of attn_q and attn_k are not in the pairs that llama.cpp's rope turns",
    "paired": "The rows of attn_q and attn_k were reordered, which this architecture's rope doesn't want",
    "shifted": "The norms' weights were shifted by 1, which this architecture doesn't want",
    "shift_left_out": "The norms' weights lack the 1 that a converter adds for this architecture",
}


class _Words(NamedTuple):
    message: str
    advice: str | None = None
    details: tuple[str, ...] = ()


def worded_verification(result: Verification) -> Verification:
    def worded(found: list[Discrepancy]) -> list[Discrepancy]:
        return [replace(each, **_words(each, result)._asdict()) for each in found]

    return replace(result, findings=worded(result.findings), warnings=worded(result.warnings))


@singledispatch
def _words(found: Discrepancy, result: Verification) -> _Words:
    """Those of the kinds that have no facts of their own."""
    return {
        "added": _Words("The file has a chat template, and the checkpoint has none to compare it with."),
        "changed": _Words(
            "The server has another chat template than when the baseline was recorded.",
            "If that is meant, record a new baseline.",
        ),
        "unproved": _Words(
            f"{result.against.capitalize()} also fails on the tiny model with which every build is tested."
        ),
    }[found.kind]


@_words.register
def _prompts(found: findings.PromptsDiffer, result: Verification) -> _Words:
    message = (
        f"{' and '.join(found.sides).capitalize()} make different prompts of {found.n_differing} of "
        f"{found.n_conversations} conversations, first of {found.conversation}."
    )
    n_alike = len(os.path.commonprefix([text or "" for text in found.prompts]))  # noqa: RUF071
    details = tuple(
        f"{side}: {f'no prompt, since {refusal}' if text is None else _excerpt(text, n_alike)}"
        for side, text, refusal in zip(found.sides, found.prompts, found.refusals, strict=True)
    )
    if found.kind == "rendering":
        cause = "The templates are alike, but llama.cpp and transformers render them differently."
        return _Words(f"{message} {cause}", None, details)
    if found.software is None:
        advice = "Convert again, or give llama.cpp the checkpoint's template with --chat-template-file."
    elif found.has_markers:
        advice = "Ollama uses a template of its own, which has all of the file's markers."
    elif _is_ollama(found.software):
        advice = "Give the model a TEMPLATE in its Modelfile that spells turns as the file's does."
    else:
        advice = "Unless that is meant, restart the server without a template of its own."
    return _Words(message, advice, details)


def _excerpt(text: str, index: int) -> str:
    start, end = max(index - _SHOWN_BEFORE, 0), index + _SHOWN_AFTER
    return f"{'...' if start else ''}{text[start:end]!r}{'...' if end < len(text) else ''}"


def _listed(tokens: Sequence[Token], separator: str = ", ") -> str:
    return separator.join(f"{token.id} {token.text or ''!r}" for token in tokens)


@_words.register
def _split(found: findings.TokensDiffer, result: Verification) -> _Words:
    ours, theirs = found.sides
    cause, advice, _ = _split_cause(found)
    return _Words(
        f"{ours.capitalize()} and {theirs} tokenize {found.text!r} differently. {cause}".rstrip(),
        advice,
        tuple(
            f"{side}: {_listed(tokens, ' ') or 'no tokens'}"
            for side, tokens in zip(found.sides, found.tokens, strict=True)
        ),
    )


def _split_cause(found: findings.TokensDiffer) -> _Words:
    if found.splitters:
        stored, fitting = found.splitters
        cause = f"{found.key} is {stored or 'absent'}, where {fitting} fits the checkpoint."
        return _Words(cause, _overriding({str(found.key): fitting}))
    if found.by_rules:
        return _Words("The vocabularies are alike, so they split text by different rules.", _CONVERT)
    match found.kind:
        case "normalization":
            return _Words("llama.cpp doesn't normalize Unicode, as the checkpoint's tokenizer does.")
        case "rare_text":
            return _Words(
                "No key mends that: llama.cpp's own tokenizer departs from transformers' on such rare text."
            )
        case "overruled":
            return _Words("The file follows tokenizer.json, which that class overrules.")
        case "merges" if found.n_merges_lost:
            lost = f"{found.n_merges_lost:,} of the checkpoint's {found.n_merges:,} merges"
            return _Words(f"The file lacks {lost}.", _CONVERT)
        case "merges":
            return _Words("The file has other merges, or has them in another order.", _CONVERT)
        case "marker":
            cause = f"The file types that marker as {found.marker_type}, so llama.cpp doesn't look for it."
            return _Words(cause if found.marker_type else "", _CONVERT)
    return _Words("")


def _overriding(values: dict[str, int | float | str]) -> str:
    settings = [f"{key}={type(value).__name__}:{str(value).lower()}" for key, value in values.items()]
    flags = system.command_line(word for setting in settings for word in ("--override-kv", setting))
    return f"Convert the checkpoint again, or run llama.cpp with: {flags}"


@_words.register
def _other_tokens(found: findings.OtherTokens, result: Verification) -> _Words:
    ours, theirs = (_listed(tokens) or "nothing" for tokens in (found.ours, found.theirs))
    match found.job:
        case "ending":
            message = f"The checkpoint ends generation at {theirs}, and llama.cpp goes on."
        case "eos":
            message = f"The file's EOS is {ours}, and the checkpoint's is {theirs}."
        case "opening":
            message = f"The file puts {ours} before a text, and the checkpoint {theirs}."
        case "bos":
            message = f"The file's BOS, which its template writes, is {ours}, not {theirs}."
        case "id":
            message = (
                f"The vocabularies differ in {found.n_differing:,} of their tokens. The first is {ours} in "
                f"the file, and {found.theirs[0].text!r} in the checkpoint."
            )
    return _Words(message, _CONVERT)


@_words.register
def _tensor(found: findings.WrongTensor, result: Verification) -> _Words:
    predicate, advice, _ = _tensor_predicate(found)
    message = f"{found.tensor} {predicate}."
    if not found.n_harmless:
        return _Words(message, advice)
    more = f" and {found.n_harmless - 1:,} more like it" if found.n_harmless > 1 else ""
    return _Words(f"{message} The sides agree all the same where this tensor{more} is used.")


def _tensor_predicate(found: findings.WrongTensor) -> _Words:
    source = f"the checkpoint's {some(found.sources, 1)}"
    match found.kind:
        case "scaled":
            return _Words(f"is {found.scale:.3g} times {source}", _CONVERT)
        case "coarser":
            advice = "Quantize from the checkpoint, not from a quantized file."
            return _Words(f"is {found.gap:.1%} from {source}, more than {found.type} rounds by", advice)
        case "damaged":
            extent = f"{100 * (found.share or 0):.2g}% of its weights, first in row {found.first_row:,}"
            return _Words(f"differs from {source} in {extent}", _REPLACE)
        case "retrained":
            return _Words(f"is near {source}, but no rounding of it", _REPLACE)
        case "other_tensor":
            instead = f", not {found.named_source}" if found.named_source else ""
            return _Words(f"holds {source}{instead}", _CONVERT)
        case "rearranged":
            return _Words(f"holds {source}, but not as other layers do", _CONVERT)
        case "left_out":
            return _Words(f"is not in the file, though the checkpoint has {found.named_source}", _CONVERT)
    advice = _REPLACE if found.kind == "unrelated" else _CONVERT
    return _Words("is no rounding of any of the checkpoint's tensors", advice)


def _layer_ranges(layers: Sequence[int]) -> str:
    """Such as `layer 3` or `layers 0-5, 9`."""
    runs = [
        [layer for _, layer in run] for _, run in itertools.groupby(enumerate(layers), lambda p: p[1] - p[0])
    ]
    spans = ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
    return f"layer{'s' if layers[1:] else ''} {spans}"


def _places(found: findings.Parting) -> str:
    names = [_layer_ranges(found.layers)] if found.layers else []
    return " and ".join([*names, "the logits"] if found.in_logits else names)


@_words.register
def _parting(found: findings.Parting, result: Verification) -> _Words:
    if found.kind == "graph":
        return _Words(
            f"With {result.against}, more than rounding differs in {_places(found)}, but no single operation "
            "is wrong.",
            "A kernel that fuses several operations is wrong, or the builds' graphs differ. "
            "Report it with this output, and meanwhile use another build.",
        )
    message = (
        f"The sides part in {_places(found)}, by up to {found.error:.2g} against a tolerance of "
        f"{found.tolerance:g}"
    )
    if found.tensor:
        return _Words(f"{message}, where the named tensors are used.")
    return _Words(
        f"{message}, and no tensor or key explains it.",
        "Convert the checkpoint again with a current converter. If that changes nothing, llama.cpp computes "
        "this architecture otherwise than transformers does: report this output to it.",
    )


@_words.register
def _explained(found: findings.Explained, result: Verification) -> _Words:
    def shown(value: object) -> str:
        return "absent" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)

    keys = (
        f"{m.key} is {shown(m.stored)} where the checkpoint has {shown(m.expected)}" for m in found.mismatches
    )
    cause = _STEPS[found.step] if found.step else ", and ".join(keys)
    if found.error is None:
        return _Words(f"{cause}. That changes nothing on this text.")
    return _Words(
        f"{cause}. That changes {_places(found)}: put right, the largest error falls from {found.error:.2g} "
        f"to {found.error_after:.2g}.",
        _CONVERT if found.step else _overriding({each.key: each.expected for each in found.mismatches}),
    )


@_words.register
def _window(found: findings.UntestedWindow, result: Verification) -> _Words:
    return _Words(
        f"{found.n_tokens:,} tokens don't get far past the sliding window of {found.window:,}, so it is "
        "untested.",
        f"To test it, give {option('tokens')} {found.n_tokens_needed}.",
    )


@_words.register
def _unrepeatable(found: findings.Unrepeatable, result: Verification) -> _Words:
    place = "the logits" if found.layer is None else f"layer {found.layer}"
    return _Words(
        f"The same input gives two answers with {result.against}, first in {place}, where "
        f"{found.n_differing:,} of {found.n_numbers:,} numbers differ by up to "
        f"{found.largest_difference:.2g}.",
        "Run this again. If the place moves, suspect the hardware: its memory, heat, power or clock. If it "
        "stays, suspect a race in a kernel.",
    )


@_words.register
def _kernel(found: findings.WrongKernel, result: Verification) -> _Words:
    def shown(operand: Operand) -> str:
        return f"{operand.name}: {operand.type} {list(operand.shape)}"

    assert result.llama_cpp
    operation, build = found.operation, result.llama_cpp
    place = "after the last layer" if found.layer is None else f"in layer {found.layer}"
    return _Words(
        f"{operation.op} is wrong with {result.against}, first at {found.tensor} {place}. "
        f"That kernel is wrong in {found.n_wrong:,} of its {found.n_runs:,} operations.",
        "Paste these lines into a bug report, and meanwhile use another build or device.",
        (
            f"op:        {operation.op} on {operation.backend}, with {result.against}",
            *(f"src{index}:      {shown(source)}" for index, source in enumerate(operation.sources)),
            f"dst:       {shown(operation.result)}",
            f"model:     {found.architecture} {found.label or ''}".rstrip(),
            f"batch:     {operation.n_tokens}",
            f"error:     {operation.error:.3g} of a row's norm; rounding explains {operation.tolerance:.3g}",
            f"reference: the same inputs on the CPU of {build.build} (ggml {build.ggml})",
        ),
    )


@_words.register
def _rounding(found: findings.CostlyRounding, result: Verification) -> _Words:
    return _Words(
        f"Both sides are right, yet their logits lie a KL of {found.kl:.2g} apart: they round the "
        f"activations that meet {found.tensor} ({found.type}) differently.",
        "Kernels round less for a tensor in Q8_0, and least for one in F16.",
    )


@_words.register
def _damaged(found: findings.DamagedFile, result: Verification) -> _Words:
    return _Words(
        "The file itself is damaged, so a server that loads it will be too.",
        f"Mend it before any restart: {quoted_command('faultscope', 'check', found.argument)} says where "
        "and how.",
    )


def _is_ollama(software: str) -> bool:
    return software.split()[0] == "Ollama"


def _source(found: findings.ServerDiffers) -> str:
    return "the baseline" if found.by_baseline else "the file"


@_words.register
def _server(found: findings.ServerDiffers, result: Verification) -> _Words:
    if found.kind == "other_build":
        message = f"The baseline is of {found.expected}, and the server is now {found.found}."
        return _Words(message, "Record a new baseline.")
    if found.kind == "count":
        return _Words(
            f"llama.cpp makes {found.expected} tokens of {found.text!r}, and the server makes {found.found}.",
            "Ollama has tokenizers of its own, which may take a missing key otherwise.",
        )
    advice = "Restart the server with this file as its --model."
    if _is_ollama(found.software):
        advice = "Ollama keeps a copy of its own. Replace it with `ollama create`, and restart Ollama."
    details = f"{_source(found)}: {found.expected}", f"the server: {found.found}"
    return _Words(f"The server is serving another file than {_source(found)} describes.", advice, details)


@_words.register
def _drift(found: findings.ServerDrifts, result: Verification) -> _Words:
    restart = "Restart the server."
    if _is_ollama(found.software):
        stop = quoted_command("ollama", "stop", str(found.served))
        restart = f"Restart Ollama, or have it load the model anew with {stop}."
    message = "The server no longer computes what it did when it was recorded"
    if found.kind == "steady_change":
        return _Words(
            f"{message}. The drift of {found.drift:.2g} is small, but it is the same each time, so other "
            "requests don't explain it.",
            f"{restart} If its options or its hardware were changed on purpose, record a new baseline "
            "instead.",
        )
    advice = None
    if found.stage == "memory":
        advice = (
            f"{restart} If that doesn't help, check its own copy of the file, and whether it applies an "
            "adapter or quantizes its cache."
        )
    if not found.by_baseline and advice:
        message = "The file shows no damage, but the server doesn't compute what it computes"
    elif not found.by_baseline:
        message = "The server doesn't compute what the file does"
    ours, theirs = map(_likeliest, found.predictions)
    return _Words(
        f"{message}: the drift is {found.drift:.2g}, and rounding explains {found.tolerance:.2g}.",
        advice,
        (f"after {found.prompt!r}", f"{_source(found)}: {ours}", f"the server: {theirs}"),
    )


def _likeliest(prediction: dict[str, float]) -> str:
    if not all(map(math.isfinite, prediction.values())):
        return "numbers that are not finite"
    shown = list(prediction.items())[:_TOKENS_SHOWN]
    return ", ".join(f"{name!r} {probability:.3f}" for name, probability in shown) or "no text"
