"""LaTeX in which every value stays text."""

import re
from collections.abc import Iterable, Sequence

from faultscope.report.text import printable

_ESCAPES = str.maketrans(
    {
        **{mark: f"\\{mark}" for mark in "#$%&_{}"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        "'": r"\textquotesingle{}",
        # Some languages make it a command.
        '"': r"\texttt{\char34}",
        # At the start of a row, these would be arguments of the line break before it.
        "[": "{[}",
        "]": "{]}",
        "*": "{*}",
    }
)
_LIGATURE = re.compile(r"([-,])(?=\1)")


def latex_text(text: str) -> str:
    """Escape a value for a cell or a caption."""
    return _LIGATURE.sub(r"\1{}", printable(text).translate(_ESCAPES))


def latex_table(headers: Sequence[str], rows: Iterable[Sequence[str]], *, align: str, caption: str) -> str:
    """A table of plain texts, for the package booktabs. `align` has an `l` or `r` for each column."""
    head, *body = (" & ".join(map(latex_text, row)) + r" \\" for row in (headers, *rows))
    lines = [
        r"\begin{table}",
        r"\centering\footnotesize",
        rf"\caption{{{latex_text(caption)}}}",
        rf"\begin{{tabular}}{{{align}}}",
        *(r"\toprule", head, r"\midrule", *body, r"\bottomrule"),
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "".join(f"{line}\n" for line in lines)
