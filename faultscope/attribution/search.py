"""Which tensors to swap in together, when the budget doesn't reach to a run for each."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from faultscope.base.arrays import Floats
from faultscope.base.errors import InputError, option
from faultscope.base.progress import progress_bar
from faultscope.layout.bitmap.roles import layer_of, role_of

Group = tuple[str, ...]
"""Names of tensors that are swapped in together, in the order of their layers."""

T = TypeVar("T")

# A larger group is split in two steps, which finds one bad tensor among n in about 2 sqrt(n) runs.
_SPLIT_AT_ONCE = 12


def by_role(names: Iterable[str]) -> list[Group]:
    roles: dict[str, list[str]] = defaultdict(list)
    for name in sorted(names, key=lambda name: (layer_of(name) or 0, name)):
        roles[role_of(name)].append(name)
    return [tuple(members) for members in roles.values()]


def by_layer(names: Iterable[str]) -> list[Group]:
    """A tensor outside the layers is a group of its own."""
    layers: dict[int | str, list[str]] = defaultdict(list)
    for name in names:
        layers[name if (layer := layer_of(name)) is None else layer].append(name)
    return [tuple(members) for members in layers.values()]


def coarse_to_fine(
    names: Sequence[str], budget: int, measure: Callable[[Group], Floats]
) -> tuple[dict[Group, Floats], int]:
    """Each token's KL for groups that hold every name once, and the runs that this took.

    It measures whole roles, and then keeps splitting the worst group.
    """
    pending = [(name,) for name in names] if len(names) <= budget else by_role(names)
    if len(pending) > budget:
        raise InputError(
            f"A {option('budget')} of {budget:,} is too small: the {len(pending)} roles take a run each."
        )
    return split_worst(pending, budget, measure, badness)


def split_worst(
    pending: Sequence[Group], budget: int, measure: Callable[[Group], T], severity: Callable[[T], float]
) -> tuple[dict[Group, T], int]:
    """Measure groups, and then the parts of the worst while runs are left. Also gives the runs taken."""
    measured: dict[Group, T] = {}
    n_runs = 0
    with progress_bar("swapping tensors", total=min(sum(map(len, pending)), budget), unit="run") as bar:
        while True:
            for group in pending:
                measured[group] = measure(group)
                bar.update()
            n_runs += len(pending)
            divisible = [group for group in measured if len(group) > 1]
            if not divisible or budget - n_runs < 2:
                return measured, n_runs
            worst = max(divisible, key=lambda group: severity(measured[group]))
            del measured[worst]
            pending = _split(worst, budget - n_runs)


def badness(kl: Floats) -> float:
    """The mean KL, with logits that are not finite worst of all."""
    mean = float(kl.mean())
    return mean if math.isfinite(mean) else math.inf


def _split(group: Group, most_parts: int) -> list[Group]:
    n_parts = min(len(group) if len(group) <= _SPLIT_AT_ONCE else math.isqrt(len(group)), most_parts)
    return [group[len(group) * i // n_parts : len(group) * (i + 1) // n_parts] for i in range(n_parts)]
