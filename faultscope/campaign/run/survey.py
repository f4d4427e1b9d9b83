"""What comes before the first trial: the proofs, the census, and the predictions that sort the other bits."""

from collections.abc import Sequence

import msgspec

from faultscope.campaign.design.allocation import assemble
from faultscope.campaign.design.construction import ByteMap, map_bytes
from faultscope.campaign.design.predictions import GroupBits, predict
from faultscope.campaign.design.strata import CellPart, CellPiece, Design, cell_of
from faultscope.campaign.run.census.audit import take_census
from faultscope.campaign.run.workers.local import WorkerPool
from faultscope.campaign.run.workers.worker import CampaignWorker
from faultscope.campaign.spec import Spec
from faultscope.campaign.store.evidence import CENSUS, CONSTRUCTION, Census, ModelSurvey, Obstacle
from faultscope.layout.bitmap import BitGroup, BitRun, select
from faultscope.layout.container import Model
from faultscope.risk import Coefficients


def survey_model(
    model: Model, spec: Spec, pool: WorkerPool, coefficients: Coefficients | None
) -> tuple[Design, ModelSurvey]:
    assert spec.precision
    groups = select(model, spec.faults.selection)
    byte_map = pool.submit(_map_bytes).result()
    harmless, countable, others = _sorted_out(groups, byte_map)
    if pool.rough:
        others, countable = [*(bits._replace(in_census=True) for bits in countable), *others], []
    predicting = pool.submit(_predict, others, spec.seed, coefficients)
    pieces = [piece for bits in harmless for piece in _covered(model, bits, CONSTRUCTION, 0.0)]

    counted: Census | Obstacle | None = None
    if countable:
        counted = take_census(pool, [bits.group for bits in countable], byte_map.head_rows_read, spec.seed)
    elif byte_map.head_has_other_readers and any(group.tensor is model.head for group in groups):
        counted = "head_graph"
    if isinstance(counted, Census):
        for bits, count in zip(countable, counted.counts, strict=True):
            pieces += _covered(model, bits, CENSUS, count.hard / count.bits)
    elif countable:
        pieces += pool.submit(_predict, countable, spec.seed, coefficients).result()[0]

    predicted, suspects = predicting.result()
    survey = ModelSurvey(
        census=counted if isinstance(counted, Census) else None,
        obstacle=counted if isinstance(counted, str) else None,
        suspects=suspects,
    )
    return assemble(pieces + predicted, spec.precision, costly=spec.has_costly_passes(model)), survey


def _map_bytes(worker: CampaignWorker) -> ByteMap:
    return worker.engine.call(map_bytes)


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


def _covered(model: Model, bits: GroupBits, evidence: str, expected: float) -> list[CellPiece]:
    kind = msgspec.structs.replace(cell_of(model, bits.group, None), evidence=evidence)
    return [CellPiece(kind, CellPart(run, run.size), expected) for run in bits.runs]


def _predict(
    worker: CampaignWorker, todo: Sequence[GroupBits], seed: int, coefficients: Coefficients | None
) -> tuple[list[CellPiece], list[int]]:
    return worker.engine.call(predict, todo, seed, coefficients, worker.rough)
