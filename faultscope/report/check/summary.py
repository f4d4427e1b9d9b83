"""Checks as text."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from faultscope.integrity.findings import Checked, CheckResult, Finding, damage_among
from faultscope.layout.container.discover import Skipped
from faultscope.report.text import Line, Lines, counted, headline, more_line, number

SHOWN_OF_A_KIND = 20


def check_lines(result: CheckResult, *, everything: bool = False, quiet: bool = False) -> Lines:
    """A check's report. `quiet` leaves out all but the models that fail."""
    if quiet and result.sound:
        return
    if len(result.models) > 1:
        tally = Counter(map(_verdict, result.models))
        told = ", ".join(f"{count:,} {verdict}" for verdict, count in sorted(tally.items()))
        if result.warnings:
            told += f"; {counted(len(result.warnings), 'warning')}"
        yield headline(f"{counted(len(result.models), 'model')}: {told}", good=result.sound)
    by_model = defaultdict(list)
    for finding in (*result.findings, *result.warnings):
        by_model[finding.model].append(finding)
    for model in result.models:
        if not quiet or model.verdict != "sound":
            yield from _model_lines(model, by_model[model.name], everything=everything)
    if quiet:
        return
    yield from skipped_lines(result.skipped, everything=everything)
    for text in dict.fromkeys(text for model in result.models for text in model.unchecked):
        yield Line(f"not checked: {text}", "dim")


def _verdict(model: Checked) -> str:
    """`sound` says only that nothing was found. A proof says more."""
    return "verified" if model.verdict == "sound" and model.proofs else model.verdict


def _model_lines(model: Checked, found: Sequence[Finding], *, everything: bool) -> Lines:
    if model.error:
        yield headline(f"refused: {model.error}", good=False)
        return
    findings = damage_among(found)
    warnings = [finding for finding in found if finding.severity == "warning"]
    if findings:
        yield headline(_failure(model, findings), good=False)
    else:
        told = "shows no damage"
        if model.proofs:
            told = f"matches {' and '.join(model.proofs)} in every byte"
        if warnings:
            text = f"{_verdict(model)}: {model.name} {told}, but has {counted(len(warnings), 'warning')}"
            yield Line(text, "bold yellow" if model.verdict == "sound" else "bold red")
        else:
            yield headline(f"{_verdict(model)}: {model.name} {told}", good=True)
    yield from finding_lines(findings, everything=everything, advice=model.advice)
    yield from finding_lines(warnings, everything=everything)
    if model.ppl is not None:
        yield f"  Its perplexity on the probe is {number(model.ppl)}."


def _failure(model: Checked, findings: Sequence[Finding]) -> str:
    told = counted(len(findings), "finding")
    match model.verdict, model.ruling.cause if model.ruling else None:
        case "differs", "other_model":
            return f"no match: {model.name} was compared with another model"
        case "differs", "baseline_damaged":
            return f"differs: {model.name} shows no damage, but what it was compared with does"
        case "differs", "edited":
            return f"differs: {model.name} looks edited, {told}"
        case "misbuilt", _:
            return f"misbuilt: {model.name} has the bytes that were published, and {told}"
        case "bad_memory", _:
            return f"bad memory: {model.name} is intact on the disk, and not in the page cache"
        case (("unprotected" | "missing"), _):
            return f"{model.verdict}: {model.name}"
    if model.mendable is False:
        told += "; the seal can't mend it"
    elif model.mendable and model.ruling and model.ruling.cause == "damaged":
        told += "; the seal can mend it"
    return f"{model.verdict}: {model.name}, {told}"


def finding_lines(
    findings: Sequence[Finding], *, everything: bool = False, advice: str | None = None
) -> Lines:
    """A line for each finding. `advice` is taken off each message that ends in it, and given once."""
    seen: Counter[str] = Counter()
    hidden = []
    for finding in findings:
        seen[finding.kind] += 1
        if everything or seen[finding.kind] <= SHOWN_OF_A_KIND:
            label = f"warning {finding.kind}: " if finding.severity == "warning" else ""
            yield f"  {label}{finding.message.removesuffix(advice or '').rstrip()}"
        else:
            hidden.append(finding)
    if hidden:
        tensors = counted(len({finding.tensor for finding in hidden} - {None}), "tensor")
        yield Line(f"  and {len(hidden):,} more, in {tensors}; --all or --json lists them", "dim")
    if advice:
        yield f"  {advice}"


def skipped_lines(skipped: Sequence[Skipped], *, everything: bool = False) -> Lines:
    if not skipped:
        return
    yield Line(f"skipped: {counted(len(skipped), 'file')}", "dim")
    shown = skipped if everything else skipped[:SHOWN_OF_A_KIND]
    yield from (Line(f"  {entry.name} ({entry.reason})", "dim") for entry in shown)
    yield from more_line(len(skipped) - len(shown), "--all or --json")
