"""Ctrl-C, `kill` and a closed terminal all stop a command in the same orderly way."""

import contextlib
import signal
import threading
from collections.abc import Iterator

from faultscope.base.system import system


@contextlib.contextmanager
def interrupting(received: list[int]) -> Iterator[None]:
    """Within this, each of those signals is added to `received` and raises KeyboardInterrupt."""

    def interrupt(number: int, _: object) -> None:
        received.append(number)
        raise KeyboardInterrupt

    with contextlib.ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for number in system.STOP_SIGNALS:
                # A signal that is ignored, as under nohup, stays so.
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    restore.callback(signal.signal, number, signal.signal(number, interrupt))
        yield
