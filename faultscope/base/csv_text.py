"""Reading CSV whose cells may be of any length."""

import importlib.util
import io
from collections.abc import Iterator
from functools import cache
from types import ModuleType

from faultscope.base.errors import InputError

_MAX_CELL_CHARACTERS = (1 << 31) - 1


class LineError(InputError):
    """A problem in one line of a file, which the caller names."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line:,}: {problem}")


def csv_records(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The cells of each record, with the line on which it begins. Raises LineError where quotes are amiss."""
    reader = _parser().reader(io.StringIO(text, newline=""), delimiter=delimiter, strict=True)
    line = 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except _parser().Error as error:
        raise LineError(line, f"this is not CSV ({error}). Check its quotes.") from None


@cache
def _parser() -> ModuleType:
    """A second instance of csv's parser, since the limit on a cell's length holds for all users of one."""
    spec = importlib.util.find_spec("_csv")
    assert spec is not None and spec.loader is not None
    parser = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(parser)
    parser.field_size_limit(_MAX_CELL_CHARACTERS)
    return parser
