"""A campaign as one HTML page."""

from pathlib import Path

import msgspec
from msgspec.structs import replace

from faultscope.base.paths import by_file_name, file_name
from faultscope.campaign.analysis.measured import replay_command
from faultscope.campaign.analysis.results import CampaignReport
from faultscope.campaign.run.plan import THIN_TRIALS
from faultscope.report.campaign import (
    charts as campaign_charts,
    compare as campaign_compare,
    figures,
    rates,
    summary as words,
)
from faultscope.report.campaign.tables import model_sections
from faultscope.report.html import render

# Beyond this many models, each one's section starts folded.
_OPEN_MODELS = 3
_MARK = "<!-- A campaign's page, written by faultscope. -->\n"


def is_campaign_page(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - len(_MARK), 0))
        return file.read() == _MARK.encode()


def _shareable(report: CampaignReport) -> CampaignReport:
    """The report without even the folders that were typed, since a page travels."""
    run, spec = file_name(report.run), report.spec
    names = [model.name for model in report.models] + [each.name for each in report.failed] + report.pending
    spec = replace(
        by_file_name(spec, "coefficients"),
        models=tuple(dict.fromkeys(names)) if spec.models else (),
        probe=by_file_name(spec.probe, "text", "tasks"),
    )
    models = [
        replace(model, worst=[replace(w, command=replay_command(run, w.trial_id)) for w in model.worst])
        for model in report.models
    ]
    return replace(report, run=run, spec=spec, models=models)


def campaign_page(report: CampaignReport) -> str:
    report = _shareable(report)
    page = render(
        "campaign.html",
        report=report,
        words=words,
        verdicts=campaign_compare,
        charts=campaign_charts,
        figures=figures,
        classes=list(dict.fromkeys(name for model in report.models for name in model.by_class)),
        rates=rates,
        model_sections=model_sections,
        thin=THIN_TRIALS,
        folded=len(report.models) > _OPEN_MODELS,
        spec_json=msgspec.json.format(msgspec.json.encode(report.spec)).decode(),
    )
    return page + _MARK
