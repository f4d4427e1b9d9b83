"""Campaigns: spec, populations, sampling, workers, the results file, and estimates."""

from faultscope.campaign.pooling import estimate_rate
from faultscope.campaign.rows import TrialRow
from faultscope.campaign.store.export import LoadedTrial, RunModel, load_trial, run_models, run_rows
from faultscope.campaign.store.reading import read_rows
from faultscope.stats.estimate import Rate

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
