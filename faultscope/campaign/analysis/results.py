"""What `campaign report` returns. Every rate is weighted by population."""

from typing import Any, Literal

import msgspec

from faultscope.campaign.spec import Spec
from faultscope.campaign.store.evidence import Obstacle
from faultscope.engine import Baseline, NoiseFloor, Outcome
from faultscope.engine.metrics.correction import CorrectionCost, CorrectionReport
from faultscope.engine.metrics.generation import GenerationReport
from faultscope.engine.metrics.tasks import TasksReport
from faultscope.llamacpp.builds import Build
from faultscope.stats.interval import Interval, Mean, Rate, Ratio


class EvidenceShare(msgspec.Struct, frozen=True, kw_only=True):
    """The bits whose rate rests on one kind of evidence."""

    kind: str
    """`construction`, `census`, `screens` or `single_trials`."""
    bits: int
    share_of_bits: float
    hard_failures: float
    """How many of its bits are one: a count for the census, and otherwise an estimate."""
    share_of_failures: float | None
    """None if no hard failure was seen anywhere."""


class CensusReport(msgspec.Struct, frozen=True, kw_only=True):
    bits: int
    hard_failures: int
    """At the usual collapse ratio."""
    doubtful: int
    """Flips within rounding of the threshold, which the engine judged."""
    audited: int
    """Other flips, on which the engine agreed."""


class ScreenReport(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    bits: int
    bits_screened: int
    largest_pool: int
    """1 where single bits replaced the pools."""
    hard_failures_found: int
    miss_rate: Rate
    """Its `trials` are the planted faults, and its `events` those that a pool hid."""
    used: bool
    """Else the single trials in its bits stand in for it."""


class Fallback(msgspec.Struct, frozen=True):
    """Evidence that could not be had, so that its bits were tried one at a time."""

    evidence: str
    reason: Obstacle | Literal["contradicted", "misses", "nothing_to_plant"]


class EvidenceReport(msgspec.Struct, frozen=True, kw_only=True):
    passes: int
    """Through the model: single trials, pools, and what planting took."""
    shares: list[EvidenceShare]
    census: CensusReport | None
    screens: list[ScreenReport]
    fallbacks: list[Fallback]
    collapse_ratio: float
    hard_rate_of_trials: Rate
    """From the exported single trials alone."""


class DefenceScore(msgspec.Struct, frozen=True, kw_only=True):
    recall: Rate
    """Of hard failures, the share that raise its alarm."""
    harmless_alarms: Rate
    """Of masked and benign faults, the share that raise its alarm."""
    overhead_bytes: int
    overhead_share: float = 0.0
    """Besides, of the activations or the cache. A share of the file is counted in `overhead_bytes`."""


class MetricReport(msgspec.Struct, frozen=True, kw_only=True):
    """A metric's rates and means, among the faults for which it recorded each reading."""

    events: dict[str, Rate]
    values: dict[str, Mean]


class GroupReport(msgspec.Struct, frozen=True, kw_only=True):
    """A part of the faults, such as one of the layers, roles, tensors or bits that shared the trials."""

    population: int
    hard_rate: Rate
    loud_rate: Rate
    degraded_rate: Rate
    metrics: dict[str, MetricReport] = {}


class ClassReport(GroupReport, frozen=True, kw_only=True):
    """One class of bits. Its breakdowns are hard-failure rates, and hold only what was sampled."""

    by_bit: dict[int, Rate]
    by_role: dict[str, Rate]
    by_layer: dict[int, Rate]
    by_role_and_bit: dict[str, dict[int, Rate]]
    by_role_and_layer: dict[str, dict[int, Rate]]
    defences: dict[str, DefenceScore]
    drift: dict[int, float]
    """The share of its faults whose `kl_mean` lies from `10 ** (key / 2)` up to the next key's."""


class WorkerKind(msgspec.Struct, frozen=True, kw_only=True):
    """Workers that compute alike, and the controls that they passed."""

    kind: str
    trials: int
    baseline: Baseline
    noise_floor: NoiseFloor
    ruinous_control: Outcome


class WorstFault(msgspec.Struct, frozen=True, kw_only=True):
    trial_id: int
    site: int | None
    n_bits: int
    tensor: str | None
    bit_class: str | None
    rank: int | None
    outcome: Outcome
    ppl_ratio: float | None
    kl_mean: float | None
    command: str
    """Replays it, from a POSIX shell."""


class BlindSpots(msgspec.Struct, frozen=True, kw_only=True):
    """What the probe never used. A fault there is masked here, and may not be on another text."""

    embedding_rows: int
    embedding_rows_unused: int
    experts: int
    experts_unused: int


class PartRates(msgspec.Struct, frozen=True):
    hard_rate: Rate
    degraded_rate: Rate
    answer_changed_rate: Rate | None


class RunningReport(msgspec.Struct, frozen=True, kw_only=True):
    """Rates over all classes of bits. Each breakdown holds only what was sampled."""

    by_bit: dict[str, PartRates]
    by_role: dict[str, PartRates]
    by_layer: dict[int, PartRates]
    by_position: dict[int, PartRates]
    by_layer_band: dict[str, PartRates]
    by_position_band: dict[str, PartRates]
    """Neighbouring positions together, such as `16-31`, since each alone gets few trials."""


class SweepPoint(msgspec.Struct, frozen=True, kw_only=True):
    error_rate: float
    expected_flips: float
    hard_rate: Rate
    loud_rate: Rate
    failure_rate: Rate
    """Hard or loud."""
    ppl_ratio_quartiles: list[float | None]
    """Among the runs that loaded. None stands for logits that are not finite."""
    defences: dict[str, DefenceScore] = {}
    generation: GenerationReport | None = None
    metrics: dict[str, MetricReport] = {}
    corrections: dict[str, CorrectionReport] = {}


class Sweep(msgspec.Struct, frozen=True, kw_only=True):
    points: list[SweepPoint]
    half_failure_rate: Rate
    """The bit-error rate at which half the runs fail. No estimate if the sweep doesn't pass that point."""


class ModelReport(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    source: str
    sha256: str
    n_bytes: int
    architecture: str | None
    label: str | None
    head_tied: bool | None
    type_bytes: dict[str, int]
    trials: int
    trial_limit: int
    complete: bool
    precision_reached: bool | None
    population: int
    """The selected bits, which the rates are rates of."""
    strata: int
    hard_rate: Rate
    loud_rate: Rate
    outcomes: dict[str, Rate]
    by_class: dict[str, Rate]
    classes: dict[str, ClassReport]
    hard_failures_per_device_year: Interval | None
    defences: dict[str, DefenceScore]
    generation: GenerationReport | None = None
    sweep: Sweep | None
    worst: list[WorstFault]
    workers: list[WorkerKind]
    blind_spots: BlindSpots | None
    engine_seconds: float
    notes: list[str]
    metrics: dict[str, MetricReport] = {}
    groups: dict[str, GroupReport] = {}
    running: RunningReport | None = None
    """For faults in the activations or the cache."""
    tasks: TasksReport | None = None
    answer_changed_rate: Rate | None = None
    corrections: dict[str, CorrectionReport] = {}
    """For each defence that mends or corrects."""
    fault: str = ""
    drawn_from: str = ""
    """Its fault model, and in words what its rates are rates of."""
    evidence: EvidenceReport | None = None
    """For a run with screens: what its hard-failure rates and recalls rest on besides the single trials."""


class FailedModel(msgspec.Struct, frozen=True):
    name: str
    error: str


class ModelPair(msgspec.Struct, frozen=True, kw_only=True):
    a: str
    b: str
    per_flip: Ratio
    """The rate or mean of `b` over that of `a`. It is not known for a value that can be negative."""
    per_device: Ratio | None
    """The same for failures in a given time, so with each one's bits. None unless a file's bits are drawn."""
    safer_per_flip: str | None
    safer_per_device: str | None
    """A name, or None for no measurable difference. The verdicts of all pairs hold together at 95%."""
    shared_draws: bool
    difference: Interval = Interval(None, None, None)
    """The rate or mean of `b` less that of `a`, per fault."""


class RankedModel(msgspec.Struct, frozen=True, kw_only=True):
    """A file under a fault model, with a defence or none."""

    name: str
    hard_rate: Rate
    population: int
    best_rank: int
    worst_rank: int
    """With `best_rank`, the places that the verdicts leave open. 1 is the safest."""
    measured: Interval
    """The rate or the mean that is compared."""
    file: str
    fault: str
    defence: str | None
    cost: CorrectionCost | None
    position: int
    """In the order of the runs, and of what each holds."""


class ComparisonWarning(msgspec.Struct, frozen=True):
    kind: str
    """What differs between the runs, or `unfinished`, `no_rate` or `partial`."""
    models: dict[str, str]
    """The models concerned, each with its value."""


class CampaignComparison(msgspec.Struct, frozen=True, kw_only=True):
    pairs: list[ModelPair]
    ranking: list[RankedModel]
    """Safest first, per device where that applies."""
    warnings: list[ComparisonWarning]
    on: str = "hard"
    """The event or the value that is compared. Whichever it is, less of it counts as safer."""
    is_event: bool = True
    where: dict[str, Any] = {}
    """What the faults were narrowed to."""


class CampaignReport(msgspec.Struct, frozen=True, kw_only=True):
    run: str
    schema_version: int
    models: list[ModelReport]
    failed: list[FailedModel]
    pending: list[str]
    """Models that the campaign has not come to yet."""
    collapse_ratio: float
    upset_rate: float | None
    spec: Spec
    environment: dict[str, str]
    drawn_from: str = ""
    """What the rates are rates of, in words."""
    comparison: CampaignComparison | None = None
    """With two models or more."""
    llama_cpp: Build | None = None


class CampaignReports(msgspec.Struct, frozen=True, kw_only=True):
    """Several runs side by side."""

    runs: list[CampaignReport]
    comparison: CampaignComparison
