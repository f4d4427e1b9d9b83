"""Which of several models is safer, by the ratios of their hard-failure rates."""

import hashlib
import itertools
from collections.abc import Iterator, Sequence

import msgspec
import numpy as np

from faultscope.base.errors import InputError
from faultscope.campaign.analysis import results
from faultscope.campaign.analysis.measured import MeasuredModel
from faultscope.stats.interval import TAIL, Ratio
from faultscope.stats.ratio import ratio_of
from faultscope.tasks import TaskSet


def require_comparable(runs: Sequence[Sequence[MeasuredModel]]) -> None:
    """Refuse runs whose hard failures mean different things, and a file that would meet itself."""
    for first, second in itertools.combinations(runs, 2):
        for a, b in itertools.product(first, second):
            if a.info.spec.strikes_tasks != b.info.spec.strikes_tasks:
                on_tasks, on_probe = (a, b) if a.info.spec.strikes_tasks else (b, a)
                raise InputError(
                    f"{on_tasks.run} measures hard failures on tasks and {on_probe.run} on the probe, so "
                    "their rates can't be compared. Run both with the same tasks, or both without."
                )
            run_alike = _settings(a) == _settings(b) and _widths(a) == _widths(b)
            if a.facts.sha256 == b.facts.sha256 and run_alike:
                raise InputError(
                    f"{a.target.name} in {a.run} and {b.target.name} in {b.run} are one file under the same "
                    "engine settings, so neither is safer. `campaign report` gives each run's rates."
                )


def _settings(model: MeasuredModel) -> dict[str, object]:
    """The engine's settings, less those that only share out the work."""
    settings = msgspec.structs.asdict(model.info.spec.engine)
    return {key: value for key, value in settings.items() if key not in ("threads", "lanes")}


def _widths(model: MeasuredModel) -> list[int]:
    return sorted({clean.baseline.lanes for clean in model.table.calibrations.values()})


def _devices(model: MeasuredModel) -> list[str]:
    return sorted({clean.baseline.device for clean in model.table.calibrations.values()})


def compare_models(models: Sequence[MeasuredModel]) -> results.CampaignComparison:
    names = _names(models)
    indices = list(itertools.combinations(range(len(models)), 2))
    # With many pairs, one in twenty would differ by chance. Bonferroni's rule allows for that.
    tail = TAIL / max(len(indices), 1)
    pairs = [_pair(names[a], names[b], models[a], models[b], tail) for a, b in indices]
    return results.CampaignComparison(
        pairs=pairs, ranking=_ranking(names, models, pairs), warnings=list(_warnings(names, models))
    )


def _names(models: Sequence[MeasuredModel]) -> list[str]:
    """The models' names, with the run's where two models have one name."""
    own = [model.target.name for model in models]
    return [
        name if own.count(name) == 1 else f"{model.run}: {name}"
        for name, model in zip(own, models, strict=True)
    ]


def _pair(name_a: str, name_b: str, a: MeasuredModel, b: MeasuredModel, tail: float) -> results.ModelPair:
    rates, covariance = (b.faults.rate(), a.faults.rate()), a.faults.covariance(b.faults)
    per_flip = ratio_of(*rates, covariance=covariance)
    strict = ratio_of(*rates, covariance=covariance, tail=tail)
    more_bits = b.n_bits / a.n_bits
    on_device = all(each.population.in_file and not each.info.spec.faults.error_rates for each in (a, b))

    def safer(ratio: Ratio) -> str | None:
        if ratio.low > 1:
            return name_a
        return name_b if ratio.high is not None and ratio.high < 1 else None

    return results.ModelPair(
        a=name_a,
        b=name_b,
        per_flip=per_flip,
        per_device=per_flip.times(more_bits) if on_device else None,
        safer_per_flip=safer(strict),
        safer_per_device=safer(strict.times(more_bits)) if on_device else None,
        shared_draws=covariance != 0,
    )


def _ranking(
    names: list[str], models: Sequence[MeasuredModel], pairs: list[results.ModelPair]
) -> list[results.RankedModel]:
    per_device = all(pair.per_device for pair in pairs)
    verdicts = [(pair, pair.safer_per_device if per_device else pair.safer_per_flip) for pair in pairs]
    ranked = []
    for name, model in zip(names, models, strict=True):
        winners = [safer for pair, safer in verdicts if safer and name in (pair.a, pair.b)]
        ranked.append(
            results.RankedModel(
                name=name,
                hard_rate=model.faults.rate(),
                population=model.n_bits,
                best_rank=1 + len(winners) - winners.count(name),
                worst_rank=len(models) - winners.count(name),
            )
        )

    def risk(model: results.RankedModel) -> float:
        rate = np.inf if model.hard_rate.estimate is None else model.hard_rate.estimate
        return rate * model.population if per_device else rate

    return sorted(ranked, key=risk)


def _warnings(names: list[str], models: Sequence[MeasuredModel]) -> Iterator[results.ComparisonWarning]:
    def differing(kind: str, values: list[object]) -> Iterator[results.ComparisonWarning]:
        if any(value != values[0] for value in values):
            yield results.ComparisonWarning(kind, dict(zip(names, map(str, values), strict=True)))

    probes = [model.info.probe for model in models]
    yield from differing("probe_text", [f"SHA-256 {model.info.text_digest[:12]}" for model in models])
    if all(model.info.spec.strikes_tasks for model in models):
        yield from differing("tasks", [_tasks_words(probe.tasks) for probe in probes if probe.tasks])
    yield from differing("probe_length", [f"{probe.windows} x {probe.tokens} tokens" for probe in probes])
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
    for kind, flags in (
        ("unfinished", [not model.complete for model in models]),
        ("no_rate", [model.faults.rate().estimate is None for model in models]),
    ):
        if any(flags):
            yield results.ComparisonWarning(kind, dict.fromkeys(itertools.compress(names, flags), ""))


def _tasks_words(tasks: TaskSet) -> str:
    digest = hashlib.sha256(msgspec.json.encode(tasks.questions)).hexdigest()
    return f"{len(tasks.items):,} items{' as chats' if tasks.chat else ''}, SHA-256 {digest[:12]}"
