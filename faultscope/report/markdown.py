"""Markdown in which every value stays text, as GitHub and the Hugging Face hub render it."""

import re
from collections.abc import Iterable, Sequence

from faultscope.report.text import printable

# Marks of CommonMark, tables, formulas, emoji and links. An underscore inside a word, as in Q4_K_M, is none.
_MARK = re.compile(r"[\\`*\[\]<>|&~$#@]|:(?=\S)|(?<=www)\.|(?<![^\W_])_|_(?![^\W_])", re.IGNORECASE)
_RULES = {"l": ":---", "r": "---:"}


def markdown_text(text: str) -> str:
    """Escape a value for a cell, or for the inside of a line."""
    return _MARK.sub(r"\\\g<0>", printable(text))


def markdown_table(headers: Sequence[str], rows: Iterable[Sequence[str]], *, align: str = "") -> str:
    """A table of plain texts. `align` has an `l` or `r` for each column, by default `lrr...`."""
    head, *body = (map(markdown_text, row) for row in (headers, *rows))
    rules = (_RULES[side] for side in align or "l".ljust(len(headers), "r"))
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (head, rules, *body))
