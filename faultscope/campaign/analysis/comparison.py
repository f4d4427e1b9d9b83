"""Which of several files, fault models or defences is safer, by the ratios of a rate or a mean."""

import hashlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

import msgspec
import numpy as np

from faultscope.base.errors import InputError
from faultscope.campaign.analysis import results
from faultscope.campaign.analysis.fault_set import FaultSet
from faultscope.campaign.analysis.measured import MeasuredModel
from faultscope.engine.metrics.correction import CorrectionCost
from faultscope.stats.interval import TAIL, Interval, Mean, Ratio
from faultscope.stats.ratio import difference_of, ratio_of
from faultscope.tasks import TaskSet

_ALL_BUT_FEW = 0.9995


class _Arm(NamedTuple):
    """One of the things that are compared: a file under a fault model, with a defence or none."""

    name: str
    file: str
    model: MeasuredModel
    defence: str | None
    faults: FaultSet


def require_comparable(runs: Sequence[Sequence[MeasuredModel]]) -> None:
    """Refuse runs whose hard failures mean different things, and an experiment that would meet itself."""
    for first, second in itertools.combinations(runs, 2):
        for a, b in itertools.product(first, second):
            if a.spec.strikes_tasks != b.spec.strikes_tasks:
                on_tasks, on_probe = (a, b) if a.spec.strikes_tasks else (b, a)
                raise InputError(
                    f"{on_tasks.run} measures hard failures on tasks and {on_probe.run} on the probe, so "
                    "their rates can't be compared. Run both with the same tasks, or both without."
                )
            run_alike = _settings(a) == _settings(b) and _widths(a) == _widths(b)
            if a.facts.sha256 == b.facts.sha256 and run_alike and _treatment(a) == _treatment(b):
                raise InputError(
                    f"{a.target.name} in {a.run} and {b.target.name} in {b.run} are one file under the same "
                    "faults, defences and engine settings, so neither is safer. `campaign report` gives "
                    "each run's rates."
                )


def _treatment(model: MeasuredModel) -> tuple[object, ...]:
    return model.population.description, model.spec.defend, model.faults.defences


def _settings(model: MeasuredModel) -> dict[str, object]:
    """The engine's settings, less those that only share out the work."""
    settings = msgspec.structs.asdict(model.spec.engine)
    return {key: value for key, value in settings.items() if key not in ("threads", "lanes")}


def _widths(model: MeasuredModel) -> list[int]:
    return sorted({clean.baseline.lanes for clean in model.table.calibrations.values()})


def _devices(model: MeasuredModel) -> list[str]:
    return sorted({clean.baseline.device for clean in model.table.calibrations.values()})


def shared_columns(models: Sequence[MeasuredModel]) -> list[str]:
    """What a paper compares: hard failures, drift, and the readings of metrics that all the models have."""
    every = [[*model.faults.events, *model.faults.values] for model in models]
    of_defences = tuple(f"metrics.{name}." for model in models for name in model.faults.defences)
    readings = [name for name in every[0] if name.startswith("metrics.") and not name.startswith(of_defences)]
    loud = ["failed"] if any(model.table.loud.any() for model in models) else []
    return ["hard", *loud, "kl_mean", *(name for name in readings if all(name in own for own in every))]


def compare_models(
    models: Sequence[MeasuredModel], on: str, where: Mapping[str, Any], *, defences: bool
) -> results.CampaignComparison:
    arms = _arms(models, on, where, defences=defences)
    is_event = all(on in arm.faults.events for arm in arms)
    estimates = {arm.name: arm.faults.estimate(on) for arm in arms}
    couples = list(itertools.combinations(arms, 2))
    # With many pairs, one in twenty would differ by chance. Bonferroni's rule allows for that.
    tail = TAIL / max(len(couples), 1)
    pairs = [_pair(a, b, on, estimates, tail, per_device=is_event and not where) for a, b in couples]
    return results.CampaignComparison(
        pairs=pairs,
        ranking=_ranking(arms, estimates, pairs),
        warnings=[*_warnings([arm.name for arm in arms[: len(models)]], models), *_gaps(estimates)],
        on=on,
        is_event=is_event,
        where=dict(where),
    )


def _arms(
    models: Sequence[MeasuredModel], on: str, where: Mapping[str, Any], *, defences: bool
) -> list[_Arm]:
    """Each model undefended, and then under each defence with which `on` was measured."""
    several_faults = len({_fault(model) for model in models}) > 1
    kinds = [(model.target.file_name, _fault(model)) for model in models]
    # Tables travel, and folders are private, so a run goes by its file's name where that tells it apart.
    runs = {model.run: PurePath(model.run).name for model in models}
    if len(set(runs.values())) < len(runs):
        runs = {run: f"run {number}" for number, run in enumerate(runs, 1)}
    arms = []
    for model, kind in zip(models, kinds, strict=True):
        name = file = kind[0]
        if kinds.count(kind) > 1:
            name, file = f"{model.run}: {name}", f"{runs[model.run]}: {file}"
        try:
            faults = model.faults.where(**where)
            faults.column(on)
        except InputError as error:
            raise InputError(f"{model.target.name} in {model.run} can't be compared. {error}") from None
        arms.append(_Arm(f"{name} under {kind[1]}" if several_faults else name, file, model, None, faults))
    if not defences:
        return arms
    for arm in arms.copy():
        for defence in arm.faults.defences:
            faults = arm.faults.under(defence)
            if on in faults.events or on in faults.values:
                arms.append(arm._replace(name=f"{arm.name} with {defence}", defence=defence, faults=faults))
    return arms


def _fault(model: MeasuredModel) -> str:
    spec = model.spec
    return spec.fault_names[0] if spec.faults.in_file else f"{spec.fault_names[0]} at {spec.faults.at}"


def _pair(
    a: _Arm, b: _Arm, on: str, estimates: Mapping[str, Interval], tail: float, *, per_device: bool
) -> results.ModelPair:
    both, covariance = (estimates[b.name], estimates[a.name]), a.faults.covariance(b.faults, on)
    more_bits = b.model.n_bits / a.model.n_bits
    on_device = per_device and all(
        each.spec.faults.in_file and not each.spec.faults.error_rates for each in (a.model, b.model)
    )

    def safer(excess: Interval, even: float) -> str | None:
        if excess.low is not None and excess.low > even:
            return a.name
        return b.name if excess.high is not None and excess.high < even else None

    if a.faults.has_negative(on) or b.faults.has_negative(on):
        per_flip = strict = Ratio(None, 0.0, None)
        safer_per_flip = safer(difference_of(*both, covariance=covariance, tail=tail), 0)
    else:
        per_flip, strict = (ratio_of(*both, covariance=covariance, tail=each) for each in (TAIL, tail))
        safer_per_flip = safer(strict, 1)
    return results.ModelPair(
        a=a.name,
        b=b.name,
        per_flip=per_flip,
        per_device=per_flip.times(more_bits) if on_device else None,
        safer_per_flip=safer_per_flip,
        safer_per_device=safer(strict.times(more_bits), 1) if on_device else None,
        shared_draws=covariance != 0,
        difference=difference_of(*both, covariance=covariance),
    )


def _ranking(
    arms: Sequence[_Arm], estimates: Mapping[str, Interval], pairs: list[results.ModelPair]
) -> list[results.RankedModel]:
    per_device = all(pair.per_device for pair in pairs)
    verdicts = [(pair, pair.safer_per_device if per_device else pair.safer_per_flip) for pair in pairs]
    ranked = []
    for position, arm in enumerate(arms):
        winners = [safer for pair, safer in verdicts if safer and arm.name in (pair.a, pair.b)]
        cost = None if arm.defence is None else arm.faults.clean(arm.defence, CorrectionCost)
        ranked.append(
            results.RankedModel(
                name=arm.name,
                hard_rate=arm.faults.rate(),
                population=arm.model.n_bits,
                best_rank=1 + len(winners) - winners.count(arm.name),
                worst_rank=len(arms) - winners.count(arm.name),
                measured=estimates[arm.name],
                file=arm.file,
                fault=_fault(arm.model),
                defence=arm.defence,
                cost=cost and msgspec.structs.replace(cost, answers=[]),
                position=position,
            )
        )

    def risk(model: results.RankedModel) -> float:
        rate = np.inf if model.measured.estimate is None else model.measured.estimate
        return rate * model.population if per_device else rate

    return sorted(ranked, key=risk)


def _gaps(estimates: Mapping[str, Interval]) -> Iterator[results.ComparisonWarning]:
    if unknown := [name for name, found in estimates.items() if found.estimate is None]:
        yield results.ComparisonWarning("no_rate", dict.fromkeys(unknown, ""))
    means = {name: found for name, found in estimates.items() if isinstance(found, Mean)}
    if partial := {
        name: f"{mean.share:.1%}" for name, mean in means.items() if 0 < mean.share < _ALL_BUT_FEW
    }:
        yield results.ComparisonWarning("partial", partial)


def _warnings(names: list[str], models: Sequence[MeasuredModel]) -> Iterator[results.ComparisonWarning]:
    def differing(kind: str, values: list[object]) -> Iterator[results.ComparisonWarning]:
        if any(value != values[0] for value in values):
            yield results.ComparisonWarning(kind, dict(zip(names, map(str, values), strict=True)))

    probes = [model.info.probe for model in models]
    yield from differing("probe_text", [f"SHA-256 {model.info.text_digest[:12]}" for model in models])
    if all(model.spec.strikes_tasks for model in models):
        yield from differing("tasks", [_tasks_words(probe.tasks) for probe in probes if probe.tasks])
    yield from differing("probe_length", [f"{probe.windows} x {probe.tokens} tokens" for probe in probes])
    # Faults that differ are what is compared, unless some file has not met all of them.
    met = {(model.facts.sha256, model.population.description) for model in models}
    if len(met) < len({file for file, _ in met}) * len({faults for _, faults in met}):
        yield from differing("faults", [model.population.description for model in models])
    settings = list(map(_settings, models))
    for key in sorted({key for each in settings for key in each}):
        yield from differing(key, [each[key] for each in settings])
    widths = list(map(_widths, models))
    if all(widths):
        yield from differing("lanes", [" and ".join(map(str, each)) for each in widths])
    devices = list(map(_devices, models))
    if all(devices):
        yield from differing("device", [" and ".join(each) for each in devices])
    if unfinished := [name for name, model in zip(names, models, strict=True) if not model.complete]:
        yield results.ComparisonWarning("unfinished", dict.fromkeys(unfinished, ""))


def _tasks_words(tasks: TaskSet) -> str:
    digest = hashlib.sha256(msgspec.json.encode(tasks.questions)).hexdigest()
    return f"{len(tasks.items):,} items{' as chats' if tasks.chat else ''}, SHA-256 {digest[:12]}"
