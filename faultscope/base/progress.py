"""Progress and messages for long jobs. Standard output is kept for results."""

import logging
import time
from typing import TYPE_CHECKING, NoReturn, Self

if TYPE_CHECKING:
    from tqdm import tqdm

log = logging.getLogger("faultscope")

_LINE_EVERY_S = 30.0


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


class Progress:
    """How far a long job has come: a bar on a terminal, and elsewhere a line now and then."""

    def __init__(self, label: str, unit: str) -> None:
        self._label, self._unit = label, unit
        self._bar = progress_bar(label, total=None, unit=unit)
        self._line_due = time.monotonic() + _LINE_EVERY_S

    def show(self, done: int, total: int) -> None:
        if not self._bar.disable:
            if self._bar.total is None:
                # What an earlier run did says nothing of this one's speed.
                self._bar.initial = self._bar.n = self._bar.last_print_n = done
            self._bar.total = total
            self._bar.update(done - self._bar.n)
        elif time.monotonic() > self._line_due:
            log.info("%s: %s %s of about %s", self._label, self._unit, f"{done:,}", f"{total:,}")
            self._line_due = time.monotonic() + _LINE_EVERY_S

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()
