"""From each group's KL at each token to the figures of a report."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, TypeVar

import numpy as np

from faultscope.attribution.origin import ChangedTensor
from faultscope.attribution.records import Drift, GroupBlame, LayerSum, RoleSum, TensorBlame
from faultscope.attribution.search import Group, badness
from faultscope.base.arrays import Floats
from faultscope.layout.bitmap.roles import layer_of, role_of
from faultscope.stats.serial import standard_error

K = TypeVar("K", bound=Hashable)


def finite_mean(kl: Floats) -> float | None:
    return float(kl.mean()) if np.isfinite(kl).all() else None


def same_kl(one: float | None, other: float | None) -> bool:
    if one is None or other is None:
        return one is other
    # One may be scored on a GPU and the other on the host, whose float32 sums round differently.
    return math.isclose(one, other, rel_tol=1e-3, abs_tol=2e-6)


class Attribution:
    """Sums the drift of tensors into parts.

    Sums are taken token by token, so that their errors allow for parts rising and falling together.
    """

    def __init__(
        self, whole: Floats, measured: Mapping[Group, Floats], changed: Mapping[str, ChangedTensor]
    ) -> None:
        self._whole, self._measured, self._changed = whole, measured, changed
        worst_first = sorted(measured, key=lambda group: -badness(measured[group]))
        self._singles = [group for group in worst_first if len(group) == 1]
        self._undivided = [group for group in worst_first if len(group) > 1]

    def whole(self) -> Drift:
        return Drift(**self._drift(self._whole))

    def remainder(self) -> Drift:
        return Drift(**self._drift(self._whole - self._sum(self._measured)))

    def tensors(self) -> list[TensorBlame]:
        return [
            TensorBlame(
                name=name,
                role=role_of(name),
                layer=layer_of(name),
                type=self._changed[name].tensor.type.name,
                source_type=self._changed[name].original.type.name,
                **self._part([(name,)]),
            )
            for (name,) in self._singles
        ]

    def groups(self) -> list[GroupBlame]:
        return [
            GroupBlame(role=role_of(group[0]), names=list(group), **self._part([group]))
            for group in self._undivided
        ]

    def by_role(self) -> list[RoleSum]:
        roles = _gather(self._measured, role_of)
        return [
            RoleSum(role=role, n_tensors=sum(map(len, roles[role])), **self._part(roles[role]))
            for role in sorted(roles, key=lambda role: -badness(self._sum(roles[role])))
        ]

    def by_layer(self) -> list[LayerSum]:
        layers = _gather(self._singles, layer_of)
        return [
            LayerSum(layer=layer, n_tensors=len(layers[layer]), **self._part(layers[layer]))
            for layer in sorted(layers, key=lambda layer: math.inf if layer is None else layer)
        ]

    def _sum(self, groups: Iterable[Group]) -> Floats:
        return sum((self._measured[group] for group in groups), np.zeros_like(self._whole))

    def _drift(self, kl: Floats) -> dict[str, Any]:
        """The fields of a `Drift`."""
        mean, whole = finite_mean(kl), finite_mean(self._whole)
        return {
            "kl_mean": mean,
            "kl_error": None if mean is None else standard_error(kl),
            "share": mean / whole if mean is not None and whole else None,
        }

    def _part(self, groups: list[Group]) -> dict[str, Any]:
        """The fields of a `Part`."""
        kl = self._sum(groups)
        mean = finite_mean(kl)
        n_bytes_saved = sum(self._changed[name].n_bytes_saved for group in groups for name in group)
        per_mb = mean / (n_bytes_saved / 1e6) if mean is not None and n_bytes_saved > 0 else None
        return {**self._drift(kl), "n_bytes_saved": n_bytes_saved, "kl_per_mb": per_mb}


def _gather(groups: Iterable[Group], key: Callable[[str], K]) -> dict[K, list[Group]]:
    gathered: dict[K, list[Group]] = defaultdict(list)
    for group in groups:
        gathered[key(group[0])].append(group)
    return gathered
