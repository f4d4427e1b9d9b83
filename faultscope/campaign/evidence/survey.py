"""What comes before the first trial: the proofs, the census, and the predictions that sort the other bits."""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from faultscope.bitmap import BitGroup, BitSet, Run, bit_groups, select
from faultscope.bitmap.roles import LOOKUP_TABLES
from faultscope.campaign.evidence.census.audit import take_census
from faultscope.campaign.evidence.construction import ByteMap, map_bytes
from faultscope.campaign.evidence.design import SCREEN_EDGES, assemble, screen_for
from faultscope.campaign.evidence.draws import shuffled
from faultscope.campaign.evidence.records import CENSUS, CONSTRUCTION, Census, Obstacle, Survey
from faultscope.campaign.spec import Spec
from faultscope.campaign.stats.strata import BAND_EDGES, Design, Part, Piece, banded, cell_of
from faultscope.campaign.workers.local import Pool
from faultscope.campaign.workers.worker import CampaignWorker
from faultscope.container import Model
from faultscope.quants import BitClass
from faultscope.risk import Coefficients, RiskMap, load_coefficients, score_bits

# In the layers these are screened whatever their score, so no time goes into scoring them.
_SLIGHT_CLASSES = (BitClass.PAYLOAD, BitClass.SCALE_MANTISSA, BitClass.FLOAT_MANTISSA)
_EXPONENTS = (BitClass.SCALE_EXPONENT, BitClass.FLOAT_EXPONENT)
_EDGES = sorted({*SCREEN_EDGES, *BAND_EDGES})
_SCORED_SAMPLE = 64
_SUSPECTS, _SUSPECT_TENSORS, _CANDIDATES_A_TENSOR = 48, 32, 512
# A flip with this predicted risk is more likely hard than not, and seldom by much.
_BORDERLINE_RISK = 0.75


class _Bits(NamedTuple):
    """Some or all of a group."""

    group: BitGroup
    runs: list[Run]
    may_screen: bool = False


def survey_model(
    model: Model, spec: Spec, pool: Pool, coefficients: Coefficients | None
) -> tuple[Design, Survey]:
    assert spec.precision
    groups = select(model, spec.faults.selection)
    byte_map = pool.submit(_map_bytes).result()
    harmless, countable, others = _sorted_out(groups, byte_map)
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
    survey = Survey(
        census=counted if isinstance(counted, Census) else None,
        obstacle=counted if isinstance(counted, str) else None,
        suspects=suspects,
    )
    return assemble(pieces + predicted, spec.precision), survey


def _map_bytes(worker: CampaignWorker) -> ByteMap:
    return worker.engine.call(map_bytes)


def _sorted_out(
    groups: Sequence[BitGroup], byte_map: ByteMap
) -> tuple[list[_Bits], list[_Bits], list[_Bits]]:
    """The bits that are harmless by construction, those that a census can count, and the others."""
    harmless, countable, others = [], [], []
    for group in groups:
        inside, rest = byte_map.harmless.split(group.run)
        if inside:
            harmless.append(_Bits(group, inside))
        else:
            inside, rest = byte_map.head_only.split(group.run)
            if inside:
                countable.append(_Bits(group, inside))
        if rest:
            others.append(
                _Bits(group, rest, group.tensor is not None and group.tensor.name in byte_map.poolable)
            )
    return harmless, countable, others


def _covered(model: Model, bits: _Bits, evidence: str, expected: float) -> list[Piece]:
    kind = msgspec.structs.replace(cell_of(model, bits.group, None), evidence=evidence)
    return [Piece(kind, Part(run, run.size), expected) for run in bits.runs]


def _predict(
    worker: CampaignWorker, todo: Sequence[_Bits], seed: int, coefficients: Coefficients | None
) -> tuple[list[Piece], list[int]]:
    """The bits in cells by their risk scores, and the suspects."""
    # The fit's floor is the same for every exponent, and would hide which of them are safest.
    floorless = msgspec.structs.replace(coefficients or load_coefficients(), floor=0.0)
    risk, pieces = score_bits(worker.engine, coefficients=floorless), []
    for bits in todo:
        for part, expected in _scored(risk, bits, seed):
            kind = cell_of(worker.model, bits.group, bisect.bisect_right(BAND_EDGES, expected))
            evidence = screen_for(expected) if bits.may_screen else None
            pieces.append(Piece(msgspec.structs.replace(kind, evidence=evidence), part, expected))
    return pieces, _suspects(worker.model, risk, seed)


def _scored(risk: RiskMap, bits: _Bits, seed: int) -> list[tuple[Part, float]]:
    """Parts whose bits have a like risk, each with its mean."""
    group = bits.group
    if group.bit_class in _SLIGHT_CLASSES and group.tensor is not risk.model.head:
        expected = 0.0
    elif bits.runs == [group.run]:
        return [(part, mean) for _, part, mean in banded(group, risk.probabilities, _EDGES)]
    else:
        expected = float(
            np.nan_to_num(risk.of_bits(_sample(bits.runs, _SCORED_SAMPLE, seed)), nan=0.5).mean()
        )
    return [(Part(run, run.size), expected) for run in bits.runs]


def _sample(runs: Sequence[Run], count: int, *key: object) -> list[int]:
    bits = BitSet(runs)
    return [bits.address(place) for place in shuffled(bits.size, 0, count, *key).tolist()]


def _suspects(model: Model, risk: RiskMap, seed: int) -> list[int]:
    """From the exponents of the layers' matrices, whatever is selected."""
    by_tensor: dict[str, list[Run]] = {}
    for group in bit_groups(model):
        tensor = group.tensor
        is_matrix = (
            tensor and len(tensor.shape) > 1 and tensor is not model.head and tensor.name not in LOOKUP_TABLES
        )
        if tensor and is_matrix and group.bit_class in _EXPONENTS:
            by_tensor.setdefault(tensor.name, []).append(group.run)
    if not by_tensor:
        return []
    exponents = list(by_tensor.values())
    chosen = shuffled(len(exponents), 0, _SUSPECT_TENSORS, seed, "suspects").tolist()
    sites = np.array(
        [site for index in chosen for site in _sample(exponents[index], _CANDIDATES_A_TENSOR, seed, index)]
    )
    nearest = np.argsort(np.abs(risk.of_bits(sites) - _BORDERLINE_RISK), kind="stable")
    suspects: list[int] = sites[nearest[:_SUSPECTS]].tolist()
    return suspects
