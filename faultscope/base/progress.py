"""Progress and messages for long jobs. Standard output is kept for results."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING:
    from tqdm import tqdm

log = logging.getLogger("faultscope")

_LINE_EVERY_S = 30.0
_WORTH_A_BAR_S, _TICK_S = 2.0, 0.5


def progress_bar(label: str, *, total: int | None, unit: str = "it") -> "tqdm[NoReturn]":
    """A bar on standard error that shows only on a terminal, and only once a job proves slow."""
    from tqdm import tqdm

    return tqdm(
        desc="".join(c if c.isprintable() else "?" for c in label),
        total=total,
        unit=unit,
        unit_scale=unit == "B",
        disable=None,
        leave=False,
        delay=0.5,
    )


@contextlib.contextmanager
def waiting(label: str, expected_s: float) -> Iterator[None]:
    """A bar that goes by the clock, for one long step that reports nothing until it ends."""
    started, ended = time.monotonic(), threading.Event()
    bar = progress_bar(label, total=None)
    bar.bar_format = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}{postfix}"

    def tick() -> None:
        while not ended.wait(_TICK_S):
            spent_s = time.monotonic() - started
            if spent_s >= _WORTH_A_BAR_S:
                bar.total = max(expected_s, 1.1 * spent_s)
                left = f"about {expected_s - spent_s:.0f} s left"
                bar.set_postfix_str(left if spent_s < expected_s else "longer than expected", refresh=False)
                bar.update(spent_s - bar.n)

    ticker = threading.Thread(target=tick, daemon=True)
    with bar:
        if not bar.disable:
            ticker.start()
        try:
            yield
        finally:
            ended.set()
            if ticker.is_alive():
                ticker.join()


class Progress(contextlib.AbstractContextManager["Progress"]):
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

    def __exit__(self, *_: object) -> None:
        self._bar.close()
