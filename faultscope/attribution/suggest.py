"""From the blame of a model's tensors to a recipe."""

import math
import shutil
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from faultscope.attribution.client import SwapClient
from faultscope.attribution.fit import Observation, Unit, fit_types
from faultscope.attribution.plain import PlainMixes
from faultscope.attribution.recipe import (
    Recipe,
    RecipeRequest,
    file_bytes,
    possible_types,
    stored_bytes,
    type_in,
)
from faultscope.attribution.rounding import Importance, RoundingErrors
from faultscope.attribution.search import Group, badness, by_role
from faultscope.base.errors import InputError, OutputError, option
from faultscope.engine.metrics.logits import Floats
from faultscope.layout.container import Model
from faultscope.layout.quants import GgmlType
from faultscope.llamacpp.imatrix import read_imatrix
from faultscope.llamacpp.recipe import quantizable_names

# The model's tensor is what llama-quantize would make again if their errors are this close.
_SAME_ERROR = 0.005
# The floor is only typical, so this share of a tensor's KL counts as its own even below the floor.
_LEAST_HARM = 0.25


class RecipeSearch:
    """Searches for the recipes. It is made before any measurement, to refuse one out of reach at once."""

    def __init__(self, model: Model, source: Model, request: RecipeRequest, retypable: set[str]) -> None:
        self._model, self._source, self._request = model, source, request
        self._importance: Importance = (
            read_imatrix(request.imatrix.path, source).importance if request.imatrix else {}
        )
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
        self._least_bytes = file_bytes(source, self._smallest, has_imatrix=bool(request.imatrix))
        limits = [rung.size_limit for rung in request.rungs]
        if min(limits) < self._least_bytes:
            smaller = "" if request.imatrix else f" An {option('imatrix')} may allow smaller types."
            raise InputError(
                f"No recipe for {source.name} fits in {min(limits):,} bytes. The smallest takes "
                f"{self._least_bytes:,}, so set {option('size')} to {self._least_bytes} or more.{smaller}"
            )
        # A recipe and the plain mix that it must beat lie there together.
        _require_room(request.rungs[0].path, 2 * min(max(limits), source.n_bytes))
        self.plain = PlainMixes(source, quantizable, self._importance)
        self._errors: dict[str, RoundingErrors] = {}

    def gives_the_model(self, recipe: Recipe) -> bool:
        """Whether building a recipe would only make the model again, going by the rows that `fit` sampled."""
        return all(
            name in self._errors
            and kind == type_in(self._model, name)
            and self._errors[name].by_type.get(kind) == self._errors[name].of_model
            for name, kind in recipe.items()
        )

    def _types_of(self, name: str, retypable: set[str]) -> list[GgmlType]:
        original, own = self._source.by_name[name], type_in(self._model, name)
        types = possible_types(original, own, has_importance=name in self._importance)
        if name in retypable:
            return types
        # It can't be measured, so it stays as it is, or as near to that as can be built.
        gaps = {kind: abs(stored_bytes(original, kind) - stored_bytes(original, own)) for kind in types}
        return [own if own in types else min(types, key=gaps.__getitem__)]

    def fit(
        self, blamed: Mapping[Group, Floats], client: SwapClient, budget: int
    ) -> tuple[list[Recipe], int]:
        """A recipe for each size, and the runs that they took."""
        free = {name: types for name, types in self._types.items() if len(types) > 1}
        self._errors = errors = client.rounding_errors(free, self._importance)
        if broken := [name for name in free if not all(map(math.isfinite, errors[name].by_type.values()))]:
            raise InputError(f"{broken[0]} of {self._source.name} has weights that can't be quantized.")

        def harm(kl: Floats) -> float:
            # A file pays the floor once, and not once for each tensor.
            return max(badness(kl) - client.overview.kl_floor, _LEAST_HARM * badness(kl))

        units = [unit for group, kl in blamed.items() for unit in self._units(group, harm(kl), errors)]
        unblamed = sorted(free.keys() - {name for group in blamed for name in group})
        # Each of these takes a run before anything can be predicted for it.
        groups = [(name,) for name in unblamed] if 2 * len(unblamed) <= budget else by_role(unblamed)
        for group in groups:
            units += self._units(group, None, errors)

        def measure(names: Group, ggml_type: GgmlType) -> float:
            return harm(client.kl_requantized(names, ggml_type, self._importance))

        least_in_units = sum(min(unit.n_bytes.values()) for unit in units)
        rooms = [rung.size_limit - self._least_bytes + least_in_units for rung in self._request.rungs]
        ladder, n_runs = fit_types(units, rooms, budget, measure)
        return [
            self._smallest
            | {name: kind for unit, kind in zip(units, chosen, strict=True) for name in unit.names}
            for chosen in ladder
        ], n_runs

    def _units(self, group: Group, kl: float | None, errors: Mapping[str, RoundingErrors]) -> list[Unit]:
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
            own_type, own_error = type_in(self._model, names[0]), sum(model_errors[name] for name in names)
            if kl is not None and math.isfinite(kl) and own_error and own_type.quantized:
                own_kl = kl * own_error / sum(model_errors.values())
                unit.in_model = Observation(own_type, own_error, own_kl)
                is_remade = math.isclose(unit.errors.get(own_type, 0), own_error, rel_tol=_SAME_ERROR)
                if is_remade and unit.names == group:
                    unit.measured[own_type] = kl
            units.append(unit)
        return units


def _require_room(path: Path, n_bytes: int) -> None:
    free_bytes = shutil.disk_usage(path.parent).free
    if free_bytes < n_bytes:
        raise OutputError(
            f"The recipe is judged by building it beside {path}, which takes up to {n_bytes:,} bytes, and "
            f"{free_bytes:,} are free there. Make room, or write it to another disk."
        )
