from .api.bench import bench as bench
from .api.blame import blame as blame
from .api.campaign import (
    campaign_compare as campaign_compare,
    campaign_evidence as campaign_evidence,
    campaign_export as campaign_export,
    campaign_plan as campaign_plan,
    campaign_report as campaign_report,
    campaign_run as campaign_run,
)
from .api.check import check as check
from .api.demo import Demo as Demo, demo as demo
from .api.diff import diff as diff
from .api.evaluate import evaluate as evaluate
from .api.inject import inject as inject
from .api.layout import inspect as inspect, locate as locate
from .api.risk import fit_risk as fit_risk, predict_risk as predict_risk
from .api.seal import repair as repair, seal as seal
from .api.session import Session as Session
from .api.set_keys import KeysSet as KeysSet, set_keys as set_keys
from .api.zoo import zoo_build as zoo_build, zoo_list as zoo_list
from .attribution.records import Blame as Blame
from .bitmap.locate import Site as Site
from .bitmap.summary import Summary as Summary
from .campaign.frames import data_frame as data_frame
from .campaign.plan import CampaignPlan as CampaignPlan
from .campaign.pooling import estimate_rate as estimate_rate
from .campaign.results import CampaignComparison as CampaignComparison, CampaignReport as CampaignReport
from .campaign.rows import TrialRow as TrialRow
from .campaign.stats.estimate import Mean as Mean, Rate as Rate
from .campaign.stats.ratio import Ratio as Ratio
from .campaign.store.reading import read_rows as read_rows
from .compare.records import Comparison as Comparison
from .engine.injection import Injection as Injection
from .engine.metrics.accuracy import TaskEvaluation as TaskEvaluation
from .engine.metrics.perplexity import Evaluation as Evaluation
from .engine.metrics.ranking import Ranking as Ranking
from .engine.passes import Pass as Pass
from .engine.types import Outcome as Outcome
from .errors import (
    EngineError as EngineError,
    FaultscopeError as FaultscopeError,
    FormatError as FormatError,
    FunctionError as FunctionError,
    InputError as InputError,
    OutputError as OutputError,
    SourceError as SourceError,
)
from .faults.running import (
    ActivationFault as ActivationFault,
    CacheFault as CacheFault,
    CombinedFault as CombinedFault,
    TimedFault as TimedFault,
)
from .integrity.batch import Batch as Batch
from .integrity.findings import CheckResult as CheckResult, Finding as Finding
from .integrity.repair import Repaired as Repaired
from .integrity.seal.sealing import Sealed as Sealed
from .model_file import ModelFile as ModelFile, open_model as open_model
from .quants.layout import BitClass as BitClass
from .risk.coefficients import Coefficients as Coefficients
from .risk.summary import Risk as Risk
from .speed.records import Benchmark as Benchmark
from .trials.trial import Trial as Trial
from .zoo.results import ZooBuild as ZooBuild, ZooListing as ZooListing
