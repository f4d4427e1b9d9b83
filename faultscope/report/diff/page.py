"""`diff` as a page, with a map of both files by layer and role."""

from collections.abc import Iterable
from typing import NamedTuple

from faultscope.base.paths import is_absolute_path, without_folders
from faultscope.compare.records import Comparison, FileOutline
from faultscope.report.diff import summary as diff
from faultscope.report.diff.provenance import shown_facts
from faultscope.report.html import COLOURS, render
from faultscope.report.text import Line, number, percent

_MAX_ROWS = 5000
_MAX_ROLES = 96
_MAX_LAYERS = 256
_UNQUANTIZED = {"F32": "#d5dbe2", "F16": "#aab4bf", "BF16": "#8d99a6"}
_CHANGES = {
    "same": "#e6eaef",
    "retyped": COLOURS[0],
    "rounded": COLOURS[3],
    "flipped": COLOURS[1],
    "different": COLOURS[4],
    "overwritten": "#1d2733",
    "incomplete": COLOURS[5],
    "undecoded": COLOURS[6],
    "reshaped": COLOURS[7],
    "only_a": COLOURS[2],
    "only_b": "#8ab833",
}

_Place = tuple[str, int | None]


class _Map(NamedTuple):
    title: str
    cells: dict[_Place, tuple[str, str]]
    """A colour and a tooltip."""
    legend: dict[str, str]


def diff_page(result: Comparison, paths: Iterable[str]) -> str:
    """A comparison as a page, on which `paths` and those that the metadata holds have no folders."""
    claims = [
        value for side in (result.a, result.b) if side.provenance for value in side.provenance.claims.values()
    ]
    values = [value for change in result.metadata for value in (change.a, change.b)]
    held = [value for value in (*claims, *values) if isinstance(value, str) and is_absolute_path(value)]
    result = without_folders(result, [*paths, *held])
    cells = result.a.cells + result.b.cells
    roles = list(dict.fromkeys(cell.role for cell in sorted(cells, key=lambda cell: cell.layer is not None)))
    layers = sorted({cell.layer for cell in cells}, key=lambda layer: (layer is not None, layer))
    types = [cell.type for cell in sorted(cells, key=lambda cell: cell.bits_per_weight)]
    quantized = dict.fromkeys(name for name in types if name not in _UNQUANTIZED)
    colours = {name: COLOURS[i % len(COLOURS)] for i, name in enumerate(quantized)} | _UNQUANTIZED
    sides = {"A": result.a, "B": result.b}
    return render(
        "diff.html",
        result=result,
        gate=diff.gate_sentence(result),
        better=diff.better_sentence(result),
        closer=diff.closer_sentence(result),
        notes=diff.notes(result),
        costs=[line.text if isinstance(line, Line) else line for line in diff.cost_lines(result)][1:],
        outline=diff.outline_table(result),
        tables=list(diff.detail_tables(result)),
        max_rows=_MAX_ROWS,
        roles=roles[:_MAX_ROLES],
        layers=layers[:_MAX_LAYERS],
        map_is_cut=len(roles) > _MAX_ROLES or len(layers) > _MAX_LAYERS,
        maps=[*(_type_map(name, side, colours) for name, side in sides.items()), _change_map(result)],
        histories={
            name: (shown_facts(s.provenance), s.provenance.claims)
            for name, s in sides.items()
            if s.provenance
        },
    )


def _type_map(name: str, side: FileOutline, colours: dict[str, str]) -> _Map:
    cells = {
        (cell.role, cell.layer): (
            colours[cell.type],
            f"{cell.type}, {number(cell.bits_per_weight)} bits a weight",
        )
        for cell in side.cells
    }
    used = {cell.type for cell in side.cells}
    return _Map(f"Types in {name}", cells, {kind: colour for kind, colour in colours.items() if kind in used})


def _change_map(result: Comparison) -> _Map:
    cells = {(cell.role, cell.layer): (_CHANGES["same"], "same") for cell in result.a.cells + result.b.cells}
    for tensor in result.tensors:
        error = "" if tensor.relative_error is None else f", relative error {percent(tensor.relative_error)}"
        cells[tensor.role, tensor.layer] = (
            _CHANGES[tensor.change],
            (tensor.explained_by or tensor.change) + error,
        )
    used = {colour for colour, _ in cells.values()}
    legend = {change.replace("_", " in "): colour for change, colour in _CHANGES.items() if colour in used}
    return _Map("What differs in the headers" if result.layout_only else "What differs", cells, legend)
