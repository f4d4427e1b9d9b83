"""Cores, accelerators and a worker's memory."""

import psutil
import pytest

from faultscope.base.system import system
from faultscope.engine import Probe, Settings, probe_text
from faultscope.engine.client import Engine
from faultscope.engine.memory import worker_bytes
from faultscope.layout.container import open_model
from faultscope.llamacpp import machine
from tests.support.models import build_model


@pytest.mark.parametrize(
    ("efficient", "allowed", "expected"),
    [
        ((), range(24), 16),
        (range(16, 24), range(24), 8),
        (range(16, 24), [0, 2, 16, 17], 2),
        (range(16, 24), [16, 17, 18], 3),
    ],
)
def test_efficiency_cores_are_left_out(efficient, allowed, expected, monkeypatch):
    """Eight performance cores of two threads each, and eight efficiency cores."""
    monkeypatch.setattr(system, "efficiency_cpus", lambda: set(efficient))
    monkeypatch.setattr(system, "allowed_cpus", lambda: set(allowed))
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 16)
    assert machine.usable_cores() == expected


def test_the_memory_budget_grows_as_a_workers_memory_does(tmp_path):
    model, settings = open_model(build_model(tmp_path / "m.gguf", heads=8, layers=1)), Settings(threads=1)
    used, budgets = [], []
    for tokens in (16, 2048):
        probe = Probe(text=probe_text(None) * 4, tokens=tokens)
        with Engine(model, probe, settings) as engine:
            used.append(psutil.Process(engine.pid).memory_info().rss)
        budgets.append(worker_bytes(model, probe, settings))
    assert budgets[1] - budgets[0] == pytest.approx(used[1] - used[0], rel=0.25)
