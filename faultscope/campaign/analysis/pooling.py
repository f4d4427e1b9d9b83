"""Estimates from exported rows alone, of one run or of several."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np

from faultscope.base.arrays import Flags
from faultscope.base.errors import InputError
from faultscope.campaign.analysis.frames import frame_rows, is_frame
from faultscope.campaign.store.rows import TrialRow
from faultscope.stats.estimate import StratifiedSample
from faultscope.stats.interval import NOT_MEASURED, Rate

Condition = Callable[[TrialRow], bool] | str | Iterable[bool]
"""A function of a row, the name of a column, or True or False for each row."""


class _Run(NamedTuple):
    """What tells one model's rows in one campaign from all others."""

    name: str
    model: str
    seed: int | None
    drawn_from: str | None
    repeat: int
    """Rows of version 1 name no seed, so there a new run shows only by repeating the ids of trials."""


def estimate_rate(
    rows: Iterable[TrialRow] | Any,
    event: Condition = lambda row: row.outcome.hard,
    among: Condition | None = None,
    within: Condition | None = None,
) -> Rate:
    """The population's rate of `event` among the faults that `among` picks, as reports compute it.

    `rows` may be a pandas or polars data frame. Pass all the rows of a model and narrow them with `among`,
    since the interval needs each stratum's full count. When `among` goes by outcome, let `within` pick the
    rows whose strata could hold such outcomes, so that the interval allows for those that went unseen.

    Runs of one model with different seeds are averaged by their trials. Different models are pooled by their
    bits, with a warning.
    """
    listed = _listed(rows)
    if not listed:
        return NOT_MEASURED
    picked = np.ones(len(listed), np.bool_) if among is None else _flags(listed, among, "among")
    possible = None if within is None else _flags(listed, within, "within")
    runs, events = _runs(listed), _flags(listed, event, "event", picked)
    sample = _sample(listed, runs)
    pooled = sample.rate(events, picked, within=possible)
    if pooled.estimate is None or not _models_share_draws(listed, runs):
        return pooled
    # The models' errors then go together. The mean of their own limits allows for that in full.
    models = np.array([run.model for run in runs])
    parts = [own for own in (models == model for model in np.unique(models)) if (own & picked).any()]
    rates = [
        sample.rate(events, own & picked, within=possible if possible is None else own & possible)
        for own in parts
    ]
    sizes = [sample.weights[sample.stratum[own & picked]].sum() for own in parts]
    low, high = np.average([(rate.low, rate.high) for rate in rates], axis=0, weights=sizes).tolist()
    return msgspec.structs.replace(pooled, low=min(low, pooled.low), high=max(high, pooled.high))


def _models_share_draws(rows: list[Any], runs: list[_Run]) -> bool:
    """Whether two models were struck at the same places, as files of one layout are with one seed."""
    models = defaultdict(set)
    for run, row in zip(runs, rows, strict=True):
        models[run.seed, row.stratum, row.population].add(run.model)
    return any(len(each) > 1 for each in models.values())


def _listed(rows: Any) -> list[Any]:
    if is_frame(rows):
        return frame_rows(rows)
    listed = list(rows) if isinstance(rows, Iterable) else [rows]
    if not all(hasattr(row, "stratum") for row in listed):
        raise InputError(
            "`rows` takes the rows of `campaign_export` or `read_rows`, or a data frame of them."
        )
    return listed


def _flags(rows: list[Any], condition: Condition, argument: str, asked: Flags | None = None) -> Flags:
    """Turn a condition into True or False for each row.

    A function is called only for the rows that are `asked` about.
    """
    if isinstance(condition, str):
        condition = [_column(row, condition, argument) for row in rows]
    if callable(condition):
        asked = np.ones(len(rows), np.bool_) if asked is None else asked
        return np.array([bool(ask and condition(row)) for row, ask in zip(rows, asked, strict=True)])
    flags = list(condition) if isinstance(condition, Iterable) else []
    if len(flags) != len(rows) or not all(
        flag is None or isinstance(flag, bool | np.bool_) for flag in flags
    ):
        raise InputError(
            f"`{argument}` takes a function of a row, the name of a column of True and False, or one of "
            f"those for each of the {len(rows):,} rows."
        )
    return np.array(list(map(bool, flags)))


def _column(row: Any, name: str, argument: str) -> Any:
    prefix, _, rest = name.partition(".")
    try:
        if name in ("hard", "loud") and not hasattr(row, name):
            return getattr(row.outcome, name)
        if prefix == "alarms" and rest:
            return row.alarms[rest]
        if prefix == "metrics" and rest:
            metric, _, reading = rest.partition(".")
            # A model that didn't run has no readings.
            return not row.outcome.loud and row.metrics[metric][reading]
        return getattr(row, name)
    except (AttributeError, KeyError):
        raise InputError(f"`{argument}` names {name!r}, which is no column of these rows.") from None


def _sample(rows: list[Any], runs: list[_Run]) -> StratifiedSample:
    keys = [(run, row.stratum, row.population) for run, row in zip(runs, rows, strict=True)]
    strata = {key: index for index, key in enumerate(dict.fromkeys(keys))}
    stratum = np.array([strata[key] for key in keys])
    populations = np.array([population for _, _, population in strata], np.float64)
    if not np.allclose(StratifiedSample(stratum, populations).weights[stratum], [row.weight for row in rows]):
        raise InputError(
            "These are not all the rows of their strata. Pass whole models, and narrow with `among`."
        )
    sizes: Counter[_Run] = Counter()
    for run, _, population in strata:
        sizes[run] += population
    shares = _shares(rows, runs, sizes)
    _require_disjoint(rows, runs, sizes)
    for doubt in _doubts(rows, runs, sizes):
        warnings.warn(doubt, stacklevel=3)
    # Only flips are fixed by their sites, so only a census of flips is exact.
    exact = all(share == 1 for share in shares.values()) and all(
        getattr(row, "fault", "") == "flip" for row in rows
    )
    return StratifiedSample(stratum, populations * [shares[run] for run, _, _ in strata], deterministic=exact)


def _runs(rows: list[Any]) -> list[_Run]:
    by_digest = all(getattr(row, "sha256", None) for row in rows)
    seen: Counter[object] = Counter()
    runs = []
    for row in rows:
        drawn_from = getattr(row, "drawn_from", None) if by_digest else None
        marks = (row.model, row.sha256 if by_digest else row.model, getattr(row, "seed", None), drawn_from)
        runs.append(_Run(*marks, repeat=seen[marks, row.trial_id]))
        seen[marks, row.trial_id] += 1
    return runs


def _require_disjoint(rows: list[Any], runs: list[_Run], sizes: Counter[_Run]) -> None:
    """Refuse runs of one model whose selections overlap.

    A selection holds all of a tensor's bits of one kind or none, so two that share such a kind overlap.
    """
    populations: dict[object, object] = {}
    for run, row in zip(runs, rows, strict=True):
        kind = tuple(getattr(row, name, None) for name in ("tensor", "bit_class", "field", "field_bit"))
        own = run.drawn_from, sizes[run]
        if any(kind) and populations.setdefault((run.model, kind), own) != own:
            raise InputError(
                f"Two runs of {run.name} drew different faults from some of the same bits, which would count "
                "twice. Estimate each run's rate by itself."
            )


def _doubts(rows: list[Any], runs: list[_Run], sizes: Counter[_Run]) -> Iterator[str]:
    names = {run.model: run.name for run in sizes}
    if len(names) > 1:
        yield (
            f"These rows are of {len(names)} different models ({', '.join(list(names.values())[:4])}), "
            "pooled by their bits."
        )
    workers = defaultdict(set)
    for run, row in zip(runs, rows, strict=True):
        workers[run].add(getattr(row, "worker_kind", None))
    for model, name in names.items():
        own = [run for run in sizes if run.model == model]
        if len({(run.drawn_from, sizes[run]) for run in own}) > 1:
            yield (
                f"The runs of {name} drew different faults, and are added up as separate parts of it. Bits "
                "that are in two of them count twice."
            )
        if not set.intersection(*(workers[run] for run in own)):
            yield f"The runs of {name} differ in their probes, settings or processors, and are pooled anyway."


def _shares(rows: list[Any], runs: list[_Run], sizes: Counter[_Run]) -> dict[_Run, float]:
    """Find each run's share of its population.

    Runs over one population share it by their trials. Any other run stands for its own bits.
    """
    draws: defaultdict[_Run, set[object]] = defaultdict(set)
    for run, row in zip(runs, rows, strict=True):
        place = tuple(getattr(row, name, None) for name in ("site", "position", "element"))
        draws[run].add((row.trial_id, place, None if place[0] is not None else str(getattr(row, "bits", ""))))
    alike = defaultdict(list)
    for run in sizes:
        alike[run.model, run.drawn_from, sizes[run]].append(run)
    shares: dict[_Run, float] = {}
    for same in alike.values():
        for index, run in enumerate(same):
            for other in same[:index]:
                if (
                    (run.seed is not None and run.seed == other.seed)
                    or draws[run] <= draws[other]
                    or draws[other] <= draws[run]
                ):
                    raise InputError(
                        f"These rows hold {run.name} twice with one seed, so its faults would count twice. "
                        "Pool only runs with different seeds."
                    )
        total = sum(len(draws[run]) for run in same)
        shares |= {run: len(draws[run]) / total for run in same}
    return shares
