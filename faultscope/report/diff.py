"""`diff` in the terminal: the verdict, its causes, then the details. The page shows the same tables."""

import textwrap
from collections.abc import Iterator
from typing import NamedTuple

from faultscope.compare.records import Comparison, Flip, KeyChange, Side, TensorChange
from faultscope.report.bench import bench_lines
from faultscope.report.evaluate import evaluation_lines
from faultscope.report.layout import describe_site, stored_value
from faultscope.report.provenance import HEADS, provenance_lines
from faultscope.report.text import Line, Lines, counted, headline, number, percent, size, table

_ROWS = 10
_TEXT_LINES = 30
_WIDTH = 110


class Table(NamedTuple):
    title: str
    headers: tuple[str, ...]
    align: str
    rows: list[tuple[str, ...]]


def verdict_lines(result: Comparison) -> Lines:
    """The answer and its causes, without the details."""
    yield headline(result.verdict, good=result.same or None)
    yield f"  A  {result.a.name}"
    yield f"  B  {result.b.name}"
    for cause in result.causes:
        yield ""
        yield Line(cause.kind, "bold yellow")
        wrapped = textwrap.wrap(cause.message, _WIDTH, break_long_words=False, break_on_hyphens=False)
        yield from (f"  {line}" for line in wrapped)
    if closer := closer_sentence(result):
        yield ""
        yield headline(closer)


def diff_lines(result: Comparison, *, everything: bool = False) -> Lines:
    yield from verdict_lines(result)
    for note in notes(result):
        yield Line(f"note: {note}", "yellow")
    yield from cost_lines(result)
    for title, headers, align, rows in () if result.same else (outline_table(result), *detail_tables(result)):
        yield ""
        yield headline(title)
        shown = rows if everything else rows[:_ROWS]
        yield from table(headers, shown, align=align)
        yield from _more(len(rows) - len(shown))
    for change in result.metadata:
        if change.text_diff:
            yield ""
            yield headline(change.key)
            lines = (
                change.text_diff if everything else [line[:200] for line in change.text_diff[:_TEXT_LINES]]
            )
            yield from (Line(f"  {line}", {"+": "green", "-": "red"}.get(line[:1], "")) for line in lines)
            yield from _more(len(change.text_diff) - len(lines))
    for owner, side in (("A's", result.a), ("B's", result.b)):
        if side.provenance:
            yield from provenance_lines(side.provenance, owner)


def _more(count: int) -> Lines:
    if count:
        yield Line(f"  and {count:,} more, which --all lists", "dim")


def notes(result: Comparison) -> list[str]:
    shared = [f"Both are damaged. {problem.message}" for problem in result.a.problems[:1] if result.same]
    return shared + result.notes


def cost_lines(result: Comparison) -> Lines:
    if result.evaluation:
        yield ""
        yield from evaluation_lines(result.evaluation)
    if result.benchmark:
        yield ""
        yield from bench_lines(result.benchmark)


def closer_sentence(result: Comparison) -> str | None:
    if result.closer_to_source is None:
        return None
    routes = [side.provenance.route for side in (result.a, result.b) if side.provenance]
    ours, theirs = (percent(route.relative_error if route else None, 4) for route in routes)
    winner = result.closer_to_source.capitalize()
    sentence = (
        f"{winner} is closer to the source: the sampled weights are off by {ours} in A and {theirs} in B"
    )
    if any(side.provenance and side.provenance.imatrix.answer == "yes" for side in (result.a, result.b)):
        sentence += " (an importance matrix can raise this error and still give better output)"
    return sentence


def outline_table(result: Comparison) -> Table:
    def facts(side: Side) -> dict[str, str]:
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
    return Table("The files", ("", "A", "B"), "lll", [(key, ours[key], theirs[key]) for key in ours])


def detail_tables(result: Comparison) -> Iterator[Table]:
    """Those that have any rows."""
    a, b = result.a, result.b
    gap = b.file_bytes - a.file_bytes
    same = "" if result.identical_tensors is None else f", {result.identical_tensors:,} identical"
    by_error = sorted(result.tensors, key=lambda t: (t.change == "rounded", -(t.relative_error or 0)))
    tables = (
        Table(
            "Flipped bits", ("address in B", "where", "A", "B"), "rlrr", list(map(_flip_row, result.flips))
        ),
        Table("Metadata", ("key", "A", "B", ""), "llll", list(map(_key_row, result.metadata))),
        Table(
            f"Size: B has {counted(abs(gap), 'byte')} {'more' if gap >= 0 else 'less'}",
            ("part", "bytes"),
            "lr",
            [(part, f"{n:+,}") for part, n in result.size_difference.items()],
        ),
        Table(
            "Bits per weight, where roles differ",
            ("role", "A", "B"),
            "lrr",
            _bits_rows(a.bits_by_role, b.bits_by_role),
        ),
        Table(
            "Bits per weight, where layers differ",
            ("layer", "A", "B"),
            "lrr",
            _bits_rows(*({str(i): bits for i, bits in side.bits_by_layer.items()} for side in (a, b))),
        ),
        Table(
            f"Tensors: {len(result.tensors):,} not the same{same}",
            ("tensor", "change", "A", "B", "differing blocks", "relative error", "largest error"),
            "llllrrr",
            list(map(_tensor_row, by_error)),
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
        text = "-" if value is None else f"{value:.8g}" if isinstance(value, float) else str(value)
        return text if len(text) <= 40 else f"{text[:37]}..."

    return change.key, short(change.a), short(change.b), change.detail or ""


def _tensor_row(tensor: TensorChange) -> tuple[str, ...]:
    def declared(type_name: str | None, shape: tuple[int, ...] | None) -> str:
        dimensions = f" {' x '.join(map(str, shape or ()))}" if tensor.change == "reshaped" else ""
        return (type_name or "-") + dimensions

    return (
        tensor.name,
        {"only_a": "only in A", "only_b": "only in B"}.get(tensor.change, tensor.change),
        declared(tensor.type_a, tensor.shape_a),
        declared(tensor.type_b, tensor.shape_b),
        "-" if tensor.blocks is None else f"{tensor.differing_blocks:,} of {tensor.blocks:,}",
        percent(tensor.relative_error),
        number(tensor.max_error),
    )
