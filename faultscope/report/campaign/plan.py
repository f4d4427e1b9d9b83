"""A campaign's plan in the terminal."""

from collections.abc import Sequence

from faultscope.campaign.run.plan import THIN_TRIALS, CampaignPlan, PlannedStratum
from faultscope.report.campaign.summary import failure_lines
from faultscope.report.text import Line, Lines, counted, duration, headline, table

_SHOWN = 12


def plan_lines(plan: CampaignPlan, *, everything: bool) -> Lines:
    trials = sum(model.trials for model in plan.models)
    bound = ""
    if plan.spec.precision:
        bound = "a predicted " if plan.spec.uses_risk and not plan.spec.by else "at most "
    yield headline(
        f"{counted(len(plan.models), 'model')}, {bound}{counted(trials, 'trial')}, "
        f"expected time about {duration(plan.expected_seconds)}"
    )
    for model in plan.models:
        done = f" ({model.trials_done:,} done)" if model.trials_done else ""
        pools = f" and {model.other_passes:,} passes for screens" if model.other_passes else ""
        yield ""
        yield headline(
            f"{model.name}: {counted(model.trials, 'trial')}{done}{pools} over {model.population:,} bits, "
            f"about {duration(model.expected_seconds)} on {counted(model.workers, 'worker')}"
        )
        thin = f"thin cells (under {THIN_TRIALS} trials)"
        for title, strata in (("classes", model.classes), ("strata", model.strata), (thin, model.thin_cells)):
            yield from _strata_lines(title, strata, everything=everything)
    yield from failure_lines(plan.failed)


def _strata_lines(title: str, strata: Sequence[PlannedStratum], *, everything: bool) -> Lines:
    whole = everything or len(strata) <= _SHOWN
    shown = strata if whole else sorted(strata, key=lambda stratum: -stratum.population)[:_SHOWN]
    if shown:
        yield ""
        rows = ((stratum.name, f"{stratum.population:,}", f"{stratum.trials:,}") for stratum in shown)
        yield from table((title, "population", "trials"), rows)
    if not whole:
        yield Line(f"  and {len(strata) - _SHOWN:,} smaller ones, which --strata lists", "dim")
