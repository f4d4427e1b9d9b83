"""Campaigns: spec, design, results file, workers, estimates, and the scoring of defences."""

from faultscope.campaign.stats.estimate import Rate
from faultscope.campaign.store.export import (
    LoadedTrial,
    RunModel,
    TrialRow,
    estimate_rate,
    load_trial,
    read_rows,
    run_models,
    run_rows,
)

__all__ = [
    "LoadedTrial",
    "Rate",
    "RunModel",
    "TrialRow",
    "estimate_rate",
    "load_trial",
    "read_rows",
    "run_models",
    "run_rows",
]
