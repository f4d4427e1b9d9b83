"""The result of `verify`, for the terminal and as a page."""

import math
from typing import TYPE_CHECKING

from faultscope.base.paths import file_name, without_folders
from faultscope.report.html import COLOURS, logarithmic, render, svg
from faultscope.report.text import Line, Lines, counted, headline, number, table
from faultscope.verification.records import STAGES, Discrepancy, Stage, Verification

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_SHOWN = 12
_LEAST_DRAWN = 1e-8


def verify_lines(result: Verification) -> Lines:
    yield headline(_answer(result, result.model, result.against), good=result.agrees)
    for stage in STAGES:
        findings = [finding for finding in result.findings if finding.stage == stage]
        for finding in findings[:_MAX_SHOWN]:
            yield from _discrepancy_lines(finding, stage, "red")
        if findings[_MAX_SHOWN:]:
            yield f"  {stage}: and {len(findings) - _MAX_SHOWN:,} more, which --json and --html list."
    for warning in result.warnings:
        yield from _discrepancy_lines(warning, "warning", "yellow")
    yield ""
    yield from table(("", "", ""), _stage_rows(result), align="lll")


def _discrepancy_lines(discrepancy: Discrepancy, label: str, style: str) -> Lines:
    yield Line(f"  {label}: {discrepancy.message}", style)
    for line in discrepancy.details:
        yield f"      {line}"
    if discrepancy.advice:
        yield f"    {discrepancy.advice}"


def _answer(result: Verification, model: str, against: str) -> str:
    if result.agrees:
        warnings = f", with {counted(len(result.warnings), 'warning')}" if result.warnings else ""
        return f"{model} agrees with {against}{warnings}."
    first = result.findings[0]
    place = (
        f"layer {first.layer}" if first.stage == "layer" and first.layer is not None else f"the {first.stage}"
    )
    return f"{model} parts from {against}, first at {place}."


def _stage_rows(result: Verification) -> list[tuple[str, str, str]]:
    parted = {finding.stage for finding in result.findings}
    rows: list[tuple[str, str, str]] = []
    for stage in STAGES:
        if stage in result.compared:
            verdict = "differs" if stage in parted else "agrees"
            rows.append((stage, verdict, result.compared[stage] + _figures(result, stage)))
        elif stage in result.not_compared:
            rows.append((stage, "not compared", result.not_compared[stage]))
    return rows


def _figures(result: Verification, stage: Stage) -> str:
    if stage == "layer" and result.layers:
        worst = max(result.layers, key=lambda layer: math.inf if math.isnan(layer.error) else layer.error)
        return f"; the largest error is {number(worst.error, 2)}, in layer {worst.layer}"
    if stage in ("memory", "logits") and (drift := result.drift):
        alike = f", and {drift.n_identical} are identical" if drift.n_identical else ""
        return f"; the drift is {number(drift.error, 2)} of {number(drift.tolerance, 2)} allowed{alike}"
    if stage == "logits" and result.logits:
        return f"; the error is {number(result.logits.error, 2)}, and KL {number(result.logits.kl, 2)}"
    return ""


def verify_page(result: Verification) -> str:
    """Files go by their names alone, since a page travels and their folders are private."""
    model = file_name(result.model)
    against = result.against if result.against.startswith(("hf:", "http")) else file_name(result.against)
    result = without_folders(result, [result.model, result.against])
    return render(
        "verify.html",
        result=result,
        model=model,
        answer=_answer(result, model, against),
        stages=_stage_rows(result),
        chart=svg(lambda figure: _draw_layers(figure, result)) if result.layers else None,
    )


def _draw_layers(figure: "Figure", result: Verification) -> None:
    axes = figure.subplots()
    layers = [each.layer for each in result.layers]
    top = 10 * max(
        value for each in result.layers for value in (each.error, each.tolerance) if math.isfinite(value)
    )
    heights = [max(each.error, _LEAST_DRAWN) if math.isfinite(each.error) else top for each in result.layers]
    axes.bar(layers, heights, color=[COLOURS[1] if each.parts else COLOURS[0] for each in result.layers])
    tolerances = [each.tolerance for each in result.layers]
    edges = [layer - 0.5 for layer in (*layers, layers[-1] + 1)]
    axes.stairs(tolerances, edges, baseline=None, color=COLOURS[5], linestyle="--", label="tolerance")
    logarithmic(axes, "y")
    axes.set(xlabel="Layer", ylabel="Error, relative to what the layer adds")
    axes.set_ylim(min([*heights, *filter(None, tolerances)]) / 10, top or 1)
    axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    axes.legend(loc="upper right")
