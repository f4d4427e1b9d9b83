"""Carrying out the steps that need passes other than single trials."""

from collections.abc import Callable
from functools import partial

import numpy as np

from faultscope.base.arrays import Ints
from faultscope.campaign.analysis.schedule import Plant, RunPools, Scout
from faultscope.campaign.analysis.screens import BitPool, Screen, planting_sizes
from faultscope.campaign.design.shuffle import shuffled
from faultscope.campaign.design.strata import DesignCell
from faultscope.campaign.run.model_run import ModelRun
from faultscope.campaign.run.workers.worker import CampaignWorker
from faultscope.campaign.spec import has_costly_passes
from faultscope.campaign.store.evidence import SCREENS, Effect, LoneFlip, Planting, PoolPass, Scouting
from faultscope.faults import Fault


class WorkerPasses:
    """The passes that screens need. Each method starts a pass, and returns a function that waits for it."""

    def __init__(self, run: ModelRun) -> None:
        self._pool, self._address = run.pool, run.design.addresses()
        self._stops_early = has_costly_passes(run.model, run.spec.engine)

    def sites(self, places: Ints) -> Ints:
        """The addresses at some places among the bits of all the cells."""
        return np.array([self._address(place) for place in places.tolist()], np.int64)

    def together(self, sites: Ints, *, planted: bool = False) -> Callable[[], Effect]:
        task = CampaignWorker.planted_effect if planted and self._stops_early else CampaignWorker.effect_of
        return self._pool.submit(task, Fault.of(sites)).result

    def alone(self, site: int) -> Callable[[], LoneFlip]:
        task = self._pool.submit(CampaignWorker.try_alone, [site])
        return lambda: task.result()[0]


class Steps:
    def __init__(self, cells: list[DesignCell], seed: int, passes: WorkerPasses) -> None:
        self._seed, self._passes = seed, passes
        sizes = np.array([cell.population for cell in cells])
        # For each screen's cells: where each ends among the screen's bits, and among all bits.
        self._ends = {}
        for name in SCREENS:
            own = np.array([cell.evidence == name for cell in cells])
            self._ends[name] = sizes[own].cumsum(), sizes.cumsum()[own]

    def carry_out(self, step: RunPools | Plant | Scout) -> list[PoolPass | Planting | Scouting]:
        started: list[Callable[[], PoolPass | Planting | Scouting]]
        match step:
            case RunPools(pools):
                started = [self._pool(screen, pool) for screen, pool in pools]
            case Plant(screen, sites):
                started = [self._planting(screen, site) for site in sites]
            case Scout(sites):
                started = [self._scouting(site) for site in sites]
        return [result() for result in started]

    def _draw(self, screen: Screen, first: int, count: int, order: object) -> Ints:
        own_ends, ends = self._ends[screen.name]
        drawn = shuffled(screen.population, first, count, self._seed, screen.name, order)
        cell = np.searchsorted(own_ends, drawn, side="right")
        return self._passes.sites(drawn - own_ends[cell] + ends[cell])

    def _pool(self, screen: Screen, pool: BitPool) -> Callable[[], PoolPass]:
        sites = self._draw(screen, *pool, "unpooled" if screen.unpooled else "pooled")
        record = partial(PoolPass, screen=screen.name, unpooled=screen.unpooled, **pool._asdict())
        if pool.size > 1:
            effect = self._passes.together(sites)
            return lambda: record(effect=effect())
        flip = self._passes.alone(int(sites[0]))
        return lambda: record(effect=flip().effect, flip=flip())

    def _planting(self, screen: Screen, site: int) -> Callable[[], Planting]:
        """Plant a failure in a fresh pool, as large as any that the screen has used."""
        size = screen.largest_pool
        sites = np.append(site, self._draw(screen, 0, size - 1, site))
        effects = [self._passes.together(sites[:part], planted=True) for part in planting_sizes(size)]
        return lambda: Planting(
            screen=screen.name, site=site, size=size, effects=[each() for each in effects]
        )

    def _scouting(self, site: int) -> Callable[[], Scouting]:
        flip = self._passes.alone(site)
        return lambda: Scouting(flip())
