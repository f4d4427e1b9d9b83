"""Progress on a terminal."""

import io
import sys
import threading

from faultscope.base.progress import waiting


class Terminal(io.StringIO):
    def __init__(self):
        super().__init__()
        self.told = threading.Event()

    def isatty(self):
        return True

    def write(self, text):
        if "s left" in text:
            self.told.set()
        return super().write(text)


def test_a_long_step_shows_the_time_left_and_leaves_no_thread(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    monkeypatch.setattr("faultscope.base.progress._WORTH_A_BAR_S", 0)
    with waiting("loading", 1000):
        assert terminal.told.wait(60)
    assert "loading:" in terminal.getvalue()
    assert not [thread for thread in threading.enumerate() if "tick" in thread.name]
