"""The keywords that public functions share. Each builds its `Probe` and `Settings` from them, once."""

from typing import TypedDict

import msgspec

from faultscope.base.files import StrPath
from faultscope.engine.types import Probe, make_probe
from faultscope.llamacpp.settings import EngineOptions, TuningOptions
from faultscope.tasks import optional_tasks


class ProbeOptions(TypedDict, total=False):
    """What is scored: the first `windows` runs of `tokens` tokens of the file `text`, or of a `passage`."""

    text: StrPath | None
    passage: str | None
    tokens: int | None
    windows: int | None


class TaskOptions(TypedDict, total=False):
    """Questions with known answers, which `chat` puts in the model's template."""

    tasks: StrPath | None
    chat: bool | None


class RunOptions(ProbeOptions, EngineOptions, total=False):
    """For a function that runs a model on a probe."""


class TrialOptions(RunOptions, TaskOptions, TuningOptions, total=False):
    """For a function that runs faults."""


def probe_of(options: ProbeOptions, stored: Probe | None = None) -> Probe:
    """The probe that some keywords describe. A `stored` one gives whatever they leave out."""
    text, passage = options.get("text"), options.get("passage")
    tokens, windows = options.get("tokens"), options.get("windows")
    probe = make_probe(text=text, passage=passage, tokens=tokens, windows=1 if windows is None else windows)
    if stored is None:
        return probe
    return msgspec.structs.replace(
        stored,
        text=stored.text if text is None and passage is None else probe.text,
        tokens=tokens or stored.tokens,
        windows=windows or stored.windows,
        allow_short=stored.allow_short and tokens is None,
    )


def trial_probe_of(options: TrialOptions, stored: Probe | None = None) -> Probe:
    """The same, with the tasks that faults are also judged by."""
    probe = probe_of(options, stored)
    tasks = optional_tasks(options.get("tasks"), chat=bool(options.get("chat")))
    return msgspec.structs.replace(probe, tasks=tasks or probe.tasks)
