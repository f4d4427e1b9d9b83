"""The tables of one model's report. `detailed` adds what a terminal has no room for."""

from collections.abc import Iterator, Mapping

from faultscope.campaign.analysis.results import ModelReport, PartRates, Sweep, WorstFault
from faultscope.campaign.spec import Spec
from faultscope.report.campaign.evidence import evidence_section
from faultscope.report.campaign.metrics import memory_words, metric_sections, parts_by_error_rate
from faultscope.report.campaign.rates import interval, point, rate_cells, with_interval
from faultscope.report.text import Section, counted, number, percent, size
from faultscope.stats.interval import NOT_MEASURED

_DEFENCES = {
    "check_tensors": "llama.cpp --check-tensors",
    "max_exponent": "stored maximum exponent",
    "check": "faultscope check",
    "seal": "faultscope seal: notices",
    "seal_mend": "faultscope seal: mends",
}
_SHOWN_WORST = 3
_UNINFORMATIVE_WIDTH = 0.5


def defence_title(name: str) -> str:
    return _DEFENCES.get(name, name)


def model_sections(spec: Spec, model: ModelReport, *, detailed: bool = False) -> Iterator[Section]:
    """All of a model's tables, in the order in which they are read."""
    if model.evidence:
        yield evidence_section(model.evidence)
    yield _groups(model, spec.by or "")
    if model.sweep:
        yield _sweep(model.sweep, detailed=detailed)
    yield _classes(model)
    if detailed and model.classes:
        yield _outcomes(model)
    if not detailed:
        yield _bits(model)
    yield from _running(model)
    yield from _defences(model)
    yield from metric_sections(model)
    yield _worst(model.worst if detailed else model.worst[:_SHOWN_WORST])


def _groups(model: ModelReport, by: str) -> Section:
    rows = [
        (
            name,
            f"{group.population:,}",
            *rate_cells(group.hard_rate),
            percent(group.degraded_rate.estimate, 2),
        )
        for name, group in model.groups.items()
    ]
    headers = (by, "bits", "trials", "hard", "95% interval", "degraded")
    return Section(f"By {by}", headers, rows, caption="The trials were shared equally among these.")


def _sweep(sweep: Sweep, *, detailed: bool) -> Section:
    rows = []
    for at in sweep.points:
        quartiles = ["not finite" if q is None else _ratio(q) for q in at.ppl_ratio_quartiles] or ["-"] * 3
        row = [f"{at.error_rate:g}", number(at.expected_flips), *rate_cells(at.failure_rate)]
        row += [percent(at.loud_rate.estimate, 2), quartiles[1]]
        rows.append([*row, f"{quartiles[0]} to {quartiles[2]}"] if detailed else row)
    headers = ["bit-error rate", "flips", "runs", "failed", "95% interval", "loud", "median perplexity ratio"]
    return Section("By bit-error rate", [*headers, "quartiles"] if detailed else headers, rows)


def _classes(model: ModelReport) -> Section:
    rows = [
        (
            name,
            percent(found.population / model.population, 2),
            *rate_cells(found.hard_rate),
            percent(found.degraded_rate.estimate, 2),
            percent(found.loud_rate.estimate, 2),
        )
        for name, found in model.classes.items()
    ]
    headers = ("class", "of bits", "trials", "hard", "95% interval", "degraded", "loud")
    return Section("By class of bit", headers, rows)


def _outcomes(model: ModelReport) -> Section:
    rows = [(name, point(rate), interval(rate)) for name, rate in model.outcomes.items()]
    caption = (
        f"Outcomes, and the degraded and loud rates, rest on the {model.trials:,} single trials alone. For "
        "tighter ones, and for maps by role, bit and layer, run a campaign with --trials in place of "
        "--precision."
    )
    headers = ("outcome", "of all faults", "95% interval")
    return Section("Outcomes", headers, rows, caption=caption if model.evidence else "")


def _bits(model: ModelReport) -> Section:
    rows = [
        (f"{name} bit {bit}", *rate_cells(rate))
        for name, found in model.classes.items()
        for bit, rate in reversed(found.by_bit.items())
        # A run with screens has few single trials, and most of its rates by bit would say nothing.
        if rate.events and not (model.evidence and rate.high - rate.low > _UNINFORMATIVE_WIDTH)
    ]
    title = "bits with hard failures in single trials" if model.evidence else "bits with hard failures"
    return Section("By bit", (title, "trials", "hard", "95% interval"), rows)


def _running(model: ModelReport) -> Iterator[Section]:
    """Where and when faults struck. Single bits show only where they changed an answer."""
    if running := model.running:
        bits = {
            name: rates
            for name, rates in running.by_bit.items()
            if rates.answer_changed_rate and rates.answer_changed_rate.events
        }
        yield _breakdown("bits that changed answers", bits)
        yield _breakdown("role", running.by_role)
        yield _breakdown("layers", running.by_layer_band)
        yield _breakdown("positions", running.by_position_band)


def _breakdown(title: str, parts: Mapping[str, PartRates]) -> Section:
    has_answers = any(rates.answer_changed_rate for rates in parts.values())
    rows = [
        (
            name,
            f"{rates.hard_rate.trials:,}",
            with_interval(rates.hard_rate),
            with_interval(
                (rates.answer_changed_rate or NOT_MEASURED) if has_answers else rates.degraded_rate
            ),
        )
        for name, rates in parts.items()
    ]
    headers = (title, "trials", "hard", "answer changed" if has_answers else "degraded")
    return Section(f"By {title}", headers, rows)


def _defences(model: ModelReport) -> Iterator[Section]:
    """The alarms over all the faults, and over scale exponents, which the published check is meant for."""
    tables = {f"defence{where}": part.defences for where, part in parts_by_error_rate(model).items()}
    if len(model.classes) > 1 and (exponents := model.classes.get("scale_exponent")):
        tables["among scale exponents"] = exponents.defences
    caption = (
        "Each defence's real check, run on this campaign's faults. Harmless means masked or benign. The "
        "intervals allow for hard failures in strata where none was seen."
    )
    for title, scores in tables.items():
        rows = [
            (
                defence_title(name),
                with_interval(score.recall),
                with_interval(score.harmless_alarms),
                memory_words(score) or size(0),
            )
            for name, score in scores.items()
            if model.trials
        ]
        headers = (title, "hard failures caught", "alarms on harmless faults", "overhead")
        yield Section("Defences", headers, rows, caption=caption)


def _worst(faults: list[WorstFault]) -> Section:
    rows = [(_place(fault), fault.outcome, _ratio(fault.ppl_ratio), fault.command) for fault in faults]
    headers = ("worst faults", "outcome", "perplexity ratio", "replay")
    return Section("The worst faults", headers, rows, align="llrl")


def _place(fault: WorstFault) -> str:
    if fault.site is None and fault.tensor is None:
        return f"{counted(fault.n_bits, 'bit')} across the file"
    bit = f"{fault.bit_class}{'' if fault.rank is None else f' bit {fault.rank}'}"
    more = "" if fault.n_bits <= 1 else f" ({counted(fault.n_bits, 'bit')})"
    return f"{fault.tensor or 'header'}, {bit}{more}"


def _ratio(value: float | None) -> str:
    return "over 1e+300" if value and value > 1e300 else number(value)
