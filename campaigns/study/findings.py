"""What follows from the stored campaigns, each with its 95% interval. Campaigns are named as in `design`."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from campaigns.study import stored
from campaigns.study.design import SAME_LABELLED, File
from faultscope.campaign.analysis.pooling import estimate_rate
from faultscope.campaign.store.rows import EvidenceRow, TrialRow
from faultscope.quality.perplexity import Evaluation
from faultscope.stats.interval import TAIL, Mean, Rate, Ratio
from faultscope.stats.ratio import ratio_of

Test = Callable[[TrialRow], bool]


class Places(NamedTuple):
    """The places in a ranking that the intervals leave open. 1 is the safest."""

    best: int
    worst: int


def per_flip(name: str) -> Rate:
    return stored.report(name).hard_rate


def per_device(name: str) -> Rate:
    """How many of the file's bits are a hard failure. Failures in a given time are in proportion to it."""
    return _times(per_flip(name), stored.report(name).population)


Measure = Callable[[str], Rate]


def ratio(name: str, other: str, measure: Measure = per_flip, tail: float = TAIL) -> Ratio:
    """Every campaign has a seed of its own, so their errors are independent."""
    return ratio_of(measure(name), measure(other), tail=tail)


def places(name: str, rivals: Sequence[str], measure: Measure) -> Places:
    """By the rule of `campaign compare`: the verdicts on all pairs hold together at 95%."""
    tail = TAIL / math.comb(len(rivals), 2)
    others = [rival for rival in rivals if rival != name]
    safer = sum(ratio(name, other, measure, tail).low > 1 for other in others)
    riskier = sum(ratio(other, name, measure, tail).low > 1 for other in others)
    return Places(1 + safer, len(rivals) - riskier)


def class_share(name: str, bit_class: str) -> Ratio:
    """Of a file's hard failures. The part and the whole err alike, so the interval is wider than need be."""
    report = stored.report(name)
    part = _times(report.by_class[bit_class], report.classes[bit_class].population)
    share = ratio_of(part, per_device(name))
    return Ratio(share.estimate, share.low, min(share.high, 1.0))


def head_share(name: str) -> Ratio:
    """Of a file's hard failures. The head's count is exact, so only the whole is uncertain."""
    count, whole = stored.report(name).evidence.census.hard_failures, per_device(name)
    return Ratio(count / whole.estimate, count / whole.high, count / whole.low)


def head_rate(name: str, among: Callable[[EvidenceRow], bool]) -> float | None:
    """The exact hard-failure rate of some of the head's bits. None if it has no such bits."""
    counts = [row for row in stored.evidence(name) if row.kind == "census" and among(row)]
    if not counts:
        return None
    return sum(row.hard_failures for row in counts) / sum(row.n_bits for row in counts)


def quality(file: File) -> Evaluation:
    plain = File(file.model, file.quant)
    return stored.quality(plain).models[[plain, *SAME_LABELLED[plain]].index(file)]


def is_better(variant: File) -> bool | None:
    """Whether it is closer to F16 than the plain file is. None for no measurable difference."""
    plain = File(variant.model, variant.quant)
    names = quality(plain).model, quality(variant).model
    verdict = next(pair for pair in stored.quality(plain).pairs if (pair.a, pair.b) == names)
    return None if verdict.better is None else verdict.better == "b"


def any_bit(row: TrialRow) -> bool:
    return True


def exponent_bit(row: TrialRow) -> bool:
    return row.bit_class in ("scale_exponent", "float_exponent")


def mantissa_bit(row: TrialRow) -> bool:
    return row.bit_class == "float_mantissa"


def top_exponent_bit(row: TrialRow) -> bool:
    return exponent_bit(row) and row.rank == (7 if row.type == "F32" else 4)


def key_exponent_bit(row: TrialRow) -> bool:
    return exponent_bit(row) and row.role == "key"


def value_exponent_bit(row: TrialRow) -> bool:
    return exponent_bit(row) and row.role == "value"


class Harm(NamedTuple):
    """An event, as a trial records it without the range defence and with it."""

    undefended: Test
    defended: Test


def _reading(metric: str, name: str) -> Test:
    return lambda row: row.metrics[metric][name]


HARD = Harm(lambda row: row.outcome.hard, _reading("range", "hard"))
CHANGED = Harm(_reading("tasks", "answer_changed"), _reading("range", "answer_changed"))
SPOILED = Harm(_reading("tasks", "answer_spoiled"), _reading("range", "answer_spoiled"))


def rate(name: str, event: Test, among: Test = any_bit) -> Rate:
    return estimate_rate(stored.trials(name), event, among)


def answers_changed(name: str, *, exponents: bool = False) -> Rate | Mean:
    """The chance that a fault changes the answer to one task. A fault in the weights has met them all."""
    report = stored.report(name)
    if report.tasks.per_item:
        return rate(name, CHANGED.undefended, exponent_bit if exponents else any_bit)
    part = report.classes["scale_exponent"] if exponents else report
    return part.metrics["tasks"].values["share_changed"]


def removed(name: str, harm: Harm, among: Test = any_bit) -> Rate:
    """Of the faults that do the harm, the share that don't with the defence. It allows for unseen ones."""
    return estimate_rate(
        stored.trials(name),
        lambda row: not harm.defended(row),
        lambda row: among(row) and harm.undefended(row),
        within=among,
    )


def _times(rate: Rate, factor: float) -> Rate:
    return Rate(rate.estimate * factor, rate.low * factor, rate.high * factor)
