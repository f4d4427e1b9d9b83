"""`blame` in the terminal and as a page."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from faultscope.attribution.records import Blame, Drift, GroupBlame, Part, Suggestion, TensorBlame
from faultscope.attribution.summary import same_kl
from faultscope.base.paths import by_file_name, file_name
from faultscope.base.system import system
from faultscope.layout.bitmap.roles import layer_of
from faultscope.report.evaluate import kl_with_interval, with_error
from faultscope.report.html import render
from faultscope.report.text import (
    Lines,
    counted,
    headline,
    note_lines,
    number,
    percent,
    size,
    table,
)
from faultscope.report.version import ran_on

_N_SHOWN = 10
_N_LAYERS_SHOWN = 5
# The worst tensor is named as the cause only if it has this share of the drift.
_LARGE_SHARE = 0.25
# The floor is mentioned if, summed over the parts, it makes this share of the whole.
_NOTABLE_FLOOR = 0.1
_COLUMNS = ("KL alone", "share", "saves", "KL per MB")


def blame_lines(result: Blame, *, everything: bool = False) -> Lines:
    yield headline(answer(result))
    yield f"  {conditions(result)}"
    if result.tensors or result.groups:
        yield from _blame_tables(result, everything)
        yield ""
        yield remainder_sentence(result)
    for suggestion in result.suggestions:
        yield ""
        yield from _suggestion_lines(result, suggestion, everything)
    yield from note_lines(notes(result))


def _blame_tables(result: Blame, everything: bool) -> Lines:
    parts = worst_first(result)
    shown = parts if everything else parts[:_N_SHOWN]
    yield ""
    rows = (
        (part_name(part), part.type if isinstance(part, TensorBlame) else "", *_cells(part)) for part in shown
    )
    yield from table(("tensor", "type", *_COLUMNS), rows, align="llrrrr")
    if len(shown) < len(parts):
        yield f"  and {len(parts) - len(shown):,} more; --all lists them"
    yield ""
    yield from table(
        ("role", "KL summed", *_COLUMNS[1:]), ((each.role, *_cells(each)) for each in result.by_role)
    )
    layers = [each for each in result.by_layer if each.layer is not None]
    if layers and not result.groups:
        layers = layers if everything else sorted(layers, key=_rank)[:_N_LAYERS_SHOWN]
        heading = "layer" if everything else "worst layers"
        yield ""
        yield from table(
            (heading, "KL summed", *_COLUMNS[1:]), ((str(each.layer), *_cells(each)) for each in layers)
        )


def _suggestion_lines(result: Blame, suggestion: Suggestion, everything: bool) -> Lines:
    first, *more = suggestion_sentences(result, suggestion)
    yield headline(first, good=is_good(result, suggestion))
    yield from (f"  {sentence}" for sentence in more)
    yield f"  {suggestion_conditions(suggestion)}"
    largest = sorted(suggestion.changes, key=lambda change: -abs(change.n_bytes_added))[:_N_LAYERS_SHOWN]
    shown = suggestion.changes if everything else largest
    if shown:
        rows = ((each.name, each.before, each.after, signed_size(each.n_bytes_added)) for each in shown)
        yield ""
        yield from table(("tensor", "was", "becomes", "size"), rows, align="lllr")
    if len(shown) < len(suggestion.changes):
        yield f"  and {len(suggestion.changes) - len(shown):,} more changes"
    yield ""
    yield "To build it:"
    yield f"  {suggestion.command}"


def answer(result: Blame) -> str:
    parts = worst_first(result)
    if not parts:
        return f"No tensor of {result.model} differs from the source's, of those that a text reads."
    worst, name = parts[0], part_name(parts[0])
    if worst.kl_mean is None:
        return f"With {name} of {result.model} in the source, the logits are not finite."
    figures = f"KL {kl_text(worst)} alone, and {kl_text(result)} for the whole file"
    if worst.share is None:
        return f"The worst of {result.model} is {name}: {figures}."
    if worst.share < _LARGE_SHARE:
        return (
            f"The drift of {result.model} is spread out. "
            f"The worst is {name}, with {worst.share:.0%} of it: {figures}."
        )
    amount = f"{worst.share:.0%} of" if worst.share < 1 else "as much as all"
    return f"{name} causes {amount} the drift of {result.model}: {figures}."


def conditions(result: Blame) -> str:
    scored = f"{counted(result.tokens_scored, 'token')} scored in each of {counted(result.n_runs, 'run')}"
    return f"against {result.source}; {scored}, {ran_on(result.backend, result.llama_cpp)}"


def remainder_sentence(result: Blame) -> str:
    remainder = result.remainder
    if remainder.share is None or remainder.kl_mean is None:
        return "The parts can't be held against the whole file's KL."
    if not same_kl(result.kl_mean, result.kl_all_swapped):
        why = "is partly due to other differences between the files"
    elif abs(remainder.kl_mean) <= 2 * (remainder.kl_error or 0):
        why = "could be chance"
    elif remainder.kl_mean > 0:
        why = "comes from errors that reinforce each other"
    else:
        why = "comes from errors that overlap or cancel"
    explained = f"The parts sum to {1 - remainder.share:.0%} of the whole."
    return f"{explained} The remainder, {kl_text(remainder)}, {why}."


def suggestion_sentences(result: Blame, suggestion: Suggestion) -> list[str]:
    """How it does against the model and against the plain mix, with the answer first."""
    plain, figures = (
        suggestion.plain,
        f"KL {kl_with_interval(suggestion.recipe)} in {size(suggestion.n_bytes)}",
    )
    of_model = f"{kl_with_interval(suggestion.model)} in {size(result.n_bytes)}"
    if plain and not plain.beaten:
        return [
            f"No recipe was found that measurably beats plain {plain.label}, which has {figures}.",
            f"{file_name(suggestion.path)} holds the types of that mix. The model has {of_model}.",
        ]
    verdict = {
        "recipe": "The recipe is better",
        "model": "The recipe is worse than the model",
        None: "The recipe is no better than the model, as far as can be measured",
    }[suggestion.better]
    if plain is None:
        return [
            f"{verdict}: {figures}, against {of_model}.",
            "None of llama-quantize's own mixes is that small.",
        ]
    of_plain = f"{kl_with_interval(plain.scores)} in {size(plain.n_bytes)}"
    if suggestion.size_limit < result.n_bytes:
        return [
            f"The recipe is better than plain {plain.label}: {figures}, against {of_plain}.",
            f"The model, which is larger, has {of_model}.",
        ]
    return [
        f"{verdict}: {figures}, against {of_model}.",
        f"It beats plain {plain.label}, which has {of_plain}.",
    ]


def is_good(result: Blame, suggestion: Suggestion) -> bool | None:
    """Whether it is better or worse than what the user could have had in its size. None for neither."""
    if suggestion.plain and not suggestion.plain.beaten:
        return None
    if suggestion.plain and suggestion.size_limit < result.n_bytes:
        return True
    return {"recipe": True, "model": False, None: None}[suggestion.better]


def suggestion_conditions(suggestion: Suggestion) -> str:
    return (
        f"built, and judged on {counted(suggestion.recipe.tokens_scored, 'token')} of a text that it was not "
        f"fitted to; {suggestion.n_bytes:,} bytes of at most {suggestion.size_limit:,}"
    )


def notes(result: Blame) -> list[str]:
    found = []
    if n_grouped := sum(len(group.names) for group in result.groups):
        found.append(
            f"{n_grouped:,} tensors were measured only in groups. "
            f"--budget {n_grouped + len(result.tensors)} measures each alone."
        )
    if result.kl_mean and result.kl_floor * len(worst_first(result)) > _NOTABLE_FLOOR * result.kl_mean:
        found.append(
            f"The least change to any layer of this source already gives a KL of about "
            f"{number(result.kl_floor, 2)}. Only tensors well above that stand out, and sums are too high."
        )
    return found + result.notes


def worst_first(result: Blame) -> list[TensorBlame | GroupBlame]:
    parts: list[TensorBlame | GroupBlame] = [*result.tensors, *result.groups]
    return sorted(parts, key=_rank)


def part_name(part: TensorBlame | GroupBlame) -> str:
    if isinstance(part, TensorBlame):
        return part.name
    return f"{part.role} in layers {layer_of(part.names[0])} to {layer_of(part.names[-1])}"


def kl_text(drift: Drift | Blame) -> str:
    return "not finite" if drift.kl_mean is None else with_error(drift.kl_mean, drift.kl_error)


def signed_size(n_bytes: int) -> str:
    return f"+{size(n_bytes)}" if n_bytes > 0 else size(n_bytes)


def _rank(drift: Drift) -> float:
    return -math.inf if drift.kl_mean is None else -drift.kl_mean


def _cells(part: Part) -> tuple[str, ...]:
    return kl_text(part), percent(part.share, 2), size(part.n_bytes_saved), number(part.kl_per_mb, 2)


class _Cell(NamedTuple):
    """One square of the map of layers and roles."""

    kl_mean: float | None
    description: str
    is_average: bool


def blame_page(result: Blame) -> str:
    result = by_file_name(result, "model", "source")
    suggestions = [
        replace(each, command=system.command_line(map(file_name, system.command_words(each.command))))
        for each in result.suggestions
    ]
    result = replace(result, suggestions=suggestions)
    cells = _map_cells(worst_first(result))
    hottest = max((cell.kl_mean for cell in cells.values() if cell.kl_mean), default=1.0)
    typical = statistics.median([cell.kl_mean for cell in cells.values() if cell.kl_mean] or [1.0])
    return render(
        "blame.html",
        result=result,
        parts=worst_first(result),
        cells=cells,
        hottest=hottest,
        map_decimals=max(1 - math.floor(math.log10(typical)), 0),
        layers=sorted({layer for layer, _ in cells}),
        roles=[each.role for each in result.by_role if any(role == each.role for _, role in cells)],
        layer_sums={} if result.groups else {each.layer: each for each in result.by_layer},
        answer=answer,
        conditions=conditions,
        remainder_sentence=remainder_sentence,
        suggestion_sentences=suggestion_sentences,
        is_good=is_good,
        suggestion_conditions=suggestion_conditions,
        notes=notes,
        part_name=part_name,
        kl_text=kl_text,
        signed_size=signed_size,
    )


def _map_cells(parts: Sequence[TensorBlame | GroupBlame]) -> dict[tuple[int, str], _Cell]:
    """The squares of the map.

    A group's KL is shared among its layers, and a square shows its worst tensor.
    """
    cells: dict[tuple[int, str], _Cell] = {}
    for part in parts:
        names = [part.name] if isinstance(part, TensorBlame) else part.names
        each = None if part.kl_mean is None else part.kl_mean / len(names)
        cell = _Cell(each, f"{part_name(part)}: KL {kl_text(part)}", is_average=len(names) > 1)
        for layer in map(layer_of, names):
            if layer is not None:
                cells.setdefault((layer, part.role), cell)
    return cells
