"""Running faults: a resident model in a worker process, and the client that talks to it."""

from faultscope.engine.types import (
    Baseline,
    Continuation,
    Measurement,
    NoiseFloor,
    Outcome,
    Probe,
    judge,
    probe_text,
    saturating_exp,
)
from faultscope.llamacpp.settings import Settings

__all__ = [
    "Baseline",
    "Continuation",
    "Measurement",
    "NoiseFloor",
    "Outcome",
    "Probe",
    "Settings",
    "judge",
    "probe_text",
    "saturating_exp",
]
