"""Progress and messages for long jobs. Standard output is kept for results."""

import logging
from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING:
    from tqdm import tqdm

log = logging.getLogger("faultscope")


def progress_bar(label: str, *, total: int | None, unit: str = "it", initial: int = 0) -> "tqdm[NoReturn]":
    """A bar on standard error that shows only on a terminal, and only once a job proves slow."""
    from tqdm import tqdm

    return tqdm(
        desc="".join(c if c.isprintable() else "?" for c in label),
        total=total,
        initial=initial,
        unit=unit,
        unit_scale=unit == "B",
        disable=None,
        leave=False,
        delay=0.5,
    )
