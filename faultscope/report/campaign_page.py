"""A campaign as one HTML page."""

from pathlib import Path

import msgspec

from faultscope.campaign.plan import THIN_TRIALS
from faultscope.campaign.results import CampaignReport
from faultscope.report import (
    campaign as words,
    campaign_charts,
    campaign_compare,
    campaign_figures as figures,
    evidence,
)
from faultscope.report.campaign_running import running_sections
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


def campaign_page(report: CampaignReport) -> str:
    page = render(
        "campaign.html",
        report=report,
        words=words,
        verdicts=campaign_compare,
        charts=campaign_charts,
        figures=figures,
        classes=list(dict.fromkeys(name for model in report.models for name in model.by_class)),
        running_sections=running_sections,
        evidence=evidence,
        thin=THIN_TRIALS,
        folded=len(report.models) > _OPEN_MODELS,
        spec_json=msgspec.json.format(msgspec.json.encode(report.spec)).decode(),
    )
    return page + _MARK
