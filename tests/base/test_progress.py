"""Progress on a terminal."""

import hashlib
import io
import sys
import threading

from tqdm import tqdm

from faultscope.base.progress import waiting
from faultscope.layout.container import model as container, open_model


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


def test_hashing_a_model_shows_how_far_it_has_come(tiny, monkeypatch):
    bars = []
    monkeypatch.setattr(
        container, "progress_bar", lambda _, total, unit: bars.append(tqdm(total=total)) or bars[-1]
    )
    model = open_model(tiny)
    assert (
        model.sha256()
        == container.sha256_of(model.sources[0])
        == hashlib.sha256(tiny.read_bytes()).hexdigest()
    )
    assert [(bar.n, bar.total) for bar in bars] == [(model.n_bytes, model.n_bytes)] * 2
