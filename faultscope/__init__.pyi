from .attribution.blame import blame as blame
from .attribution.records import Blame as Blame
from .base.errors import (
    BuildError as BuildError,
    EngineError as EngineError,
    FaultscopeError as FaultscopeError,
    FormatError as FormatError,
    FunctionError as FunctionError,
    InputError as InputError,
    OutputError as OutputError,
    SourceError as SourceError,
)
from .campaign.analysis.fault_set import FaultSet as FaultSet
from .campaign.analysis.frames import data_frame as data_frame
from .campaign.analysis.pooling import estimate_rate as estimate_rate
from .campaign.analysis.results import (
    CampaignComparison as CampaignComparison,
    CampaignReport as CampaignReport,
    CampaignReports as CampaignReports,
)
from .campaign.commands import (
    campaign_compare as campaign_compare,
    campaign_evidence as campaign_evidence,
    campaign_export as campaign_export,
    campaign_plan as campaign_plan,
    campaign_report as campaign_report,
    campaign_run as campaign_run,
)
from .campaign.results import CampaignResults as CampaignResults, open_run as open_run
from .campaign.run.plan import CampaignPlan as CampaignPlan
from .campaign.store.reading import read_rows as read_rows
from .campaign.store.rows import TrialRow as TrialRow
from .compare.diff import diff as diff
from .compare.records import Comparison as Comparison
from .engine.defence import Defence as Defence
from .engine.injection import Injection as Injection
from .engine.metrics.logits import Pass as Pass
from .engine.types import Outcome as Outcome
from .faults.running import (
    ActivationFault as ActivationFault,
    CacheFault as CacheFault,
    CombinedFault as CombinedFault,
    TimedFault as TimedFault,
)
from .integrity.batch import Batch as Batch
from .integrity.check import check as check
from .integrity.findings import CheckResult as CheckResult, Finding as Finding
from .integrity.protect import repair as repair, seal as seal
from .integrity.repair.records import Repaired as Repaired
from .integrity.seal.sealing import Sealed as Sealed
from .layout.bitmap.locate import Site as Site
from .layout.bitmap.summary import Summary as Summary
from .layout.inspect import inspect as inspect, locate as locate
from .layout.model_file import ModelFile as ModelFile, open_model as open_model
from .layout.quants.layout import BitClass as BitClass
from .layout.set_keys import KeysSet as KeysSet, set_keys as set_keys
from .llamacpp.builds import Build as Build
from .quality.accuracy import TaskEvaluation as TaskEvaluation
from .quality.evaluate import evaluate as evaluate
from .quality.perplexity import Evaluation as Evaluation
from .quality.ranking import Ranking as Ranking
from .risk.coefficients import Coefficients as Coefficients
from .risk.predict import fit_risk as fit_risk, predict_risk as predict_risk
from .risk.summary import Risk as Risk
from .speed.bench import bench as bench
from .speed.records import Benchmark as Benchmark
from .stats.interval import Interval as Interval, Mean as Mean, Rate as Rate, Ratio as Ratio
from .tour import Demo as Demo, demo as demo
from .trials.inject import inject as inject
from .trials.session import Session as Session
from .trials.trial import Trial as Trial
from .verification.records import Discrepancy as Discrepancy, Verification as Verification
from .verification.verify import verify as verify
from .zoo.commands import (
    ZooBuild as ZooBuild,
    ZooListing as ZooListing,
    zoo_build as zoo_build,
    zoo_list as zoo_list,
)
