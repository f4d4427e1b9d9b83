"""When a campaign stops: at its budget, or when a rate is precise enough.

Precision is looked at only at fixed counts, so a restart can't change where a run ends. In a design with
groups of cells, such as layers, each group has its own rate and stops by itself. A rate of zero has no
relative precision, so a group that never fails stops once its trials give a useful upper bound.
"""

import bisect
import itertools
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from faultscope.campaign.design.sampler import Draw, checkpoints, sample_of, stratified_draws, stratum_starts
from faultscope.campaign.design.strata import DesignCell, group_spans
from faultscope.stats.interval import Rate

_CHECKPOINTS = list(itertools.takewhile(lambda count: count < 1 << 31, checkpoints()))
# Over the precision, the trials after which a group without a failure stops.
_BARREN_TRIALS = 20


def is_checkpoint(count: int) -> bool:
    return _CHECKPOINTS[bisect.bisect_left(_CHECKPOINTS, count)] == count


class StoppingRule:
    """Decides when single trials suffice. It is told each in order, and until `aim` is called only counts."""

    def __init__(self, cells: Sequence[DesignCell]) -> None:
        self._cells = cells
        self._trial_cells, self._hard = array("q"), array("b")
        self._spans = group_spans(cells)
        self._cuts: set[int | None] = {span.start for span in self._spans.values()}
        self._populations: Counter[str | None] = Counter()
        for cell in cells:
            self._populations[cell.group] += cell.population
        self._counts: Counter[str | None] = Counter()
        self._settled: set[str | None] = set()
        self._precision: float | None = None
        self.limit = 0
        self.forecast = 0
        """A guess at where it will stop, for showing progress."""

    def __len__(self) -> int:
        return len(self._hard)

    def recall(self, starts: Sequence[int], trial_cells: Sequence[int], hard: Sequence[bool]) -> None:
        """Take in the trials of a table, whose strata begin at `starts`."""
        self._cuts.update(starts)
        for cell, is_hard in zip(trial_cells, hard, strict=True):
            self.add(cell, None, hard=is_hard)

    def aim(self, *, limit: int, precision: float | None) -> None:
        self.limit = self.forecast = limit
        self._precision, self._settled = precision, set()
        for group in self._counts:
            self._check(group)

    def add(self, cell: int, cut: int | None, *, hard: bool) -> None:
        self._trial_cells.append(cell)
        self._cuts.add(cut)
        self._hard.append(hard)
        group = self._cells[cell].group
        self._counts[group] += 1
        self._check(group)

    @property
    def done(self) -> bool:
        if len(self) >= self.limit:
            return True
        return bool(self._settled) and all(
            group in self._settled or self._counts[group] >= population
            for group, population in self._populations.items()
        )

    def hard_rate(self, group: str | None = None) -> Rate:
        trial_cells = np.array(self._trial_cells)
        sample = sample_of(self._cells, stratum_starts(self._cuts), trial_cells)
        span = self._spans[group]
        among = (span.start <= trial_cells) & (trial_cells < span.stop)
        return sample.rate(np.array(self._hard, np.bool_), among)

    def _check(self, group: str | None) -> None:
        if not (self._precision and is_checkpoint(self._counts[group])):
            return
        rate = self.hard_rate(group)
        barren = group is not None and not rate.events and rate.trials >= _BARREN_TRIALS / self._precision
        if barren or rate.has_precision(self._precision):
            self._settled.add(group)
        elif rate.estimate and group is None:
            shortfall = (rate.high - rate.low) / (2 * self._precision * rate.estimate)
            self.forecast = min(self.limit, int(len(self) * shortfall**1.5) + 10)

    def grouped_draws(self, seed: int) -> Iterator[Draw | None]:
        """The draws still to come, each for the open group with the fewest trials.

        None means that the next draw depends on trials that are under way.
        """
        drawn = Counter(self._counts)
        orders = {
            group: itertools.islice(stratified_draws(self._cells, seed, span), drawn[group], None)
            for group, span in self._spans.items()
        }
        while orders:
            group = min(orders, key=drawn.__getitem__)
            if self._precision and is_checkpoint(drawn[group]) and self._counts[group] < drawn[group]:
                yield None
            elif group in self._settled or drawn[group] == self._populations[group]:
                del orders[group]
            else:
                drawn[group] += 1
                yield next(orders[group])
