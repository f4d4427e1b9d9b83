"""From the blame of a model's tensors to a recipe, which is then built and judged on another text."""

import math
import shutil
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from faultscope.attribution.client import SwapClient
from faultscope.attribution.fit import Observation, Unit, fit_types
from faultscope.attribution.recipe import (
    Recipe,
    file_bytes,
    label_of,
    patterns,
    possible_types,
    quantize_command,
    stored_bytes,
)
from faultscope.attribution.records import Suggestion, TypeChange
from faultscope.attribution.rounding import Importance, RoundingErrors
from faultscope.attribution.search import Group, badness, by_role
from faultscope.container import Model, open_model
from faultscope.engine.metrics.logits import Floats
from faultscope.engine.metrics.perplexity import summarize
from faultscope.engine.metrics.protocol import Protocol, long_passage
from faultscope.engine.metrics.ranking import paired_verdict
from faultscope.engine.metrics.scoring import score_models
from faultscope.engine.types import Probe, probe_text
from faultscope.errors import InputError, OutputError, option
from faultscope.files import scratch_file
from faultscope.llamacpp.imatrix import read_imatrix
from faultscope.llamacpp.process import run_isolated
from faultscope.llamacpp.quantize import QuantizeJob, quantize
from faultscope.llamacpp.recipe import quantizable_names
from faultscope.llamacpp.settings import Settings
from faultscope.progress import log
from faultscope.quants import GgmlType

# The model's tensor is what llama-quantize would make again if their errors are this close.
_SAME_ERROR = 0.005
# The floor is an average, so this share of a tensor's KL counts as its own even below the floor.
_LEAST_HARM = 0.25
_OPENING_CHARACTERS = 200


@dataclass(frozen=True, kw_only=True)
class Wish:
    """What the user asks of a recipe."""

    path: Path
    size_limit: int
    imatrix: Path | None


class RecipeSearch:
    """It is made before any tensor is measured, so that a recipe out of reach is refused at once."""

    def __init__(self, model: Model, source: Model, wish: Wish, retypable: set[str]) -> None:
        self._model, self._source, self._wish = model, source, wish
        self._importance: Importance = read_imatrix(wish.imatrix, source).importance if wish.imatrix else {}
        quantizable = quantizable_names(source)
        self._types = {
            t.name: self._types_of(t.name, retypable) for t in source.tensors if t.name in quantizable
        }
        if not self._types:
            raise InputError(
                f"llama-quantize would quantize no tensor of {source.name}, so it has no recipe."
            )
        self._smallest = {
            name: min(types, key=lambda kind: stored_bytes(source.by_name[name], kind))
            for name, types in self._types.items()
        }
        self._least_bytes = file_bytes(source, self._smallest, has_imatrix=bool(wish.imatrix))
        if wish.size_limit < self._least_bytes:
            smaller = "" if wish.imatrix else f" An {option('imatrix')} may allow smaller types."
            raise InputError(
                f"No recipe for {source.name} fits in {wish.size_limit:,} bytes. The smallest takes "
                f"{self._least_bytes:,}, so set {option('size')} to {self._least_bytes} or more.{smaller}"
            )
        _require_room(wish.path, min(wish.size_limit, source.n_bytes))

    def _own_type(self, name: str) -> GgmlType:
        return (self._model.by_name.get(name) or self._model.head or self._source.by_name[name]).type

    def _types_of(self, name: str, retypable: set[str]) -> list[GgmlType]:
        original, own = self._source.by_name[name], self._own_type(name)
        types = possible_types(original, own, has_importance=name in self._importance)
        if name in retypable:
            return types
        # It can't be measured, so it stays as it is, or as near to that as can be built.
        gaps = {kind: abs(stored_bytes(original, kind) - stored_bytes(original, own)) for kind in types}
        return [own if own in types else min(types, key=gaps.__getitem__)]

    def fit(self, blamed: Mapping[Group, Floats], client: SwapClient, budget: int) -> tuple[Recipe, int]:
        """The recipe, and the runs that it took."""
        free = {name: types for name, types in self._types.items() if len(types) > 1}
        errors = client.rounding_errors(free, self._importance)
        if broken := [name for name in free if not all(map(math.isfinite, errors[name].by_type.values()))]:
            raise InputError(f"{broken[0]} of {self._source.name} has weights that can't be quantized.")

        def harm(kl: Floats) -> float:
            # A file pays the floor once, and not once for each tensor.
            return max(badness(kl) - client.overview.kl_floor, _LEAST_HARM * badness(kl))

        units = [unit for group, kl in blamed.items() for unit in self._units(group, harm(kl), errors)]
        unblamed = sorted(free.keys() - {name for group in blamed for name in group})
        for group in [(name,) for name in unblamed] if 2 * len(unblamed) <= budget else by_role(unblamed):
            units += self._units(group, math.nan, errors)

        def measure(names: Group, ggml_type: GgmlType) -> float:
            return harm(client.kl_requantized(names, ggml_type, self._importance))

        least_in_units = sum(min(unit.n_bytes.values()) for unit in units)
        room = self._wish.size_limit - self._least_bytes + least_in_units
        chosen, n_runs = fit_types(units, room, budget, measure)
        fitted = {name: kind for unit, kind in zip(units, chosen, strict=True) for name in unit.names}
        return self._smallest | fitted, n_runs

    def _units(self, group: Group, kl: float, errors: Mapping[str, RoundingErrors]) -> list[Unit]:
        """A group's tensors, parted where they can't take the same types. `kl` is the group's, if known."""
        alike: dict[tuple[GgmlType, ...], list[str]] = defaultdict(list)
        for name in group:
            if name in errors:
                alike[tuple(self._types[name])].append(name)
        model_errors = {name: errors[name].of_model for name in group if name in errors}
        units = []
        for types, names in alike.items():
            originals = [self._source.by_name[name] for name in names]
            unit = Unit(
                names=tuple(names),
                n_bytes={kind: sum(stored_bytes(tensor, kind) for tensor in originals) for kind in types},
                errors={kind: sum(errors[name].by_type[kind] for name in names) for kind in types},
            )
            own_type, own_error = self._own_type(names[0]), sum(model_errors[name] for name in names)
            if math.isfinite(kl) and own_error:
                own_kl = kl * own_error / sum(model_errors.values())
                unit.in_model = Observation(own_type, own_error, own_kl)
                if unit.names == group and math.isclose(
                    unit.errors.get(own_type, 0), own_error, rel_tol=_SAME_ERROR
                ):
                    unit.measured[own_type] = kl
            units.append(unit)
        return units

    def judge(self, recipe: Recipe, n_runs: int, probe: Probe, settings: Settings) -> Suggestion:
        """Build the recipe with llama.cpp's quantizer, and hold that file against the model."""
        model, source, wish = self._model, self._source, self._wish
        log.info("building the recipe, to judge it on another text")
        with scratch_file(wish.path) as scratch:
            job = QuantizeJob(
                source=source.paths[0],
                output=scratch,
                label=label_of(source, recipe),
                pure=False,
                tensor_types=patterns(recipe),
                imatrix=wish.imatrix,
                threads=settings.threads,
            )
            run_isolated(quantize, job)
            built = open_model(scratch)
            old, new = score_models([model, built], source, _unseen_text(probe), settings, split_as_base=True)
        verdict = paired_verdict("model", "recipe", old.tokens.kl, new.tokens.kl)
        return Suggestion(
            path=str(wish.path),
            command=quantize_command(source, recipe, wish.path, wish.imatrix),
            n_bytes=built.n_bytes,
            size_limit=wish.size_limit,
            types={name: kind.name for name, kind in recipe.items()},
            changes=self._changes(recipe),
            better=verdict.better and ("model" if verdict.better == "a" else "recipe"),
            recipe=summarize(str(wish.path), source.name, new._replace(notes=[])),
            model=summarize(model.name, source.name, old),
            kl_difference=verdict.kl_difference,
            n_runs=n_runs,
        )

    def _changes(self, recipe: Recipe) -> list[TypeChange]:
        changes = []
        for name, after in recipe.items():
            original, before = self._source.by_name[name], self._own_type(name)
            if after != before:
                added = stored_bytes(original, after) - stored_bytes(original, before)
                changes.append(
                    TypeChange(name=name, before=before.name, after=after.name, n_bytes_added=added)
                )
        return sorted(changes, key=lambda change: -change.n_bytes_added)


def _require_room(path: Path, n_bytes: int) -> None:
    free_bytes = shutil.disk_usage(path.parent).free
    if free_bytes < n_bytes:
        raise OutputError(
            f"The recipe is judged by building it beside {path}, which takes up to {n_bytes:,} bytes, and "
            f"{free_bytes:,} are free there. Make room, or write it to another disk."
        )


def _unseen_text(probe: Probe) -> Protocol:
    fitted_on_it = long_passage().startswith(probe.text[:_OPENING_CHARACTERS])
    return Protocol.of_long_probe(probe_text(None) if fitted_on_it else long_passage())
