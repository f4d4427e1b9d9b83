"""Building recipes with llama.cpp's quantizer, and judging them on a text that they were not fitted to."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from faultscope.attribution.recipe import (
    Recipe,
    RecipeRequest,
    Rung,
    as_typed,
    patterns,
    quantize_command,
    stored_bytes,
    type_in,
)
from faultscope.attribution.records import PlainMix, Suggestion, TypeChange
from faultscope.attribution.suggest import RecipeSearch
from faultscope.base.errors import OutputError
from faultscope.base.files import scratch_file
from faultscope.base.progress import log
from faultscope.engine.types import Probe, long_passage, probe_text
from faultscope.layout.container import Model, open_model
from faultscope.layout.quants.labels import Label
from faultscope.llamacpp.process import run_isolated
from faultscope.llamacpp.quantize import QuantizeJob, quantize
from faultscope.llamacpp.settings import Settings
from faultscope.quality.perplexity import Evaluation, summarize
from faultscope.quality.protocol import Protocol
from faultscope.quality.ranking import paired_verdict
from faultscope.quality.scoring import Scored, score_models

_OPENING_CHARACTERS = 200
_WINNERS: dict[str | None, Literal["model", "recipe"]] = {"a": "model", "b": "recipe"}


class _Entry(NamedTuple):
    """A file that has been scored."""

    n_bytes: int
    scored: Scored


class RecipeJudge:
    """Holds each recipe against the model, and against the largest plain mix that fits its size."""

    def __init__(
        self,
        request: RecipeRequest,
        search: RecipeSearch,
        *,
        model: Model,
        source: Model,
        fitted_on: Probe,
        settings: Settings,
    ) -> None:
        self._search, self._model, self._source, self._settings = search, model, source, settings
        self._imatrix = imatrix = request.imatrix
        self._imatrix_path = as_typed(imatrix.name, imatrix.path) if imatrix else None
        self._protocol = _unseen_text(fitted_on)
        self._of_model: _Entry | None = None

    def suggestion(self, rung: Rung, found: Recipe, n_runs: int) -> tuple[Suggestion, Recipe]:
        """The verdict, and the types to write: the plain mix's, unless those found are measurably better."""
        log.info("building the recipe for %s bytes, to judge it on another text", f"{rung.size_limit:,}")
        mix = self._search.plain.largest_within(rung.size_limit)
        recipe, label = found, self._search.plain.label_for(found)
        rivals = [(mix.label, mix.recipe)] if mix and not self._search.gives_the_model(mix.recipe) else []
        old, new, *others = self._scored([(label, found), *rivals], rung.path)
        plain = None
        if mix:
            rival = others[0] if others else old
            verdict = paired_verdict("plain", "found", rival.scored.tokens.kl, new.scored.tokens.kl)
            plain = PlainMix(
                label=mix.label.name,
                n_bytes=rival.n_bytes,
                scores=self._summary(mix.label.name, rival),
                beaten=verdict.better == "b",
                kl_difference=verdict.kl_difference,
            )
            if not plain.beaten:
                recipe, label, new = mix.recipe, mix.label, rival
        verdict = paired_verdict("model", "recipe", old.scored.tokens.kl, new.scored.tokens.kl)
        return Suggestion(
            path=str(rung.path),
            command=quantize_command(self._source, label, rung.path, self._imatrix_path),
            label=label.name,
            n_bytes=new.n_bytes,
            size_limit=rung.size_limit,
            types={name: kind.name for name, kind in recipe.items()},
            changes=_changes(recipe, self._model, self._source),
            better=_WINNERS.get(verdict.better),
            recipe=self._summary(str(rung.path), new),
            model=summarize(self._model.name, self._source.name, old.scored),
            kl_difference=verdict.kl_difference,
            plain=plain,
            n_runs=n_runs,
        ), recipe

    def _summary(self, name: str, entry: _Entry) -> Evaluation:
        return summarize(name, self._source.name, entry.scored._replace(notes=[]))

    def _scored(self, recipes: Sequence[tuple[Label, Recipe]], beside: Path) -> list[_Entry]:
        """The model, which is run only the first time, and then a file built from each recipe."""
        with contextlib.ExitStack() as stack:
            files = [stack.enter_context(self._built(*each, beside)) for each in recipes]
            if self._of_model is None:
                files.append(self._model)
            scores = score_models(files, self._source, self._protocol, self._settings, split_as_base=True)
        entries = [_Entry(file.n_bytes, scored) for file, scored in zip(files, scores, strict=True)]
        self._of_model = self._of_model or entries.pop()
        return [self._of_model, *entries]

    @contextlib.contextmanager
    def _built(self, label: Label, recipe: Recipe, beside: Path) -> Iterator[Model]:
        with scratch_file(beside) as scratch:
            job = QuantizeJob(
                source=self._source.paths[0],
                output=scratch,
                label=label,
                pure=False,
                tensor_types=patterns(recipe),
                imatrix=self._imatrix_path,
                threads=self._settings.threads,
            )
            try:
                run_isolated(quantize, job)
            except OutputError as error:
                # It names the scratch file, which the user has never seen.
                raise OutputError(
                    f"The recipe is judged by building it beside {beside}, and that file can't be written. "
                    "Its disk or your quota may be full. Make room, or write it to another disk."
                ) from error
            if self._imatrix:
                self._imatrix.require_unchanged()
            yield open_model(scratch)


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
