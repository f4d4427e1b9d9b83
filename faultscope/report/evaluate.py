"""`eval` in the terminal."""

import itertools
import math
from collections.abc import Sequence

from faultscope.quality.accuracy import TaskEvaluation
from faultscope.quality.perplexity import Evaluation, Gate
from faultscope.quality.ranking import TIE_SHARE, PairVerdict, Ranking, is_tie
from faultscope.report.text import (
    Lines,
    counted,
    headline,
    note_lines,
    number,
    percent,
    table,
)
from faultscope.report.version import ran_on

_FIGURES = {"kl_mean": "KL", "ppl_ratio": "the perplexity ratio", "accuracy": "accuracy"}
# Fewer tokens than this decide only pairs that lie far apart.
_FEW_TOKENS = 1000


def evaluation_lines(result: Evaluation) -> Lines:
    yield from gate_lines([result])
    if result.template_error:
        yield f"  {result.template_error}"
        return
    if result.ppl is None:
        yield headline(f"{result.model}: its logits are not finite, so it has no perplexity", good=False)
    else:
        yield headline(f"{result.model}: perplexity {with_error(result.ppl, result.ppl_error, 5)}")
    per_byte = "" if result.bits_per_byte is None else f"; {number(result.bits_per_byte, 4)} bits per byte"
    yield f"  {_conditions(result)}{per_byte}"
    if result.base is not None:
        yield from _divergence_lines(result)
    yield from note_lines(result.notes)


def _divergence_lines(result: Evaluation) -> Lines:
    if result.ppl_base is None:
        yield f"  against {result.base}: its logits are not finite, so nothing can be compared"
        return
    yield f"  against {result.base}: perplexity {number(result.ppl_base, 5)}"
    if result.ppl_ratio is None or result.kl_mean is None or result.top1_agreement is None:
        return
    yield (
        f"  ratio {with_error(result.ppl_ratio, result.ppl_ratio_error, 5)}, "
        f"KL {with_error(result.kl_mean, result.kl_error)} nats, "
        f"{counted(result.top1_changed or 0, 'top token')} changed "
        f"({percent(result.top1_agreement.estimate)} agree)"
    )
    if result.tokens_scored > 1 and result.kl_max:
        yield (
            f"  KL of single tokens: median {number(result.kl_median)}, 90% under {number(result.kl_p90)}, "
            f"99% under {number(result.kl_p99)}, worst {number(result.kl_max)}"
        )


def ranking_lines(ranking: Ranking) -> Lines:
    yield from gate_lines(ranking.models)
    ordered = sorted(ranking.models, key=lambda model: math.inf if model.kl_mean is None else model.kl_mean)
    verdicts = {frozenset((pair.a, pair.b)): pair for pair in ranking.pairs}
    neighbours = [(a, b, verdicts[frozenset((a.model, b.model))]) for a, b in itertools.pairwise(ordered)]
    if neighbours:
        yield headline(_answer(ranking, *neighbours[0]))
    for first, second, verdict in neighbours:
        yield f"  {_margin_sentence(first, second, verdict)}"
    yield ""
    yield from table(
        ("model", "KL (95% interval)", "median", "90%", "99%", "worst", "same top", "ppl ratio"),
        map(_ranking_row, ordered),
    )
    yield f"  against {ranking.base}; {_conditions(ordered[0])}"
    notes = [note for model in ranking.models for note in (model.template_error, *model.notes) if note]
    if ordered[0].tokens_scored < _FEW_TOKENS and not all(pair.better for pair in ranking.pairs):
        notes.append("So few tokens decide only pairs that lie far apart. See --long, --text and --chunks.")
    yield from note_lines(dict.fromkeys(notes))


def _answer(ranking: Ranking, first: Evaluation, second: Evaluation, verdict: PairVerdict) -> str:
    figures = f"KL from {ranking.base} is {kl_with_interval(first)}, against {kl_with_interval(second)}"
    if verdict.better is None:
        return f"no measurable difference between {first.model} and {second.model}: {figures}"
    if len(ranking.models) == 2:
        return f"{first.model} is better: {figures}"
    return f"{first.model} is {'best' if ranking.best else 'ahead'}: {figures} for {second.model}"


def _margin_sentence(first: Evaluation, second: Evaluation, verdict: PairVerdict) -> str:
    """Say by how much `first`, which has the lower KL, leads."""
    difference = verdict.kl_difference
    if difference is None or difference.estimate is None or first.kl_mean is None or second.kl_mean is None:
        if second.template_error:
            return f"The chat template of {second.model} fails."
        return f"The logits of {second.model} are not finite."
    if is_tie(first.kl_mean, second.kl_mean):
        return f"The KLs of {first.model} and {second.model} are within {TIE_SHARE:.0%}, which is a tie."
    gap = number(abs(difference.estimate))
    if difference.low is not None and difference.high is not None:
        low, high = sorted(
            math.copysign(1, difference.estimate) * end for end in (difference.low, difference.high)
        )
        gap += f" ({number(low)} to {number(high)})"
    chance = "" if verdict.better else ", which may be chance"
    return f"On the same tokens, {second.model} drifts {gap} more than {first.model}{chance}."


def _ranking_row(model: Evaluation) -> list[str]:
    quantiles = (model.kl_median, model.kl_p90, model.kl_p99, model.kl_max)
    agreement = percent(model.top1_agreement.estimate if model.top1_agreement else None)
    return [
        model.model,
        kl_with_interval(model),
        *map(number, quantiles),
        agreement,
        number(model.ppl_ratio, 4),
    ]


def gate_lines(models: Sequence[Evaluation | TaskEvaluation]) -> Lines:
    for model in models:
        if model.gates:
            decisive = [gate for gate in model.gates if gate.passed == model.passed]
            reasons = "; ".join(map(_gate_phrase, decisive))
            if isinstance(model, Evaluation) and model.template_error:
                reasons = "its chat template fails"
            yield headline(
                f"{model.model} {'passes' if model.passed else 'FAILS'}: {reasons}", good=model.passed
            )


def _gate_phrase(gate: Gate) -> str:
    if gate.value is None:
        return f"{_FIGURES[gate.key]} is not finite"
    sides = ("below", "no lower than") if gate.key == "accuracy" else ("above", "within")
    side = sides[gate.passed]
    return f"{_FIGURES[gate.key]} is {number(gate.value, 5)}, {side} the limit of {gate.limit:g}"


def _conditions(result: Evaluation) -> str:
    return f"{scored_phrase(result)}, {ran_on(result.backend, result.llama_cpp)}"


def scored_phrase(result: Evaluation) -> str:
    windows = counted(result.chunks, "chat turn" if result.chat else "window")
    return f"{counted(result.tokens_scored, 'token')} scored in {windows}"


def kl_with_interval(result: Evaluation) -> str:
    if result.kl_mean is None:
        return "template fails" if result.template_error else "not finite"
    if not result.kl_error:
        return number(result.kl_mean)
    return f"{number(result.kl_mean)} ({number(result.kl_low)} to {number(result.kl_high)})"


def with_error(value: float, error: float | None, digits: int = 3) -> str:
    return f"{number(value, digits)} +- {number(error, 2)}" if error else number(value, digits)
