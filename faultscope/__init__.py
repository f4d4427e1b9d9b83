"""Map, flip, measure, compare and mend the bits of GGUF model files.

The names below are the public API, together with the fields of the results that they return. Every module
inside the package is private. Each name is imported on first use, which keeps workers and header commands
quick to start.
"""

import importlib
from typing import TYPE_CHECKING

_HOMES = {
    "api.bench": ("bench",),
    "api.campaign": ("campaign_export", "campaign_plan", "campaign_report", "campaign_run"),
    "api.demo": ("Demo", "demo"),
    "api.diff": ("diff",),
    "api.evaluate": ("evaluate",),
    "api.inject": ("inject",),
    "api.integrity": ("check", "repair", "seal"),
    "api.layout": ("inspect", "locate"),
    "api.risk": ("fit_risk", "predict_risk"),
    "api.zoo": ("zoo_build", "zoo_list"),
    "bitmap.locate": ("Site",),
    "bitmap.summary": ("Summary",),
    "campaign.estimate": ("Rate",),
    "campaign.plan": ("CampaignPlan",),
    "campaign.results": ("CampaignReport",),
    "campaign.rows": ("TrialRow", "estimate_rate", "read_rows"),
    "compare.records": ("Comparison",),
    "compare.speed_records": ("Benchmark",),
    "engine.injection": ("Injection",),
    "engine.perplexity": ("Evaluation",),
    "engine.records": ("Outcome",),
    "errors": ("EngineError", "FaultscopeError", "FormatError", "InputError", "OutputError", "SourceError"),
    "integrity.findings": ("CheckResult",),
    "integrity.repairing": ("Repaired",),
    "integrity.sealfile": ("Sealed",),
    "quants.layout": ("BitClass",),
    "risk.coefficients": ("Coefficients",),
    "risk.summary": ("Risk",),
    "zoo.results": ("ZooBuild", "ZooListing"),
}

if TYPE_CHECKING:
    from faultscope.api.bench import bench as bench
    from faultscope.api.campaign import (
        campaign_export as campaign_export,
        campaign_plan as campaign_plan,
        campaign_report as campaign_report,
        campaign_run as campaign_run,
    )
    from faultscope.api.demo import Demo as Demo, demo as demo
    from faultscope.api.diff import diff as diff
    from faultscope.api.evaluate import evaluate as evaluate
    from faultscope.api.inject import inject as inject
    from faultscope.api.integrity import check as check, repair as repair, seal as seal
    from faultscope.api.layout import inspect as inspect, locate as locate
    from faultscope.api.risk import fit_risk as fit_risk, predict_risk as predict_risk
    from faultscope.api.zoo import zoo_build as zoo_build, zoo_list as zoo_list
    from faultscope.bitmap.locate import Site as Site
    from faultscope.bitmap.summary import Summary as Summary
    from faultscope.campaign.estimate import Rate as Rate
    from faultscope.campaign.plan import CampaignPlan as CampaignPlan
    from faultscope.campaign.results import CampaignReport as CampaignReport
    from faultscope.campaign.rows import (
        TrialRow as TrialRow,
        estimate_rate as estimate_rate,
        read_rows as read_rows,
    )
    from faultscope.compare.records import Comparison as Comparison
    from faultscope.compare.speed_records import Benchmark as Benchmark
    from faultscope.engine.injection import Injection as Injection
    from faultscope.engine.perplexity import Evaluation as Evaluation
    from faultscope.engine.records import Outcome as Outcome
    from faultscope.errors import (
        EngineError as EngineError,
        FaultscopeError as FaultscopeError,
        FormatError as FormatError,
        InputError as InputError,
        OutputError as OutputError,
        SourceError as SourceError,
    )
    from faultscope.integrity.findings import CheckResult as CheckResult
    from faultscope.integrity.repairing import Repaired as Repaired
    from faultscope.integrity.sealfile import Sealed as Sealed
    from faultscope.quants.layout import BitClass as BitClass
    from faultscope.risk.coefficients import Coefficients as Coefficients
    from faultscope.risk.summary import Risk as Risk
    from faultscope.zoo.results import ZooBuild as ZooBuild, ZooListing as ZooListing
else:
    __all__ = [name for names in _HOMES.values() for name in names]

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"faultscope.{home}"), name)
        raise AttributeError(f"module 'faultscope' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
