"""Sorting bits by their risk scores. It runs in the worker, through `Engine.call`.

There numpy has one thread, so no score near the edge of a band can differ with the number of cores.
"""

import bisect
import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from faultscope.campaign.design.allocation import SCREEN_EDGES, screen_for
from faultscope.campaign.design.shuffle import shuffled
from faultscope.campaign.design.strata import BAND_EDGES, CellPart, CellPiece, banded, cell_of
from faultscope.campaign.store.evidence import CENSUS
from faultscope.engine.resident import Resident
from faultscope.layout.bitmap import BitGroup, BitRun, BitSet, bit_groups
from faultscope.layout.bitmap.roles import LOOKUP_TABLES
from faultscope.layout.container import Model
from faultscope.layout.quants import BitClass
from faultscope.risk import Coefficients, RiskMap, load_coefficients
from faultscope.risk.survey import survey
from faultscope.risk.threads import tensorwise

# In the layers these are screened whatever their score, so no time goes into scoring them.
_SLIGHT_CLASSES = (BitClass.PAYLOAD, BitClass.SCALE_MANTISSA, BitClass.FLOAT_MANTISSA)
_EXPONENTS = (BitClass.SCALE_EXPONENT, BitClass.FLOAT_EXPONENT)
_EDGES = sorted({*SCREEN_EDGES, *BAND_EDGES})
_SCORED_SAMPLE = 64
_SUSPECTS, _SUSPECT_TENSORS, _CANDIDATES_A_TENSOR = 48, 32, 512
# A flip with this predicted risk is more likely hard than not, and seldom by much.
_BORDERLINE_RISK = 0.75


class GroupBits(NamedTuple):
    """Some or all of a group."""

    group: BitGroup
    runs: list[BitRun]
    may_screen: bool = False
    in_census: bool = False
    """Whether a prediction stands in for its census."""
    looked_up: bool = False

    def covered(self, model: Model, evidence: str, expected: float) -> list[CellPiece]:
        """These bits as pieces for which a proof or the census speaks."""
        kind = msgspec.structs.replace(cell_of(model, self.group, None), evidence=evidence)
        return [CellPiece(kind, CellPart(run, run.size), expected) for run in self.runs]


def predict(
    resident: Resident,
    todo: Sequence[GroupBits],
    seed: int,
    coefficients: Coefficients | None,
    rough: bool = False,
) -> tuple[list[CellPiece], list[int]]:
    """The bits in cells by their risk scores, and the suspects. If `rough`, the cells only count."""
    # The fit's floor is the same for every exponent, and would hide which of them are safest.
    floorless = msgspec.structs.replace(coefficients or load_coefficients(), floor=0.0)
    model = resident.model
    risk = RiskMap(model, survey(resident, rough=rough), floorless)

    def pieces_of(sent: GroupBits) -> Iterator[CellPiece]:
        # The head is known by identity, and these groups have been copied.
        tensor = model.by_name[sent.group.tensor.name] if sent.group.tensor else None
        bits = sent._replace(group=dataclasses.replace(sent.group, tensor=tensor))
        if bits.in_census:
            yield from bits.covered(model, CENSUS, risk.group_scores(bits.group).mean())
            return
        for part, expected in _scored(risk, bits, seed):
            kind = cell_of(model, bits.group, bisect.bisect_right(BAND_EDGES, expected))
            evidence = screen_for(expected) if bits.may_screen else None
            yield CellPiece(
                msgspec.structs.replace(kind, evidence=evidence, looked_up=bits.looked_up), part, expected
            )

    pieces = list(tensorwise(pieces_of, todo, lambda bits: bits.group.tensor, risk.threads))
    return pieces, [] if rough else _suspects(model, risk, seed)


def _scored(risk: RiskMap, bits: GroupBits, seed: int) -> list[tuple[CellPart, float]]:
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
    return [(CellPart(run, run.size), expected) for run in bits.runs]


def _sample(runs: Sequence[BitRun], count: int, *key: object) -> list[int]:
    bits = BitSet(runs)
    return [bits.address(place) for place in shuffled(bits.size, 0, count, *key).tolist()]


def _suspects(model: Model, risk: RiskMap, seed: int) -> list[int]:
    """Pick likely borderline failures from the exponents of the layers' matrices, whatever is selected."""
    by_tensor: dict[str, list[BitRun]] = {}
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
