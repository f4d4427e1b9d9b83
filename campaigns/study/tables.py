"""The study's tables, in Markdown."""

import math
from collections.abc import Callable, Iterator, Sequence

from campaigns.study import design, findings, stored
from campaigns.study.design import File
from campaigns.study.findings import (
    CHANGED,
    HARD,
    SPOILED,
    any_bit,
    exponent_bit,
    per_device,
    per_flip,
    top_exponent_bit,
)
from campaigns.study.wording import interval, millions, rate, share, table, times
from faultscope.campaign.store.rows import EvidenceRow
from faultscope.report.text import number, percent, size
from faultscope.stats.interval import Rate

# Hard failures by exponent bit, 4 down to 0, in gguf-faultscope (doi 10.5281/zenodo.22163327).
PUBLISHED = {"Qwen2.5 0.5B": (99.0, 62.8, 2.1, 0, 0), "Qwen2.5 1.5B": (99.4, 43.1, 22.8, 4.6, 0)}
# The campaigns on `design.STRUCK`, by where their faults strike.
STRUCK = {
    "Weights": f"{design.STRUCK.name}-weights",
    "Activations": f"{design.STRUCK.name}-activation",
    "KV cache": f"{design.STRUCK.name}-kv",
}


def formats() -> str:
    rows = []
    for model in design.IN_EVERY_FORMAT:
        names = [File(model, quant).name for quant in design.FORMATS]
        for name in sorted(names, key=lambda name: per_device(name).estimate):
            flip, device = (_place(name, names, measure) for measure in (per_flip, per_device))
            facts = size(stored.report(name).n_bytes), _perplexity(name)
            rows.append((name, *facts, rate(per_flip(name)), flip, millions(per_device(name)), device))
    headers = ("File", "Size", "Clean perplexity", "Per flip", "Place", "Per device", "Place")
    return table(headers, rows)


def _place(name: str, rivals: Sequence[str], measure: findings.Measure) -> str:
    best, worst = findings.places(name, rivals, measure)
    return str(best) if best == worst else f"{best} to {worst}"


def _perplexity(name: str) -> str:
    return number(math.exp(stored.report(name).workers[0].baseline.nll))


def sizes() -> str:
    rows = []
    for file in design.LARGER:
        name, small = file.name, File("smollm2-135m", file.quant).name
        ratios = (times(findings.ratio(name, small, measure)) for measure in (per_flip, per_device))
        rows.append((name, size(stored.report(name).n_bytes), rate(per_flip(name)), *ratios))
    return table(("File", "Size", "Per flip", "Per flip, times SmolLM2-135M's", "The same per device"), rows)


def shares() -> str:
    rows = []
    for name in (file.name for file in design.DISSECTED):
        report = stored.report(name)
        exponents = report.classes["scale_exponent"].population / report.population
        head = report.evidence.census.bits / report.population
        in_exponents, in_head = findings.class_share(name, "scale_exponent"), findings.head_share(name)
        rows.append((name, percent(exponents, 2), share(in_exponents), percent(head, 2), share(in_head)))
    headers = ("Bits in scales' exponents", "Hard failures there", "Bits in the head", "Hard failures there")
    return table(("File", *headers), rows)


def exponent_bits() -> str:
    ranks = range(4, -1, -1)
    rows = [(f"{name} (published)", *(f"{v:g}%" for v in values)) for name, values in PUBLISHED.items()]
    for file in design.EXPONENT_TRIALS:
        by_bit = stored.report(f"{file.name}-exponents").classes["scale_exponent"].by_bit
        rows.append((file.name, *(share(by_bit[rank]) for rank in ranks)))
    return table(("File", *(f"Exponent bit {rank}" for rank in ranks)), rows)


def heads() -> str:
    parts: dict[str, Callable[[EvidenceRow], bool]] = {
        "Exponent bits 3 and 4": lambda row: row.bit_class == "scale_exponent" and row.rank >= 3,
        "Exponent bits 0 to 2": lambda row: row.bit_class == "scale_exponent" and row.rank < 3,
        "Scale's sign": lambda row: row.bit_class == "scale_sign",
        "Scale's mantissa": lambda row: row.bit_class == "scale_mantissa",
        "Sub-scales": lambda row: row.bit_class == "subscale",
        "Codes": lambda row: row.bit_class == "payload",
    }
    rows = []
    for name in (file.name for file in design.DISSECTED if file.quant == "Q4_0"):
        head_type = next(row.type for row in stored.trials(name) if row.in_head)
        rates = (findings.head_rate(name, among) for among in parts.values())
        rows.append((name, head_type, *map(_exact, rates)))
    return table(("Head of", "Type", *parts), rows)


def _exact(found: float | None) -> str:
    if found is None:
        return "No such bits"
    return "Under 0.001%" if 0 < found < 1e-5 else percent(found)


def probes() -> str:
    rows = []
    for name in (file.name for file in design.PROBED):
        rows.append((name, *(times(findings.ratio(f"{name}-{topic}", name)) for topic in design.PROBES)))
    return table(("File", *(topic.replace("-", " ").capitalize() for topic in design.PROBES)), rows)


def same_labelled() -> str:
    rows = [row for plain, variants in design.SAME_LABELLED.items() for row in _variant_rows(plain, variants)]
    headers = ("File", "Size", "Per flip", "Per device, times the plain file's", "KL from F16", "Quality")
    return table(headers, rows)


def _variant_rows(plain: File, variants: Sequence[File]) -> Iterator[tuple[str, ...]]:
    for file in (plain, *variants):
        name, scored = file.name, findings.quality(file)
        drift = interval(Rate(scored.kl_mean, scored.kl_low, scored.kl_high))
        device = verdict = ""
        if file != plain:
            device = times(findings.ratio(name, plain.name, per_device))
            verdict = {True: "Better", False: "Worse", None: "No measurable difference"}[
                findings.is_better(file)
            ]
        yield name, size(stored.report(name).n_bytes), rate(per_flip(name)), device, drift, verdict


def defences() -> str:
    rows = []
    for name in (file.name for file in design.RANKED):
        scores = stored.report(name).defences
        rows.append(
            (name, *(share(scores[key].recall) for key in ("check_tensors", "max_exponent", "check")))
        )
    return table(("File", "`--check-tensors`", "Maximum exponent", "`check`"), rows)


def running() -> str:
    rows = []
    for bits, among in (("Any", any_bit), ("Exponent", exponent_bit)):
        for place, name in STRUCK.items():
            hard = findings.rate(name, HARD.undefended, among)
            if (place, among) == ("Weights", any_bit):
                hard = per_flip(f"{design.STRUCK.name}-matrices")
            degraded = findings.rate(name, lambda row: row.outcome == "degraded", among)
            changed = findings.answers_changed(f"{name}-tasks", exponents=among is exponent_bit)
            rows.append((place, bits, rate(hard), share(degraded), share(changed)))
    return table(("Fault in", "Bit", "Hard failures", "Degraded", "Answers changed"), rows)


def range_defence() -> str:
    rows = []
    for place in ("Activations", "KV cache"):
        harms = {
            "Hard failures": (STRUCK[place], HARD),
            "Changed answers": (f"{STRUCK[place]}-tasks", CHANGED),
            "Right answers turned wrong": (f"{STRUCK[place]}-tasks", SPOILED),
        }
        for title, (name, harm) in harms.items():
            removed = (
                findings.removed(name, harm, among) for among in (any_bit, exponent_bit, top_exponent_bit)
            )
            rows.append((place, title, *map(share, removed)))
    return table(("Fault in", "Share removed of", "Any bit", "Exponent bits", "Top exponent bit"), rows)
