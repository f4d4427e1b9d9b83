"""Checks, seals and repairs as text."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from faultscope.integrity.findings import Checked, CheckResult, Finding
from faultscope.integrity.repairing import Repaired
from faultscope.integrity.sealfile import Sealed
from faultscope.report.text import Line, Lines, counted, headline, percent, size

_SHOWN_OF_A_KIND = 20


def check_lines(result: CheckResult, *, every: bool = False) -> Lines:
    if len(result.models) > 1:
        tally = Counter(model.verdict for model in result.models)
        told = ", ".join(f"{count:,} {verdict}" for verdict, count in sorted(tally.items()))
        yield headline(f"{counted(len(result.models), 'model')}: {told}", good=result.sound)
    by_model = defaultdict(list)
    for finding in result.findings:
        by_model[finding.model].append(finding)
    for model in result.models:
        yield from _model_lines(model, by_model[model.name], every=every)
    for text in dict.fromkeys(text for model in result.models for text in model.unchecked):
        yield Line(f"not checked: {text}", "dim")


def _model_lines(model: Checked, findings: Sequence[Finding], *, every: bool) -> Lines:
    if model.error:
        yield headline(f"refused: {model.error}", good=False)
    elif not findings:
        against = " and ".join(model.compared_with)
        found = f"matches {against} in every byte" if against else "shows no damage"
        yield headline(f"sound: {model.name} {found}", good=True)
    else:
        capacity = {True: "; the seal can mend it", False: "; the seal can't mend it", None: ""}
        found = counted(len(findings), "finding") + capacity[model.mendable]
        yield headline(f"damaged: {model.name}, {found}", good=False)
        yield from _finding_lines(findings, every=every)


def _finding_lines(findings: Sequence[Finding], *, every: bool = False) -> Lines:
    seen: Counter[str] = Counter()
    hidden = []
    for finding in findings:
        seen[finding.kind] += 1
        if every or seen[finding.kind] <= _SHOWN_OF_A_KIND:
            yield f"  {finding.message}"
        else:
            hidden.append(finding)
    if hidden:
        tensors = counted(len({finding.tensor for finding in hidden} - {None}), "tensor")
        yield Line(f"  and {len(hidden):,} more, in {tensors}; --all or --json lists them", "dim")


def sealed_lines(result: Sealed) -> Lines:
    share = percent(result.seal_bytes / result.model_bytes, 2)
    yield headline(f"sealed: {result.seal}, {size(result.seal_bytes)} ({share} of the model)", good=True)
    yield (
        f"  It mends one flip in every sector of {result.sector_bytes:,} bytes, "
        f"and besides that any one lost run of up to {size(result.burst_bytes)}."
    )
    yield from (f"  SHA-256 {digest}" for digest in result.sha256)


def repaired_lines(result: Repaired, *, every: bool = False) -> Lines:
    where = result.files[0] if len(result.files) == 1 else result.files[0].parent
    if result.verified:
        work = {"bit": (result.bits_changed, "put right"), "missing byte": (result.bytes_added, "restored")}
        work["extra byte"] = result.bytes_removed, "dropped"
        done = ", ".join(f"{counted(count, noun)} {verb}" for noun, (count, verb) in work.items() if count)
        yield headline(f"mended: {where} has the sealed SHA-256 ({done or 'nothing was wrong'})", good=True)
        yield from (f"  SHA-256 {digest}" for digest in result.sha256)
        return
    yield headline(f"guessed: {where} has {counted(result.bits_changed, 'likely flip')} undone")
    yield "  This is a guess. Nothing proves that the copy is the original; only a seal or a reference can."
    shown = result.guesses if every else result.guesses[:_SHOWN_OF_A_KIND]
    yield from (f"  {guess.tensor} block {guess.block:,}: bit {guess.likely_bit}" for guess in shown)
    if len(shown) < len(result.guesses):
        yield Line(f"  and {len(result.guesses) - len(shown):,} more; --all or --json lists them", "dim")
    if result.remaining:
        yield headline(f"still damaged: {counted(len(result.remaining), 'finding')}", good=False)
        yield from _finding_lines(result.remaining, every=every)
