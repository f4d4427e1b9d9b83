"""Which model is safer, in the terminal and in the words that the page shares."""

from faultscope.campaign.analysis.results import CampaignComparison, ComparisonWarning, ModelPair, RankedModel
from faultscope.report.campaign.rates import interval, point, with_interval
from faultscope.report.text import Line, Lines, Section, counted, headline, number, section_lines
from faultscope.stats.interval import Interval, Rate, Ratio

NO_DIFFERENCE = "no measurable difference"
MAX_SHOWN_PAIRS = 15

_DIFFERING = {
    "probe_text": "The probes' texts differ",
    "probe_length": "The probes' lengths differ",
    "tasks": "The tasks differ",
    "faults": "The faults differ",
    "device": "The processors differ",
}

_QUANTITIES = {
    "hard": "hard failures",
    "failed": "hard or loud failures",
    "loud": "loud failures",
    "kl_mean": "mean KL divergence",
    "log_ppl_ratio": "mean rise in log-loss",
}


def quantity(comparison: CampaignComparison) -> str:
    """What is compared, in words."""
    name = comparison.on.removeprefix("metrics.")
    return _QUANTITIES.get(comparison.on, name if comparison.is_event else f"mean {name}")


def estimate_words(found: Interval) -> str:
    """A rate in percent, or any other estimate, with its interval."""
    if isinstance(found, Rate):
        return with_interval(found)
    if found.estimate is None:
        return "not measured"
    span = "" if found.low is None else f" ({number(found.low)} to {number(found.high)})"
    return number(found.estimate) + span


def has_ratio(pair: ModelPair) -> bool:
    return pair.per_flip.estimate is not None or bool(pair.per_flip.low)


def ratio_words(ratio: Ratio | None) -> str:
    if ratio is None:
        return "-"
    if ratio.estimate is None and not ratio.low:
        return "not known"
    if ratio.high is None and not ratio.low:
        return f"{number(ratio.estimate)} (no interval)"
    span = (
        f"at least {number(ratio.low)}"
        if ratio.high is None
        else f"{number(ratio.low)} to {number(ratio.high)}"
    )
    return span if ratio.estimate is None else f"{number(ratio.estimate)} ({span})"


def warning_words(warning: ComparisonWarning) -> str:
    names = ", ".join(warning.models)
    if warning.kind == "unfinished":
        return f"Unfinished, so their intervals are wider than they will be: {names}."
    if warning.kind == "no_rate":
        return f"With no trials, or with several error rates, there is no rate to compare: {names}."
    values = "; ".join(f"{name}: {value}" for name, value in warning.models.items())
    if warning.kind == "partial":
        return f"A mean leaves out the faults that gave no number, often the worst. It covers {values}."
    what = _DIFFERING.get(warning.kind, f"The setting {warning.kind} differs")
    return f"{what}, so a ratio may show that and not the files. {values}."


def basis(comparison: CampaignComparison) -> str:
    return "per device" if all(pair.per_device for pair in comparison.pairs) else "per fault"


def verdict_words(comparison: CampaignComparison) -> str:
    if not comparison.pairs:
        return "There is nothing to compare: it takes two models."
    first, per = comparison.ranking[0], basis(comparison)
    if len(comparison.pairs) == 1:
        return _pair_verdict(comparison, per)
    # More of a user's reading may be better, so only hard failures are called safe.
    best = "safest" if comparison.on == "hard" else f"lowest in {quantity(comparison)}"
    if first.worst_rank == 1:
        return f"{first.name} is the {best} {per}."
    contenders = [model.name for model in comparison.ranking if model.best_rank == 1]
    if len(contenders) == len(comparison.ranking):
        return f"There is {NO_DIFFERENCE} {per} among the {len(contenders)} models."
    return f"The {best} {per} is one of {', '.join(contenders)}: there is {NO_DIFFERENCE} among them."


def _pair_verdict(comparison: CampaignComparison, per: str) -> str:
    [pair], what = comparison.pairs, quantity(comparison)
    safer = pair.safer_per_device if pair.per_device else pair.safer_per_flip
    ratio = f"{pair.b} has {ratio_words(pair.per_device or pair.per_flip)} times the {what} of {pair.a}"
    if not has_ratio(pair):
        ratio = f"too few {what} were seen for a ratio"
        if not comparison.is_event:
            ratio = f"the {what} of {pair.b} less that of {pair.a} is {estimate_words(pair.difference)}"
    better = "safer" if comparison.on == "hard" else "lower"
    return f"{safer} is {better} {per}: {ratio}." if safer else f"There is {NO_DIFFERENCE} {per}: {ratio}."


def _ranks(model: RankedModel) -> str:
    return " to ".join(map(str, sorted({model.best_rank, model.worst_rank})))


def ranking_section(comparison: CampaignComparison) -> Section:
    if comparison.on != "hard":
        measured = [(each.name, _ranks(each), estimate_words(each.measured)) for each in comparison.ranking]
        return Section("", ("model", "rank", f"{quantity(comparison)} (95% interval)"), measured)
    rows = [
        (
            model.name,
            _ranks(model),
            point(model.hard_rate),
            interval(model.hard_rate),
            f"{model.population:,}",
            "-" if model.hard_rate.estimate is None else number(model.hard_rate.estimate * model.population),
        )
        for model in comparison.ranking
    ]
    return Section("", ("model", "rank", "hard per fault", "95% interval", "bits", "bits that fail"), rows)


def pair_section(comparison: CampaignComparison) -> Section:
    better = "safer" if comparison.on == "hard" else "lower"
    if not comparison.is_event:
        cells = [
            (
                f"{pair.b} / {pair.a}",
                ratio_words(pair.per_flip),
                estimate_words(pair.difference),
                pair.safer_per_flip or NO_DIFFERENCE,
            )
            for pair in comparison.pairs
        ]
        return Section("", (quantity(comparison), "ratio", "difference", better), cells, align="lrrl")
    rows = [
        (
            f"{pair.b} / {pair.a}",
            ratio_words(pair.per_flip),
            pair.safer_per_flip or NO_DIFFERENCE,
            ratio_words(pair.per_device),
            (pair.safer_per_device or NO_DIFFERENCE) if pair.per_device else "-",
        )
        for pair in comparison.pairs
    ]
    return Section(
        "",
        (f"ratio of {quantity(comparison)}", "per fault", better, "per device", better),
        rows,
        align="lrlrl",
    )


def method_words(comparison: CampaignComparison) -> str:
    words = "A larger file takes more upsets, so the ratio per device allows for the bits."
    sentences = [words] if basis(comparison) == "per device" else []
    if len(comparison.pairs) > 1:
        sentences.append(
            "Each interval is at 95%. Ranks and verdicts are stricter, so that all of them "
            "hold together at 95%."
        )
    if any(pair.shared_draws for pair in comparison.pairs):
        sentences.append("Files that were struck at the same places are compared in pairs.")
    return " ".join(sentences)


def comparison_lines(comparison: CampaignComparison, *, everything: bool = False) -> Lines:
    yield headline(verdict_words(comparison))
    for warning in comparison.warnings:
        yield Line(f"  {warning_words(warning)}", "yellow")
    if not comparison.pairs:
        return
    yield from section_lines([ranking_section(comparison)])
    if everything or len(comparison.pairs) <= MAX_SHOWN_PAIRS:
        yield from section_lines([pair_section(comparison)])
    else:
        yield ""
        yield Line(f"  `campaign compare --all` lists the {counted(len(comparison.pairs), 'pair')}.", "dim")
    if words := method_words(comparison):
        yield Line(f"  {words}", "dim")
