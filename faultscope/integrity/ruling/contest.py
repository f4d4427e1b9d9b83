"""Running a model and a baseline on one probe, where nothing in their bytes shows which is the intact one."""

import contextlib
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path

from faultscope.base.progress import log
from faultscope.engine.types import make_probe
from faultscope.integrity.findings import Ruling, damage_among
from faultscope.integrity.rules.builtin import LOADER_RULES, STRUCTURE_RULES
from faultscope.integrity.rules.subject import Subject, apply_rules
from faultscope.integrity.trial_run import Garbage, run_probe
from faultscope.layout.container import Model
from faultscope.layout.sources import LocalFile
from faultscope.llamacpp.loader import Loader
from faultscope.llamacpp.settings import Settings

# A harmless flip moves a quantized model's perplexity by a few percent, either way.
_CLEAR_FACTOR = 1.5


def contest(model: Model, baseline: Model, loader: Loader, settings: Settings) -> Ruling | None:
    """Rule against the clearly worse one. None if neither is, or if something but damage stops a run."""
    if (ppl := _perplexity(Subject(model, loader), settings)) is None:
        return None
    try:
        with _as_files(baseline) as copy:
            baseline_ppl = _perplexity(Subject(copy, loader), settings)
    except OSError as error:
        log.warning("There is no room to run %s as it was sealed: %s", model.name, error.strerror)
        return None
    if baseline_ppl is None or max(ppl, baseline_ppl) <= _CLEAR_FACTOR * min(ppl, baseline_ppl):
        return None
    return Ruling(
        cause="damaged" if ppl > baseline_ppl else "baseline_damaged",
        ppl=ppl if math.isfinite(ppl) else None,
        baseline_ppl=baseline_ppl if math.isfinite(baseline_ppl) else None,
        decided_by_run=True,
    )


def only_baseline_loads(model: Model, baseline: Model, loader: Loader) -> bool:
    if not _is_refused(Subject(model, loader)):
        return False
    with contextlib.suppress(OSError), _as_files(baseline) as copy:
        return not _is_refused(Subject(copy, loader))
    return False


def _is_refused(subject: Subject) -> bool:
    return bool(damage_among(apply_rules([*STRUCTURE_RULES, *LOADER_RULES], subject)))


def _perplexity(subject: Subject, settings: Settings) -> float | None:
    """Infinite for a file that llama.cpp refuses, or whose logits aren't finite."""
    if _is_refused(subject):
        return math.inf
    run = run_probe(subject, make_probe(), settings)
    if run.ppl is None and any(isinstance(finding, Garbage) for finding in run.findings):
        return math.inf
    return run.ppl


@contextlib.contextmanager
def _as_files(model: Model) -> Iterator[Model]:
    """llama.cpp reads only files, so a shard that is a view is written out for the while."""
    with tempfile.TemporaryDirectory(prefix="faultscope-") as folder:
        files = []
        for index, shard in enumerate(model.shards):
            source = shard.source
            if not isinstance(source, LocalFile):
                with (path := Path(folder, f"{index}.gguf")).open("wb") as file:
                    file.writelines(model.chunks(shard.start, shard.end))
                source = LocalFile.open(path)
            files.append(source)
        yield model.over(files)
