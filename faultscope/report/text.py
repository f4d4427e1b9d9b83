"""What every terminal report is made of. A presenter yields lines and tables, and `show` prints them."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, NamedTuple

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from faultscope.base.system import system


class Line(NamedTuple):
    text: str
    style: str


Lines = Iterator[str | Line]


def printable(text: str) -> str:
    """Text that can't move the cursor, change the terminal or pass for another line."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def show(lines: Iterable[str | Line], *, stderr: bool = False) -> None:
    """Print lines as they are: no markup, no wrapping, and colour only on a terminal."""
    console = Console(stderr=stderr, soft_wrap=True)
    encoding = console.encoding
    page = Text()
    for line in lines:
        text, style = line if isinstance(line, Line) else (line, "")
        page.append(printable(text).encode(encoding, "backslashreplace").decode(encoding) + "\n", style)
    if console.is_terminal:
        console.print(page, end="")
    else:
        write(console.file, page.plain)


def write(stream: IO[str], text: str) -> None:
    """A reader that stops early is no error, so that the command still ends with the status it has earned."""
    try:
        stream.write(text)
        stream.flush()
    except OSError as error:
        discard(stream)
        if not system.reader_has_left(error):
            raise


def discard(stream: IO[str]) -> None:
    """Drop whatever else goes to a failed stream. Python would otherwise fail again as it flushes at exit."""
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, stream.fileno())
    os.close(nowhere)


def headline(text: str, *, good: bool | None = None) -> Line:
    """The answer that a report leads with."""
    return Line(text, {True: "bold green", False: "bold red", None: "bold"}[good])


def note_lines(notes: Iterable[str]) -> Lines:
    return (Line(f"note: {note}", "yellow") for note in notes)


def more_line(n_left_out: int, options: str) -> Lines:
    """Say that a list goes on, if it does, and which options show all of it."""
    if n_left_out > 0:
        yield Line(f"  and {n_left_out:,} more, which {options} lists", "dim")


def table(headers: Sequence[str], rows: Iterable[Sequence[str]], *, align: str = "") -> Lines:
    """Aligned columns. `align` has an `l` or `r` for each; by default only the first is on the left."""
    cells = [[printable(cell) for cell in row] for row in (headers, *rows)]
    widths = [min(max(map(cell_len, column)), 80) for column in zip(*cells, strict=True)]
    for index, row in enumerate(cells):
        padded = []
        for cell, width, side in zip(row, widths, align or "l" + "r" * len(widths), strict=False):
            space = " " * (width - cell_len(cell))
            padded.append(cell + space if side == "l" else space + cell)
        text = ("  " + "  ".join(padded)).rstrip()
        if index or any(headers):
            yield text if index else Line(text, "dim")


def number(value: float | None, digits: int = 3) -> str:
    """At least `digits` significant digits, without an exponent for everyday sizes."""
    if value is None:
        return "-"
    if value == 0 or not math.isfinite(value):
        return f"{value:g}"
    if not 1e-4 <= abs(value) < 1e9:
        return f"{value:.{digits - 1}e}"
    return f"{value:,.{max(digits - 1 - math.floor(math.log10(abs(value))), 0)}f}"


def percent(share: float | None, digits: int = 3) -> str:
    return "-" if share is None else f"{number(100 * share, digits)}%"


def size(n_bytes: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if abs(n_bytes) >= scale:
            return f"{number(n_bytes / scale)} {unit}"
    return f"{n_bytes:,.0f} B"


def duration(seconds: float) -> str:
    for unit, scale in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 1.5 * scale:
            return f"{number(seconds / scale, 2)} {unit}"
    return f"{number(seconds, 2)} s"


def dimensions(shape: Sequence[int]) -> str:
    return " x ".join(map(str, shape))


def shortened(text: str, n_characters: int) -> str:
    return text if len(text) <= n_characters else f"{text[: n_characters - 3]}..."


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def quoted_command(*words: str) -> str:
    return f"`{system.command_line(words)}`"


class Section(NamedTuple):
    """A table with its words, which the terminal and a page both show."""

    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()
    """Findings that go with the table."""
    caption: str = ""
    """How to read it, where there is room to say so."""
    align: str = ""
    """An `l` or `r` for each column. By default only the first is on the left."""


def section_lines(sections: Iterable[Section]) -> Lines:
    """Each section that has rows, after an empty line."""
    for section in sections:
        if section.rows:
            yield ""
            yield from table(section.headers, section.rows, align=section.align)
            yield from (f"  {note}" for note in section.notes)
