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
# All but ASCII and those of Latin-1's letters that LaTeX's default fonts have.
_BEYOND_PDFLATEX = re.compile(r"[^ -~\xc0-\xcf\xd1-\xdd\xdf-\xef\xf1-\xfd\xff]")


def latex_text(text: str) -> str:
    """Escape a value for a cell or a caption."""
    escaped = _LIGATURE.sub(r"\1{}", printable(text).translate(_ESCAPES))
    return _BEYOND_PDFLATEX.sub(_or_code_point, escaped)


def _or_code_point(match: re.Match[str]) -> str:
    """A character for XeLaTeX and LuaLaTeX, and its number for pdfLaTeX, which would stop at it."""
    return rf"{{\ifdefined\Umathchar {match[0]}\else(U+{ord(match[0]):04X})\fi}}"


def latex_table(headers: Sequence[str], rows: Iterable[Sequence[str]], *, align: str, caption: str) -> str:
    """A table of plain texts, shrunk to the line's width. `align` has an `l` or `r` for each column."""
    head, *body = (" & ".join(map(latex_text, row)) + r" \\" for row in (headers, *rows))
    lines = [
        r"\begin{table}",
        r"\centering\footnotesize",
        rf"\caption{{{latex_text(caption)}}}\smallskip",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{align}}}",
        *(r"\toprule", head, r"\midrule", *body, r"\bottomrule"),
        r"\end{tabular}}",
        r"\end{table}",
    ]
    return "".join(f"{line}\n" for line in lines)
