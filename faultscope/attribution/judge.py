"""Building a recipe with llama.cpp's quantizer, and holding that file against the model on another text."""

import shutil
from pathlib import Path
from typing import Literal

from faultscope.attribution.recipe import (
    Recipe,
    RecipeRequest,
    as_typed,
    label_of,
    patterns,
    quantize_command,
    stored_bytes,
    type_in,
)
from faultscope.attribution.records import Suggestion, TypeChange
from faultscope.base.errors import OutputError
from faultscope.base.files import scratch_file
from faultscope.base.progress import log
from faultscope.engine.types import Probe, long_passage, probe_text
from faultscope.layout.container import Model, open_model
from faultscope.llamacpp.process import run_isolated
from faultscope.llamacpp.quantize import QuantizeJob, quantize
from faultscope.llamacpp.settings import Settings
from faultscope.quality.perplexity import summarize
from faultscope.quality.protocol import Protocol
from faultscope.quality.ranking import paired_verdict
from faultscope.quality.scoring import score_models

_OPENING_CHARACTERS = 200
_WINNERS: dict[str | None, Literal["model", "recipe"]] = {"a": "model", "b": "recipe"}


def require_room(path: Path, n_bytes: int) -> None:
    free_bytes = shutil.disk_usage(path.parent).free
    if free_bytes < n_bytes:
        raise OutputError(
            f"The recipe is judged by building it beside {path}, which takes up to {n_bytes:,} bytes, and "
            f"{free_bytes:,} are free there. Make room, or write it to another disk."
        )


def judge_recipe(
    recipe: Recipe,
    request: RecipeRequest,
    *,
    model: Model,
    source: Model,
    fitted_on: Probe,
    settings: Settings,
    n_runs: int,
) -> Suggestion:
    log.info("building the recipe, to judge it on another text")
    imatrix_path = as_typed(request.imatrix.name, request.imatrix.path) if request.imatrix else None
    with scratch_file(request.path) as scratch:
        job = QuantizeJob(
            source=source.paths[0],
            output=scratch,
            label=label_of(source, recipe),
            pure=False,
            tensor_types=patterns(recipe),
            imatrix=imatrix_path,
            threads=settings.threads,
        )
        try:
            run_isolated(quantize, job)
        except OutputError as error:
            # It names the scratch file, which the user has never seen.
            raise OutputError(
                f"The recipe is judged by building it beside {request.path}, and that file can't be written. "
                "Its disk or your quota may be full. Make room, or write it to another disk."
            ) from error
        if request.imatrix:
            request.imatrix.require_unchanged()
        built = open_model(scratch)
        old, new = score_models([model, built], source, _unseen_text(fitted_on), settings, split_as_base=True)
    verdict = paired_verdict("model", "recipe", old.tokens.kl, new.tokens.kl)
    return Suggestion(
        path=str(request.path),
        command=quantize_command(source, recipe, request.path, imatrix_path),
        n_bytes=built.n_bytes,
        size_limit=request.size_limit,
        types={name: kind.name for name, kind in recipe.items()},
        changes=_changes(recipe, model, source),
        better=_WINNERS.get(verdict.better),
        recipe=summarize(str(request.path), source.name, new._replace(notes=[])),
        model=summarize(model.name, source.name, old),
        kl_difference=verdict.kl_difference,
        n_runs=n_runs,
    )


def _changes(recipe: Recipe, model: Model, source: Model) -> list[TypeChange]:
    changes = []
    for name, after in recipe.items():
        original, before = source.by_name[name], type_in(model, name)
        if after != before:
            added = stored_bytes(original, after) - stored_bytes(original, before)
            changes.append(TypeChange(name=name, before=before.name, after=after.name, n_bytes_added=added))
    return sorted(changes, key=lambda change: -change.n_bytes_added)


def _unseen_text(probe: Probe) -> Protocol:
    fitted_on_it = long_passage().startswith(probe.text[:_OPENING_CHARACTERS])
    return Protocol.of_long_probe(probe_text(None) if fitted_on_it else long_passage())
