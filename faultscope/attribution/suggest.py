"""From the blame of a model's tensors to a recipe."""

import math
from collections import defaultdict
from collections.abc import Mapping

from faultscope.attribution.client import SwapClient
from faultscope.attribution.fit import Observation, Unit, fit_types
from faultscope.attribution.harm import Harm, harm_of
from faultscope.attribution.plain import PlainMixes
from faultscope.attribution.recipe import (
    RecipeRequest,
    TensorTypes,
    file_bytes,
    possible_types,
    stored_bytes,
    type_in,
)
from faultscope.attribution.rounding import Importance, RoundingErrors
from faultscope.attribution.search import Group, by_role
from faultscope.attribution.shelf import Shelf
from faultscope.base.errors import InputError, option
from faultscope.base.files import require_room
from faultscope.layout.container import Model
from faultscope.layout.quants import GgmlType
from faultscope.llamacpp.imatrix import read_imatrix
from faultscope.llamacpp.quantize import imatrix_keys
from faultscope.llamacpp.recipe import quantizable_names
from faultscope.llamacpp.settings import Settings

# The model's tensor is what llama-quantize would make again if their errors are this close.
_SAME_ERROR = 0.005
# No tensor gets less than this share of the bytes that an even spread would give it.
_LEAST_SHARE = 0.65


class RecipeSearch:
    """Searches for the recipes. It is made before any measurement, to refuse one out of reach at once."""

    def __init__(
        self, model: Model, source: Model, request: RecipeRequest, retypable: set[str], settings: Settings
    ) -> None:
        self._model, self._source, self._request = model, source, request
        imatrix = read_imatrix(request.imatrix.path, source) if request.imatrix else None
        self._importance: Importance = imatrix.importance if imatrix else {}
        self.imatrix_keys = imatrix_keys(request.imatrix.path, imatrix) if request.imatrix and imatrix else {}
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
        require_room(
            request.rungs[0].path.parent,
            min(max(limits), source.n_bytes),
            f"The recipe is judged by building it beside {request.rungs[0].path}, which",
            "Make room, or write it to another disk.",
        )
        self.plain = PlainMixes(source, quantizable, self._importance)
        self.shelf = Shelf.of(source, model, self._importance, settings)

    def _types_of(self, name: str, retypable: set[str]) -> list[GgmlType]:
        original, own = self._source.by_name[name], type_in(self._model, name)
        types = possible_types(original, own, has_importance=name in self._importance)
        if name in retypable:
            return types
        # It can't be measured, so it stays as it is, or as near to that as can be built.
        gaps = {kind: abs(stored_bytes(original, kind) - stored_bytes(original, own)) for kind in types}
        return [own if own in types else min(types, key=gaps.__getitem__)]

    def fit(
        self, harms: Mapping[Group, Harm], client: SwapClient, budget: int
    ) -> tuple[list[TensorTypes], int]:
        """A recipe for each size, from the harm of the model's tensors, and the runs that they took."""
        free = {name: self._worth_trying(name) for name, types in self._types.items() if len(types) > 1}
        errors = client.rounding_errors(free, self._importance)
        if broken := [name for name in free if not all(map(math.isfinite, errors[name].by_type.values()))]:
            raise InputError(f"{broken[0]} of {self._source.name} has weights that can't be quantized.")

        units = [unit for group, harm in harms.items() for unit in self._units(group, harm, errors)]
        unblamed = sorted(free.keys() - {name for group in harms for name in group})
        # Each of these takes a run before anything can be predicted for it.
        groups = [(name,) for name in unblamed] if 2 * len(unblamed) <= budget else by_role(unblamed)
        for group in groups:
            units += self._units(group, None, errors)

        def measure(names: Group, ggml_type: GgmlType) -> Harm:
            return harm_of(client.kl_requantized(names, ggml_type, self.shelf), client.overview)

        fixed = {name: kind for name, kind in self._smallest.items() if name not in free}
        free_bytes = sum(stored_bytes(self._source.by_name[name], self._smallest[name]) for name in free)
        rooms = [rung.size_limit - self._least_bytes + free_bytes for rung in self._request.rungs]
        ladder, n_runs = fit_types(units, rooms, budget, measure)
        return [
            fixed | {name: kind for unit, kind in zip(units, chosen, strict=True) for name in unit.names}
            for chosen in ladder
        ], n_runs

    def _worth_trying(self, name: str) -> list[GgmlType]:
        """A tensor's types, less those far below what the smallest size can afford. They are the slowest."""
        tensor, types = self._source.by_name[name], self._types[name]
        n_weights = sum(self._source.by_name[each].n_weights for each in self._types)
        spare_bytes = min(rung.size_limit for rung in self._request.rungs) - self._least_bytes
        # Every tensor can have its share of the spare bytes at once, so what is left fits each size.
        share = stored_bytes(tensor, self._smallest[name]) + spare_bytes * tensor.n_weights / n_weights
        sizes = {kind: stored_bytes(tensor, kind) for kind in types}
        affordable = max(n_bytes for n_bytes in sizes.values() if n_bytes <= share)
        return [kind for kind in types if sizes[kind] >= min(_LEAST_SHARE * share, affordable)]

    def _units(self, group: Group, harm: Harm | None, errors: Mapping[str, RoundingErrors]) -> list[Unit]:
        """A group's tensors, parted where they can't take the same types. `harm` is the group's, if known."""
        alike: dict[tuple[GgmlType, ...], list[str]] = defaultdict(list)
        for name in group:
            if name in errors:
                alike[tuple(errors[name].by_type)].append(name)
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
            if harm and math.isfinite(harm.kl) and own_error and own_type.quantized:
                own_harm = harm.times(own_error / sum(model_errors.values()))
                unit.in_model = Observation(own_type, own_error, own_harm)
                is_remade = math.isclose(unit.errors.get(own_type, 0), own_error, rel_tol=_SAME_ERROR)
                if is_remade and unit.names == group:
                    unit.measured[own_type] = harm
            units.append(unit)
        return units
