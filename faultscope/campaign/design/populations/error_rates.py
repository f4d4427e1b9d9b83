"""Runs at one or more bit-error rates. In each trial, every selected bit is a site with its cell's rate."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from faultscope.campaign.design.populations.base import Drawn, FaultMaker, Population
from faultscope.campaign.design.sampler import Draw, draws_in_turn
from faultscope.campaign.design.strata import Design, DesignCell
from faultscope.campaign.run.workers.local import WorkerPool
from faultscope.campaign.store.records import FileFacts, Place
from faultscope.campaign.supplied import Supplied
from faultscope.faults.models import strike_at_rate
from faultscope.layout.bitmap import BitRun, BitSet, Selection, select
from faultscope.layout.container import Model
from faultscope.trials.striking import strike_each


class ErrorRates(Population):
    @property
    def description(self) -> str:
        rates, selected = self.spec.faults.error_rates, self._selected("")
        at = f" at a bit-error rate of {rates[0]:g}" if len(rates) == 1 else ""
        run = "run" if self._only_flips else f"run of {self._fault} faults"
        return f"{run}{at} in {selected}" if selected else f"{run}{at}"

    @property
    def _only_flips(self) -> bool:
        functions = self.spec.functions
        return self._at_site == "flip" and not (functions.fault_model or len(self.spec.fault_names) > 1)

    def design(self, model: Model, pool: WorkerPool, supplied: Supplied) -> Design:
        n_bits = self._exposed(model).size
        return Design(
            [DesignCell(error_rate=rate, exposed_bits=n_bits) for rate in self.spec.faults.error_rates], []
        )

    @contextlib.contextmanager
    def striker(self, model: Model, design: Design, supplied: Supplied) -> Iterator[FaultMaker]:
        exposed = self._exposed(model)

        def drawn(draw: Draw, number: int) -> Drawn:
            rng = np.random.default_rng([self.spec.seed, number])
            sites = strike_at_rate(exposed, self.spec.faults.error_rates[draw.cell], rng=rng)
            fault = sites if self._only_flips else strike_each(strike, sites, [self.spec.seed, number])
            return Drawn(fault, Place())

        with self._striking(model, supplied) as strike:
            yield drawn

    def _exposed(self, model: Model) -> BitSet:
        selection = self.spec.faults.selection
        if selection == Selection():
            return BitSet([BitRun(0, 8 * model.n_bytes)])
        return BitSet(group.run for group in select(model, selection))

    def draws(self, cells: Sequence[DesignCell]) -> Iterator[Draw]:
        return draws_in_turn(cells)

    def size(self, cells: Sequence[DesignCell], facts: FileFacts) -> int:
        return cells[0].exposed_bits or 8 * facts.n_bytes

    def trial_limit(self, cells: Sequence[DesignCell]) -> int:
        return self.spec.budget

    def fault_name(self, cell: DesignCell) -> str:
        return f"ber:{cell.error_rate}" if self._only_flips else f"{self._fault} at ber:{cell.error_rate}"
