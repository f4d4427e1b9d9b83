"""A table of a campaign's report with its words, which the terminal and the page both show."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from faultscope.report.text import Lines, table


class Section(NamedTuple):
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
