"""Which model is safer, in the terminal and in the words that the page shares."""

from faultscope.campaign.analysis.results import CampaignComparison, ComparisonWarning, ModelPair
from faultscope.report.campaign.rates import interval, point
from faultscope.report.campaign.section import Section, section_lines
from faultscope.report.text import Line, Lines, counted, headline, number
from faultscope.stats.interval import Ratio

NO_DIFFERENCE = "no measurable difference"
MAX_SHOWN_PAIRS = 15

_DIFFERING = {
    "probe_text": "The probes' texts differ",
    "probe_length": "The probes' lengths differ",
    "tasks": "The tasks differ",
    "faults": "The faults differ",
    "device": "The processors differ",
}


def ratio_words(ratio: Ratio | None) -> str:
    if ratio is None:
        return "-"
    if ratio.estimate is None and not ratio.low:
        return "not known"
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
    what = _DIFFERING.get(warning.kind, f"The setting {warning.kind} differs")
    return f"{what}, so a ratio may show that and not the files. {values}."


def basis(comparison: CampaignComparison) -> str:
    return "per device" if all(pair.per_device for pair in comparison.pairs) else "per fault"


def verdict_words(comparison: CampaignComparison) -> str:
    if not comparison.pairs:
        return "There is nothing to compare: it takes two models."
    first, per = comparison.ranking[0], basis(comparison)
    if len(comparison.pairs) == 1:
        return _pair_verdict(comparison.pairs[0], per)
    if first.worst_rank == 1:
        return f"{first.name} is the safest {per}."
    contenders = [model.name for model in comparison.ranking if model.best_rank == 1]
    if len(contenders) == len(comparison.ranking):
        return f"There is {NO_DIFFERENCE} {per} among the {len(contenders)} models."
    return f"The safest {per} is one of {', '.join(contenders)}: there is {NO_DIFFERENCE} among them."


def _pair_verdict(pair: ModelPair, per: str) -> str:
    safer = pair.safer_per_device if pair.per_device else pair.safer_per_flip
    ratio = (
        f"{pair.b} has {ratio_words(pair.per_device or pair.per_flip)} times the hard failures of {pair.a}"
    )
    if pair.per_flip.estimate is None and not pair.per_flip.low:
        ratio = "too few hard failures were seen for a ratio"
    return f"{safer} is safer {per}: {ratio}." if safer else f"There is {NO_DIFFERENCE} {per}: {ratio}."


def ranking_section(comparison: CampaignComparison) -> Section:
    rows = [
        (
            model.name,
            " to ".join(map(str, sorted({model.best_rank, model.worst_rank}))),
            point(model.hard_rate),
            interval(model.hard_rate),
            f"{model.population:,}",
            "-" if model.hard_rate.estimate is None else number(model.hard_rate.estimate * model.population),
        )
        for model in comparison.ranking
    ]
    return Section("", ("model", "rank", "hard per fault", "95% interval", "bits", "bits that fail"), rows)


def pair_section(comparison: CampaignComparison) -> Section:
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
        "", ("ratio of hard failures", "per fault", "safer", "per device", "safer"), rows, align="lrlrl"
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
