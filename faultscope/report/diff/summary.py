"""`diff` in the terminal: the verdict, its causes, then the details. The page shows the same tables."""

import textwrap
from collections.abc import Iterator

from faultscope.base.system import system
from faultscope.compare.records import Comparison, FileOutline, Flip, KeyChange, TensorChange
from faultscope.report.bench import bench_lines
from faultscope.report.diff.keys import item_text
from faultscope.report.diff.provenance import HEADS, provenance_lines
from faultscope.report.evaluate import evaluation_lines, kl_with_interval, ranking_lines
from faultscope.report.layout import describe_site, stored_value
from faultscope.report.text import (
    Line,
    Lines,
    Section,
    counted,
    dimensions,
    headline,
    more_line,
    note_lines,
    number,
    percent,
    shortened,
    size,
    table,
)

_ROWS = 10
_TEXT_LINES = 30
_WIDTH = 110
# Files whose weights were off by 4.7% and 4.9% have had KLs of 0.08 and 0.45.
_TELLING_LEAD = 1.1


def verdict_lines(result: Comparison) -> Lines:
    """The answer and its causes, without the details."""
    if gate := gate_sentence(result):
        yield headline(gate, good=not result.failed)
    yield headline(result.verdict, good=result.same or None)
    yield f"  A  {result.a.name}"
    yield f"  B  {result.b.name}"
    if better := better_sentence(result):
        yield ""
        yield headline(better)
        yield from _blame_advice(result)
    for cause in result.causes:
        yield from _paragraph(cause.kind, cause.message)
    for consequence in result.consequences:
        yield from _paragraph(f"only {consequence.side.upper()} has: {consequence.kind}", consequence.message)
    if closer := closer_sentence(result):
        yield from _paragraph("weights against the source", closer)


def _blame_advice(result: Comparison) -> Lines:
    """Advise `blame`, except for a file that was not made from the source, which it would refuse."""
    if not (result.evaluation and result.evaluation.better):
        return
    worse = result.b if result.evaluation.better == "a" else result.a
    route = worse.provenance.route if worse.provenance else None
    if route and route.route != "other_weights":
        command = ["faultscope", "blame", worse.name, "--source", route.source]
        yield f"  To see which tensors cause the other's drift: {system.command_line(command)}"


def _paragraph(title: str, text: str) -> Lines:
    yield ""
    yield Line(title, "bold yellow")
    for line in textwrap.wrap(text, _WIDTH, break_long_words=False, break_on_hyphens=False):
        yield f"  {line}"


def diff_lines(result: Comparison, *, everything: bool = False) -> Lines:
    yield from verdict_lines(result)
    yield from note_lines(notes(result))
    yield from cost_lines(result)
    if not result.same:
        for section in (outline_table(result), *detail_tables(result)):
            yield ""
            yield headline(section.title)
            shown = section.rows if everything else section.rows[:_ROWS]
            yield from table(section.headers, shown, align=section.align)
            yield from more_line(len(section.rows) - len(shown), "--all")
    for change in result.metadata:
        if change.text_diff:
            yield ""
            yield headline(change.key)
            lines = (
                change.text_diff if everything else [line[:200] for line in change.text_diff[:_TEXT_LINES]]
            )
            yield from (Line(f"  {line}", {"+": "green", "-": "red"}.get(line[:1], "")) for line in lines)
            yield from more_line(len(change.text_diff) - len(lines), "--all")
    for owner, side in (("A's", result.a), ("B's", result.b)):
        if side.provenance:
            yield from provenance_lines(side.provenance, owner)


def notes(result: Comparison) -> list[str]:
    if result.same and result.a.problems:
        return [f"Both are damaged. {result.a.problems[0].message}", *result.notes]
    return result.notes


def cost_lines(result: Comparison) -> Lines:
    if result.evaluation and result.evaluation.against_source:
        yield ""
        yield from ranking_lines(result.evaluation.against_source)
    if result.evaluation:
        yield ""
        yield from evaluation_lines(result.evaluation)
    if result.benchmark:
        yield ""
        yield from bench_lines(result.benchmark)


def gate_sentence(result: Comparison) -> str | None:
    if result.failed is None:
        return None
    return (
        f"FAILS on {', '.join(result.failed)}"
        if result.failed
        else "passes: no cause is of a kind that fails"
    )


def better_sentence(result: Comparison) -> str | None:
    if not result.evaluation or not result.evaluation.against_source:
        return None
    ours, theirs = map(kl_with_interval, result.evaluation.against_source.models)
    better = result.evaluation.better
    answer = f"{better.upper()} is better" if better else "No measurable difference"
    return f"{answer}: KL from the source is {ours} in A and {theirs} in B"


def closer_sentence(result: Comparison) -> str | None:
    routes = [side.provenance.route for side in (result.a, result.b) if side.provenance]
    errors = [route.relative_error for route in routes if route and route.relative_error is not None]
    if result.closer_to_source is None or len(errors) < 2:
        return None
    figures = f"The sampled weights are off by {percent(errors[0], 4)} in A and {percent(errors[1], 4)} in B"
    if max(errors) <= _TELLING_LEAD * min(errors):
        sentence = f"{figures}, which is too alike to rank them."
    else:
        sentence = f"{figures}, so those of {result.closer_to_source.upper()} are nearer."
        if any(side.provenance and side.provenance.imatrix.answer == "yes" for side in (result.a, result.b)):
            sentence += " An importance matrix can raise this error and still give better output."
    if result.evaluation or result.same:
        return sentence
    return f"{sentence} Add --eval to measure which file is better."


def outline_table(result: Comparison) -> Section:
    def facts(side: FileOutline) -> dict[str, str]:
        return {
            "architecture": side.architecture or "-",
            "label": side.label or "-",
            "bytes": f"{side.file_bytes:,}",
            "bits per weight": number(side.bits_per_weight, 4),
            "streamed per token": size(side.streamed_bytes_per_token),
            "head": HEADS[side.head],
            "types": ", ".join(f"{count:,} {name}" for name, count in side.types.items()),
        }

    ours, theirs = facts(result.a), facts(result.b)
    return Section("The files", ("", "A", "B"), [(key, ours[key], theirs[key]) for key in ours], align="lll")


def detail_tables(result: Comparison) -> Iterator[Section]:
    """Those that have any rows."""
    a, b = result.a, result.b
    gap = b.file_bytes - a.file_bytes
    same = "" if result.identical_tensors is None else f", {result.identical_tensors:,} identical"
    by_error = sorted(result.tensors, key=lambda t: (t.change == "rounded", -(t.relative_error or 0)))
    tables = (
        Section(
            "Flipped bits",
            ("address in B", "where", "A", "B"),
            list(map(_flip_row, result.flips)),
            align="rlrr",
        ),
        Section("Metadata", ("key", "A", "B", ""), list(map(_key_row, result.metadata)), align="llll"),
        Section(
            "Items of arrays", ("key", "index", "token", "A", "B"), _item_rows(result.metadata), align="lrlll"
        ),
        Section(
            f"Size: B has {counted(abs(gap), 'byte')} {'more' if gap >= 0 else 'less'}",
            ("part", "bytes"),
            [(part, f"{n:+,}") for part, n in result.size_difference.items()],
            align="lr",
        ),
        Section(
            "Bits per weight, where roles differ",
            ("role", "A", "B"),
            _bits_rows(a.bits_by_role, b.bits_by_role),
            align="lrr",
        ),
        Section(
            "Bits per weight, where layers differ",
            ("layer", "A", "B"),
            _bits_rows(*({str(i): bits for i, bits in side.bits_by_layer.items()} for side in (a, b))),
            align="lrr",
        ),
        Section(
            f"Tensors: {len(result.tensors):,} not the same{same}",
            ("tensor", "change", "A", "B", "differing blocks", "relative error", "largest error"),
            list(map(_tensor_row, by_error)),
            align="llllrrr",
        ),
    )
    return (found for found in tables if found.rows)


def _bits_rows(ours: dict[str, float], theirs: dict[str, float]) -> list[tuple[str, ...]]:
    keys = [key for key in ours | theirs if ours.get(key) != theirs.get(key)]
    return [(key, number(ours.get(key)), number(theirs.get(key))) for key in keys]


def _flip_row(flip: Flip) -> tuple[str, ...]:
    return str(flip.bit_b), describe_site(flip.site), stored_value(flip.value_a), stored_value(flip.value_b)


def _key_row(change: KeyChange) -> tuple[str, ...]:
    def short(value: object) -> str:
        if value is None:
            return "-"
        return shortened(f"{value:.8g}" if isinstance(value, float) else str(value), 40)

    return change.key, short(change.a), short(change.b), change.detail or ""


def _item_rows(changes: list[KeyChange]) -> list[tuple[str, ...]]:
    return [
        (change.key, str(item.index), item.token or "", item_text(change, item.a), item_text(change, item.b))
        for change in changes
        if change.array
        for item in change.array.items
    ]


def _tensor_row(tensor: TensorChange) -> tuple[str, ...]:
    def declared(type_name: str | None, shape: tuple[int, ...] | None) -> str:
        extent = f" {dimensions(shape or ())}" if tensor.change == "reshaped" else ""
        return (type_name or "-") + extent

    return (
        tensor.name,
        tensor.explained_by
        or {"only_a": "only in A", "only_b": "only in B"}.get(tensor.change, tensor.change),
        declared(tensor.type_a, tensor.shape_a),
        declared(tensor.type_b, tensor.shape_b),
        "-" if tensor.blocks is None else f"{tensor.differing_blocks:,} of {tensor.blocks:,}",
        percent(tensor.relative_error),
        number(tensor.max_error),
    )
