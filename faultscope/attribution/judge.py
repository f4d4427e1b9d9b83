"""Building recipes, and judging them on a text that they were not fitted to."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from faultscope.attribution.client import SwapClient
from faultscope.attribution.origin import computes_alike
from faultscope.attribution.recipe import (
    RecipeRequest,
    Rung,
    TensorTypes,
    as_typed,
    quantize_command,
    stored_bytes,
    type_in,
)
from faultscope.attribution.records import PlainMix, Suggestion, TypeChange
from faultscope.attribution.suggest import RecipeSearch
from faultscope.base.arrays import Floats
from faultscope.base.errors import OutputError
from faultscope.base.files import scratch_file
from faultscope.base.progress import log
from faultscope.engine.types import Probe, long_passage, probe_text
from faultscope.layout.container import Model, open_model
from faultscope.layout.container.header import DEFAULT_ALIGNMENT
from faultscope.layout.quants.labels import Label
from faultscope.llamacpp.process import Worker
from faultscope.llamacpp.runtime import LoadedModel
from faultscope.llamacpp.settings import Settings
from faultscope.quality.perplexity import Evaluation, summarize
from faultscope.quality.protocol import Protocol
from faultscope.quality.ranking import paired_verdict
from faultscope.quality.reading import read_text_windows
from faultscope.quality.scoring import Scored, ScoredTokens, Scoring

_OPENING_CHARACTERS = 200
_WINNERS: dict[str | None, Literal["model", "recipe"]] = {"a": "model", "b": "recipe"}
_QUANTIZATION_VERSION = 2
# A contest ends after one of these numbers of windows, if the difference is this many times its margin.
_EARLY_ENDS, _CLEAR_MARGINS = (4, 8), 1.25


class _Entry(NamedTuple):
    """A file that has been scored."""

    n_bytes: int
    scored: Scored

    def followed_by(self, later: "_Entry") -> "_Entry":
        return self._replace(scored=self.scored.followed_by(later.scored))


class RecipeJudge(contextlib.ExitStack):
    """Holds each recipe against the model, and against the largest plain mix that fits its size."""

    def __init__(self, request: RecipeRequest, search: RecipeSearch, client: SwapClient) -> None:
        super().__init__()
        self._search, self._client = search, client
        self._model, self._source = search.shelf.model, search.shelf.source
        self._imatrix = imatrix = request.imatrix
        self._imatrix_path = as_typed(imatrix.name, imatrix.path) if imatrix else None
        self._builder = self.enter_context(Worker())
        whole = _unseen_text(client.probe)
        n_windows = self._builder.call(_count_windows, self._source, whole, client.settings)
        self._scorings = {
            protocol: self.enter_context(Scoring(self._source, protocol, client.settings))
            for protocol in _stretches(whole, n_windows)
        }
        self._of_model: dict[Protocol, _Entry] = {}

    def suggestion(self, rung: Rung, found: TensorTypes, n_runs: int) -> tuple[Suggestion, TensorTypes]:
        """The verdict, and the types to write: the plain mix's, unless those found are measurably better."""
        log.info("building the recipe for %s bytes, to judge it on another text", f"{rung.size_limit:,}")
        mix = self._search.plain.largest_within(rung.size_limit)
        recipe, label = found, self._search.plain.label_for(found)
        old, new, *others = self._contest([(label, found), *([(mix.label, mix.recipe)] if mix else [])], rung)
        plain = None
        if mix:
            (rival,) = others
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

    def _contest(self, recipes: Sequence[tuple[Label, TensorTypes]], rung: Rung) -> list[_Entry]:
        """The model and each recipe, scored on as much text as it takes to tell the first from its rivals."""
        entries: list[_Entry] = []
        for protocol, scoring in self._scorings.items():
            if protocol not in self._of_model:
                (scored,) = scoring.scores([self._model], split_as_base=True)
                self._of_model[protocol] = _Entry(self._model.n_bytes, scored)
            later = [self._of_model[protocol], *(self._entry(protocol, *each, rung.path) for each in recipes)]
            entries = list(map(_Entry.followed_by, entries, later)) if entries else later
            old, new, *plain = entries
            rivals = plain if plain and rung.size_limit < old.n_bytes else [old, *plain]
            if all(_is_clear(rival, new) for rival in rivals):
                break
        return entries

    def _entry(self, protocol: Protocol, label: Label, recipe: TensorTypes, beside: Path) -> _Entry:
        def measure() -> Floats:
            if computes_alike(file, self._model):
                return np.concatenate(self._of_model[protocol].scored.tokens)
            (scored,) = self._scorings[protocol].scores([file], split_as_base=True)
            return np.concatenate(scored.tokens)

        key = (protocol, self._search.shelf.folder.name, sorted((name, t.name) for name, t in recipe.items()))
        with self._built(label, recipe, beside) as file:
            tokens = ScoredTokens(*self._client.kl(key, measure).reshape(len(ScoredTokens._fields), -1))
        return _Entry(file.n_bytes, self._of_model[protocol].scored._replace(tokens=tokens))

    @contextlib.contextmanager
    def _built(self, label: Label, recipe: TensorTypes, beside: Path) -> Iterator[Model]:
        keys: dict[str, str | int] = {
            "general.quantization_version": _QUANTIZATION_VERSION,
            "general.file_type": label.id,
        }
        if "general.alignment" in self._source.metadata:
            keys["general.alignment"] = DEFAULT_ALIGNMENT
        keys |= self._search.imatrix_keys
        with scratch_file(beside) as scratch:
            try:
                self._builder.call(self._search.shelf.build, scratch, recipe, keys)
            except OutputError as error:
                # It names the scratch file, which the user has never seen.
                raise OutputError(
                    f"The recipe is judged by building it beside {beside}, and that file can't be written. "
                    "Its disk or your quota may be full. Make room, or write it to another disk."
                ) from error
            if self._imatrix:
                self._imatrix.require_unchanged()
            yield open_model(scratch)


def _count_windows(source: Model, protocol: Protocol, settings: Settings) -> int:
    """Use it only inside a worker."""
    with LoadedModel(source.paths, settings, vocabulary_only=True) as loaded:
        return len(read_text_windows(loaded, protocol.within_context_of(source)).windows)


def _stretches(whole: Protocol, n_windows: int) -> list[Protocol]:
    """Cut a text at the windows after which a contest may end."""
    cuts = [0, *(end for end in _EARLY_ENDS if end < n_windows), n_windows]
    return [replace(whole, n_skipped=start, count=end) for start, end in itertools.pairwise(cuts)]


def _is_clear(one: _Entry, other: _Entry) -> bool:
    difference = paired_verdict("", "", one.scored.tokens.kl, other.scored.tokens.kl).kl_difference
    if difference is None or difference.estimate is None or difference.high is None:
        return difference is None
    return abs(difference.estimate) > _CLEAR_MARGINS * (difference.high - difference.estimate)


def _changes(recipe: TensorTypes, model: Model, source: Model) -> list[TypeChange]:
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
