"""Files of known truth, on which the real design, screens, estimator and stopping rule run without a model.

A bit's address is its place among the cells, and the first bits of each cell are its hard failures.
"""

import itertools
from typing import NamedTuple

import numpy as np

from faultscope.campaign.analysis.estimator import Estimator
from faultscope.campaign.analysis.schedule import RunTrials, next_step
from faultscope.campaign.design.allocation import assemble, screen_for
from faultscope.campaign.design.sampler import stratified_draws, stratum_starts
from faultscope.campaign.design.strata import CellPart, CellPiece, DesignCell
from faultscope.campaign.run.steps import Steps
from faultscope.campaign.spec import Spec
from faultscope.campaign.store.evidence import (
    Abandonment,
    Census,
    CensusCount,
    Effect,
    Goal,
    LoneFlip,
    ModelSurvey,
)
from faultscope.campaign.store.table import OUTCOMES, TrialTable
from faultscope.layout.bitmap import BitRun
from faultscope.layout.quants import BitClass

N_BITS = 700_000_000
HARD, QUIET = Effect(1.0, 1.0), Effect(0.01, 0.01)


class Bits(NamedTuple):
    bit_class: BitClass
    share: float
    predicted: float
    true: float
    evidence: str | None = None


class Case(NamedTuple):
    bits: list[Bits]
    hides: float = 0.0
    """The chance that a pool which holds hard failures is quiet all the same."""
    precision: float = 0.1
    max_passes: int = 20_000


def typical(*, codes=0.0, low=0.0, doubtful=0.002, middle=0.4, sure=0.995):
    """Shaped like SmolLM2-135M in Q4_0, with these true rates."""
    exponent = BitClass.SCALE_EXPONENT
    return [
        Bits(BitClass.METADATA, 0.02, 0, 0, "construction"),
        Bits(exponent, 0.0065, 0.35, 0.35, "census"),
        Bits(BitClass.PAYLOAD, 0.32, 0, 0, "census"),
        Bits(BitClass.PAYLOAD, 0.63, 0, codes),
        Bits(exponent, 0.016, 1e-5, low),
        Bits(exponent, 0.003, 1e-3, doubtful),
        Bits(exponent, 0.0005, 0.3, middle),
        Bits(exponent, 0.004, 0.999, sure),
    ]


CASES = {
    "a right predictor": Case(typical(), precision=0.05),
    "failures that tend to go unseen": Case(typical(codes=6e-5, sure=0.97)),
    "a predictor that misses a third": Case(typical(low=0.1, doubtful=0.3, middle=0.9)),
    "a reversed predictor": Case(
        typical(codes=3e-3, low=0.2, doubtful=0.5, middle=0.05, sure=0.1), precision=0.2
    ),
    "pools that hide a few faults": Case(typical(low=0.05, doubtful=0.2), hides=0.03, precision=0.15),
    "pools that hide many faults": Case(typical(low=0.05, doubtful=0.2), hides=0.15, precision=0.3),
    "pools that hide every fault": Case(typical(low=0.05, doubtful=0.2), hides=1.0, precision=0.5),
    "a cap that cuts a screen short": Case(typical(codes=1e-3, low=0.05), max_passes=180),
}


class SimulatedFile:
    def __init__(self, case):
        self.case = case
        pieces = [
            CellPiece(
                DesignCell(
                    bit_class=bits.bit_class,
                    evidence=bits.evidence or screen_for(bits.predicted),
                    in_head=bits.evidence == "census",
                    rank=index,
                    type="Q4_0",
                ),
                CellPart(BitRun(0, round(bits.share * N_BITS)), round(bits.share * N_BITS)),
                bits.predicted,
            )
            for index, bits in enumerate(case.bits)
        ]
        self.cells = assemble(pieces, case.precision).cells
        sizes = np.array([cell.population for cell in self.cells])
        self._n_hard = np.array([round(case.bits[cell.rank].true * cell.population) for cell in self.cells])
        self._firsts = sizes.cumsum() - sizes
        self.truth = self._n_hard.sum() / sizes.sum()
        counts = [
            CensusCount(
                bit_class=cell.bit_class, field=None, rank=cell.rank, bits=cell.population, hard=int(n_hard)
            )
            for cell, n_hard in zip(self.cells, self._n_hard, strict=True)
            if cell.evidence == "census"
        ]
        census = Census(counts=counts, failures=[], n_doubtful=0, n_audited=0)
        self.survey = ModelSurvey(
            census=census, suspects=(self._firsts[self._n_hard.argmax()] + np.arange(48)).tolist()
        )
        self._chance = None

    def _cell_of(self, sites):
        return np.searchsorted(self._firsts, sites, side="right") - 1

    def is_hard(self, sites):
        cell = self._cell_of(sites)
        return sites - self._firsts[cell] < self._n_hard[cell]

    def sites(self, places):
        return places

    def together(self, sites, planted=False):
        effect = HARD if self.is_hard(sites).any() and self._chance.random() >= self.case.hides else QUIET
        return lambda: effect

    def alone(self, site):
        flip = LoneFlip(
            site, self.cells[self._cell_of(site)].bit_class, HARD if self.is_hard(site) else QUIET
        )
        return lambda: flip

    def _trials(self, draws):
        cells, sites = (np.array([draw[column] for draw in draws], np.int64) for column in (0, 1))
        hard = self.is_hard(sites)
        absent = np.full(len(draws), np.nan)
        return TrialTable(
            cells=self.cells,
            starts=stratum_starts(draw.cut for draw in draws),
            calibrations={},
            collapse_ratio=2.0,
            spec=Spec(models=("simulated.gguf",), precision=self.case.precision, trials=self.case.max_passes),
            cell=cells,
            kind=np.zeros_like(cells),
            outcome=np.where(hard, OUTCOMES.index("collapsed"), OUTCOMES.index("benign")),
            site=sites.astype(np.float64),
            log_ppl_ratio=hard * HARD.log_ppl_ratio,
            **dict.fromkeys(("layer", "position", "kl_mean", "seconds"), absent),
            alarms={},
            values={},
            events={},
        )

    def run(self, seed):
        """The evidence of one campaign."""
        self._chance = np.random.default_rng(seed)
        order, draws, steps = stratified_draws(self.cells, seed), [], Steps(self.cells, seed, self)
        estimator = Estimator(self._trials(draws), self.survey)
        while step := next_step(estimator):
            if isinstance(step, RunTrials):
                draws += itertools.islice(order, step.limit - len(draws))
                estimator.set_trials(self._trials(draws))
            else:
                for record in [step] if isinstance(step, Goal | Abandonment) else steps.carry_out(step):
                    estimator.add(record)
        return estimator


class Coverage(NamedTuple):
    covered: float
    covered_by_a_third: float
    """The same for intervals shrunk about their estimates to a third of their width."""
    bias: float
    """The mean estimate over the truth, less 1."""
    reached: float
    passes: float


def coverage(case, n_campaigns):
    file = SimulatedFile(case)
    runs = [file.run(seed) for seed in range(n_campaigns)]
    rates = [estimator.hard_rate() for estimator in runs]
    return Coverage(
        covered=np.mean([rate.low <= file.truth <= rate.high for rate in rates]),
        covered_by_a_third=np.mean(
            [rate.low <= rate.estimate + 3 * (file.truth - rate.estimate) <= rate.high for rate in rates]
        ),
        bias=np.mean([rate.estimate for rate in rates]) / file.truth - 1,
        reached=np.mean([rate.has_precision(case.precision) for rate in rates]),
        passes=np.median([estimator.n_passes for estimator in runs]),
    )
