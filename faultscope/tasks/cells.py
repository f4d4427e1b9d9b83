"""Lists and dicts that an export has written as text, in JSON's, Python's or numpy's notation."""

import ast
import contextlib
import json
import re
import warnings
from typing import Any

_TEXT = r"""'[^'\\]*(?:\\.[^'\\]*)*'|"[^"\\]*(?:\\.[^"\\]*)*\""""
_PIECE = re.compile(
    rf"(?P<key>(?:{_TEXT})\s*:)|(?P<value>{_TEXT}|-?\d[\d.]*|True|False|None|[]}}])"
    r"|(?P<wrapping>array\(|dtype=[^)]*\)|[\s,)])"
)


def unpacked(value: Any) -> Any:
    """The list or dict that a text spells. Any other value comes back as it is."""
    if not isinstance(value, str) or not value.startswith(("[", "{")):
        return value
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(value)
    with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        with warnings.catch_warnings(action="ignore"):
            (found,) = ast.literal_eval(_PIECE.sub(_as_python, value))
        # Python has more kinds of value than a task can hold.
        return json.loads(json.dumps(found))
    return value


def _as_python(piece: re.Match[str]) -> str:
    """Spell one piece as Python. numpy puts no commas between texts, which Python would then join."""
    if piece["wrapping"]:
        return " "
    return piece["key"] or f"{piece['value']},"
