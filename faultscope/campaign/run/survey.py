"""What comes before the first trial: the proofs, the census, and the predictions that sort the other bits."""

from collections.abc import Sequence

from faultscope.campaign.design.allocation import assemble
from faultscope.campaign.design.construction import ByteMap, map_bytes
from faultscope.campaign.design.predictions import GroupBits, predict
from faultscope.campaign.design.strata import Design
from faultscope.campaign.run.census.audit import take_census
from faultscope.campaign.run.census.logits import UnprovenError
from faultscope.campaign.run.workers.local import WorkerPool
from faultscope.campaign.run.workers.worker import CampaignWorker
from faultscope.campaign.spec import Spec, has_costly_passes
from faultscope.campaign.store.evidence import CENSUS, CONSTRUCTION, Census, ModelSurvey, Obstacle
from faultscope.layout.bitmap import BitGroup, BitRun, select
from faultscope.layout.container import Model
from faultscope.risk import Coefficients


def survey_model(
    model: Model, spec: Spec, pool: WorkerPool, coefficients: Coefficients | None
) -> tuple[Design, ModelSurvey]:
    assert spec.precision
    groups = select(model, spec.faults.selection)
    byte_map = pool.submit(CampaignWorker.call, map_bytes).result()
    harmless, countable, others = _sorted_out(groups, byte_map)
    if pool.rough:
        others, countable = [*(bits._replace(in_census=True) for bits in countable), *others], []
    predicting = pool.submit(CampaignWorker.call, predict, others, spec.seed, coefficients, pool.rough)
    pieces = [piece for bits in harmless for piece in bits.covered(model, CONSTRUCTION, 0.0)]

    census: Census | None = None
    obstacle: Obstacle | None = None
    if countable:
        try:
            census = take_census(pool, [bits.group for bits in countable], byte_map.head_rows_read, spec.seed)
        except UnprovenError as error:
            obstacle = error.obstacle
            instead, _ = pool.submit(
                CampaignWorker.call, predict, countable, spec.seed, coefficients
            ).result()
            pieces += instead
        else:
            for bits, count in zip(countable, census.counts, strict=True):
                pieces += bits.covered(model, CENSUS, count.hard / count.bits)
    elif byte_map.head_has_other_readers and any(group.tensor is model.head for group in groups):
        obstacle = "head_graph"

    predicted, suspects = predicting.result()
    design = assemble(pieces + predicted, spec.precision, costly=has_costly_passes(model, spec.engine))
    return design, ModelSurvey(census=census, obstacle=obstacle, suspects=suspects)


def _sorted_out(
    groups: Sequence[BitGroup], byte_map: ByteMap
) -> tuple[list[GroupBits], list[GroupBits], list[GroupBits]]:
    """The bits that are harmless by construction, those that a census can count, and the others."""
    harmless, countable, others = [], [], []
    for group in groups:
        inside, rest = byte_map.harmless.split(group.run)
        counted: list[BitRun] = []
        if inside:
            harmless.append(GroupBits(group, inside))
        else:
            counted, rest = byte_map.head_only.split(group.run)
            if counted:
                countable.append(GroupBits(group, counted))
        if rest:
            may_screen = group.tensor is not None and group.tensor.name in byte_map.poolable
            others.append(GroupBits(group, rest, may_screen, looked_up=bool(counted)))
    return harmless, countable, others
