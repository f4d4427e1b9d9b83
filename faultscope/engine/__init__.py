"""The only importer of llama.cpp: resident model, replay, scoring, ggml's codecs, the worker process."""

from faultscope.engine.records import (
    Baseline,
    Continuation,
    Measurement,
    NoiseFloor,
    Outcome,
    Probe,
    Settings,
    judge,
    probe_text,
    saturating_exp,
)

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
