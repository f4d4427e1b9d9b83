"""What every report is made of: numbers, tables, lists, and text that stays text."""

import pytest
from hypothesis import given, strategies as st
from rich.cells import cell_len

from faultscope.report.lists import first_of, some, tally, tensor_list
from faultscope.report.text import Line, counted, duration, number, percent, printable, show, size, table

pytestmark = pytest.mark.fast


@given(st.text())
def test_any_text_prints_on_one_line_without_controls(text):
    shown = printable(text)
    assert shown.isprintable() and (shown == text) == text.isprintable()


def test_shown_lines_keep_markup_and_escapes_as_text(capsys):
    show(["[bold]a[/bold] :smile:", Line("b\x1b[2J\nsound: forged", "bold red")])
    assert capsys.readouterr().out == "[bold]a[/bold] :smile:\nb\\x1b[2J\\nsound: forged\n"


def test_columns_line_up_whatever_the_script():
    header, *rows = table(("name", "n"), [("狐狸", "1"), ("a\tb", "200")])
    assert len({cell_len(text) for text in (header.text, *rows)}) == 1
    assert rows == ["  狐狸    1", "  a\\tb  200"]


@given(st.floats(allow_nan=False, allow_infinity=False, min_value=-1e300, max_value=1e300))
def test_a_number_keeps_three_digits(value):
    assert float(number(value).replace(",", "")) == pytest.approx(value, rel=0.005, abs=1e-320)


def test_quantities_come_in_everyday_units():
    assert [number(None), number(float("inf")), number(1234.5678), number(1e-7)] == [
        "-",
        "inf",
        "1,235",
        "1.00e-07",
    ]
    assert [percent(None), percent(0.01234)] == ["-", "1.23%"]
    assert [size(999), size(1000), size(-4.1e9)] == ["999 B", "1.00 kB", "-4.10 GB"]
    assert [duration(89), duration(90), duration(3 * 86400)] == ["89 s", "1.5 min", "3.0 days"]
    assert [counted(n, "bit") for n in (0, 1, 1000)] == ["0 bits", "1 bit", "1,000 bits"]


def test_a_shortened_list_says_that_it_goes_on():
    assert [some("abc"), some("abcde")] == ["a, b, c", "a, b, c and 2 more"]
    assert [first_of([1, 2], 2), first_of([1, 2], 3)] == ["1, 2", "1, 2, ..."]
    assert tally("abb") == "b (2), a (1)"
    names = [f"blk.{layer}.attn_q.weight" for layer in range(5)]
    assert tensor_list([*names, "output.weight"]) == "attn_q (5), output.weight"
