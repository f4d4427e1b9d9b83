"""Rows as a pandas or polars data frame, and back. Neither library is needed for anything else."""

import importlib
import math
import os
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any, Literal

from faultscope.base.arguments import checked
from faultscope.base.errors import InputError
from faultscope.base.files import StrPath, expanded
from faultscope.campaign.results import open_run
from faultscope.campaign.store.opening import has_our_mark
from faultscope.campaign.store.reading import read_rows
from faultscope.campaign.store.rows import TrialRow, flattened, nested
from faultscope.engine import Outcome


@checked
def data_frame(rows: StrPath | Iterable[TrialRow], library: Literal["pandas", "polars"] = "pandas") -> Any:
    """A results file, an export or rows as a data frame. It has the CSV's columns, and `hard` and `loud`."""
    try:
        module = importlib.import_module(library)
    except ImportError:
        raise InputError(f"A {library} data frame needs {library}: pip install {library}") from None
    if isinstance(rows, str | os.PathLike):
        is_run = expanded(rows).is_file() and has_our_mark(expanded(rows))
        rows = open_run(rows).rows() if is_run else read_rows(rows)
    records = [flattened(row) | {"hard": row.outcome.hard, "loud": row.outcome.loud} for row in rows]
    names = dict.fromkeys(name for record in records for name in record)
    columns = {name: [record.get(name) for record in records] for name in names}
    return module.DataFrame(columns, strict=False) if library == "polars" else module.DataFrame(columns)


def is_frame(rows: object) -> bool:
    return hasattr(rows, "columns") and hasattr(rows, "to_dict")


def frame_rows(frame: Any) -> list[Any]:
    """A frame's rows, with its columns as attributes. Those that it has read like a `TrialRow`'s."""
    if absent := {"model", "stratum", "population", "weight", "trial_id"} - set(frame.columns):
        raise InputError(
            f"The data frame lacks the columns {', '.join(sorted(absent))} of the exported rows."
        )
    rows = []
    for record in frame.to_dicts() if hasattr(frame, "to_dicts") else frame.to_dict("records"):
        row = nested({str(name): _known(value) for name, value in record.items()})
        if "outcome" in row:
            row["outcome"] = Outcome(row["outcome"])
        rows.append(SimpleNamespace(**row))
    return rows


def _known(value: Any) -> Any:
    """The value, or None for the NaN by which pandas marks a missing one."""
    return None if isinstance(value, float) and math.isnan(value) else value
