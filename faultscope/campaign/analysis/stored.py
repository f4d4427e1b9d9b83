"""A model's evidence as the results file holds it."""

import numpy as np

from faultscope.campaign.analysis.findings import Findings, Trials
from faultscope.campaign.store.evidence import KINDS, SURVEY, ModelSurvey, Record
from faultscope.campaign.store.records import Target
from faultscope.campaign.store.store import Store
from faultscope.campaign.store.table import TrialTable


def trials_of(table: TrialTable) -> Trials:
    return Trials(table.starts, table.cell, table.site.astype(np.int64), table.hard, table.log_ppl_ratio)


def read_survey(store: Store, target: Target) -> ModelSurvey | None:
    """A run that was killed before its design was stored surveys again, so the last one counts."""
    surveys = store.evidence(target, SURVEY, ModelSurvey)
    return surveys[-1] if surveys else None


def read_records(store: Store, target: Target) -> list[Record]:
    """Those of one kind come in the order in which they were made."""
    return [record for shape, kind in KINDS.items() for record in store.evidence(target, kind, shape)]


def read_findings(store: Store, target: Target, table: TrialTable) -> Findings | None:
    survey = read_survey(store, target)
    if survey is None:
        return None
    findings = Findings(table.cells, survey, trials_of(table), table.collapse_ratio)
    for record in read_records(store, target):
        findings.add(record)
    return findings
