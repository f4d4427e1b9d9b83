"""A model's selected bits sorted into cells by the evidence that each will get, and the trials' shares."""

from collections import Counter
from collections.abc import Sequence

import msgspec
import numpy as np

from faultscope.campaign.design.strata import CellPiece, Design, DesignCell, gathered
from faultscope.campaign.store.evidence import SCREENS

SCREEN_EDGES = (1e-4, 0.005)
"""Each screen takes the bits whose predicted risk is under its edge. The second's pools stay small."""

# The interval comes out about this many times the number of bits that one trial stands for, on either side.
_WEIGHTS_A_HALF_WIDTH = 7
# A screen costs about as much to set up as this many trials, so bits that need no more are not screened.
_TRIALS_A_SCREEN = 40
_LEAST_SCREENED_BITS = 1 << 12
# A class needs this many bits drawn by a screen for a rate of its own.
_LEAST_DRAWN = 3
# Bits that are thought safe, or sure to fail, get trials as if they varied this much.
_LEAST_VARIANCE = 0.04
# Of the single trials, for bits that other evidence covers: they give the drift and the loud rates.
_COVERED_SHARE, _COSTLY_COVERED_SHARE = 0.25, 0.1


def screen_for(expected: float) -> str | None:
    return next((name for name, edge in zip(SCREENS, SCREEN_EDGES, strict=True) if expected < edge), None)


def assemble(pieces: Sequence[CellPiece], precision: float, *, costly: bool = False) -> Design:
    design = gathered(_screened_where_it_pays(pieces, precision))
    return design._replace(
        cells=_with_shares(design.cells, _COSTLY_COVERED_SHARE if costly else _COVERED_SHARE)
    )


def bits_a_trial(expected_failures: float, precision: float) -> float:
    """Roughly how many bits one trial may stand for, if the run is to reach a precision."""
    return max(precision * expected_failures / _WEIGHTS_A_HALF_WIDTH, 1.0)


def _screened_where_it_pays(pieces: Sequence[CellPiece], precision: float) -> list[CellPiece]:
    weight = bits_a_trial(sum(piece.expected * piece.part.size for piece in pieces), precision)
    in_screen: Counter[str | None] = Counter()
    in_class: Counter[object] = Counter()
    for kind, part, _ in pieces:
        in_class[kind.evidence, kind.bit_class] += part.size
    for kind, part, _ in pieces:
        if in_class[kind.evidence, kind.bit_class] >= _LEAST_DRAWN * weight:
            in_screen[kind.evidence] += part.size

    def pays(kind: DesignCell) -> bool:
        worth_a_screen = in_screen[kind.evidence] >= max(_TRIALS_A_SCREEN * weight, _LEAST_SCREENED_BITS)
        return worth_a_screen and in_class[kind.evidence, kind.bit_class] >= _LEAST_DRAWN * weight

    return [
        piece._replace(kind=msgspec.structs.replace(piece.kind, evidence=None))
        if piece.kind.evidence in SCREENS and not pays(piece.kind)
        else piece
        for piece in pieces
    ]


def _with_shares(cells: Sequence[DesignCell], covered_share: float) -> list[DesignCell]:
    """Give each cell its share of the single trials.

    Neyman's allocation where only trials can tell. Elsewhere half by population, half evenly by class.
    """
    population = np.array([cell.population for cell in cells], np.float64)
    expected = np.array([cell.expected for cell in cells])
    covered = np.array([cell.evidence is not None for cell in cells])
    doubt = ~covered * population * np.sqrt(expected * (1 - expected) + _LEAST_VARIANCE)
    classes = np.unique([str(cell.bit_class) for cell in cells], return_inverse=True)[1]
    in_class = covered * population / np.maximum(np.bincount(classes, covered * population), 1)[classes]
    portions = (
        (1 - covered_share, doubt),
        (covered_share / 2, covered * population),
        (covered_share / 2, in_class),
    )
    shares = np.sum([portion * by / by.sum() for portion, by in portions if by.any()], axis=0)
    shares /= shares.sum()
    return [msgspec.structs.replace(c, share=float(s)) for c, s in zip(cells, shares, strict=True)]
