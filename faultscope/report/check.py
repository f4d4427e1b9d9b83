"""Checks as text."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from faultscope.integrity.findings import Checked, CheckResult, Finding
from faultscope.report.text import Line, Lines, counted, headline

SHOWN_OF_A_KIND = 20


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
        yield from finding_lines(findings, every=every)


def finding_lines(findings: Sequence[Finding], *, every: bool = False) -> Lines:
    seen: Counter[str] = Counter()
    hidden = []
    for finding in findings:
        seen[finding.kind] += 1
        if every or seen[finding.kind] <= SHOWN_OF_A_KIND:
            yield f"  {finding.message}"
        else:
            hidden.append(finding)
    if hidden:
        tensors = counted(len({finding.tensor for finding in hidden} - {None}), "tensor")
        yield Line(f"  and {len(hidden):,} more, in {tensors}; --all or --json lists them", "dim")
