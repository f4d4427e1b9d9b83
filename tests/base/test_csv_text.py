import csv

import pytest

from faultscope.base.csv_text import LineError, csv_records

pytestmark = pytest.mark.fast


def test_a_long_cell_is_read_and_other_readers_keep_their_limit():
    limit = csv.field_size_limit()
    cell = "x" * (limit + 1)
    records = csv_records(f'a;"two\nlines"\n{cell};b\n', ";")
    assert next(records) == (1, ["a", "two\nlines"])
    assert csv.field_size_limit() == limit
    assert list(records) == [(3, [cell, "b"])]


def test_an_open_quote_is_named_with_its_line():
    with pytest.raises(LineError, match="line 2: this is not CSV"):
        list(csv_records('a,b\n"c,d\ne,f\n', ","))
