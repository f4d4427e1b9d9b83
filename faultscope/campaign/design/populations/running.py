"""The bits of the activations, or of the KV cache, at every moment of the probe or of the tasks."""

import bisect
import contextlib
import itertools
import typing
from collections import defaultdict
from collections.abc import Iterator

import msgspec

from faultscope.campaign.design.populations.base import Drawn, FaultMaker, Population
from faultscope.campaign.design.sampler import Draw
from faultscope.campaign.design.strata import Design, DesignCell, group_name, joined, with_shares
from faultscope.campaign.run.workers.local import WorkerPool
from faultscope.campaign.run.workers.worker import CampaignWorker
from faultscope.campaign.store.records import Place
from faultscope.campaign.supplied import Supplied
from faultscope.engine.metrics.tasks import sound_answers
from faultscope.engine.running.sites import find_sites
from faultscope.faults.running_sites import Sites
from faultscope.faults.running_space import FaultSpace, Narrowing, SiteGroup, Where
from faultscope.layout.container import Model
from faultscope.layout.quants import BitClass, type_by_name

_NAMES = {"activation": "activations", "kv": "KV cache", "key": "cached keys", "value": "cached values"}
# These guesses at hard-failure rates steer the trials. A wrong one costs time and never biases an estimate.
_TOP_EXPONENT_GUESS = 0.2
_EXPONENT_GUESS = 0.005


class RunningExtent(msgspec.Struct, frozen=True):
    """What the numbering of the faults depends on. It is stored, so that a resumed run draws the same."""

    sites: Sites
    lengths: list[int]
    in_items: bool


class RunningValues(Population):
    @property
    def description(self) -> str:
        faults = self.spec.faults
        narrowed = self._selected("")
        kind = "flip" if self._fault == "flip" else f"{self._fault} fault"
        return f"random {kind} in the {_NAMES[faults.at]}" + (f" ({narrowed})" if narrowed else "")

    def require_selection(self, model: Model) -> None:
        """Accept any selectors, since only the loaded model can tell what it computes and caches."""

    def design(self, model: Model, pool: WorkerPool, supplied: Supplied) -> Design:
        return self.design_of(pool.submit(_extent_of).result())

    def design_of(self, extent: RunningExtent) -> Design:
        space = self._space(extent)
        by_group: defaultdict[str, list[DesignCell]] = defaultdict(list)
        for kind, groups in self._kinds(space).items():
            size = sum(map(space.size_of, groups))
            cell = msgspec.structs.replace(kind, population=size, expected=_guess(groups[0]))
            by_group[kind.group or ""].append(cell)
        focused = self.spec.precision is not None or self.spec.by is not None
        designs = {
            name: Design(with_shares(sorted(cells, key=lambda cell: cell.key), focused=focused), [])
            for name, cells in by_group.items()
        }
        design = joined(designs) if self.spec.by else next(iter(designs.values()))
        return design._replace(facts=msgspec.json.encode(extent))

    @contextlib.contextmanager
    def striker(self, model: Model, design: Design, supplied: Supplied) -> Iterator[FaultMaker]:
        space = self._space(msgspec.json.decode(design.facts, type=RunningExtent))
        kinds = {(kind.group, kind.key): groups for kind, groups in self._kinds(space).items()}
        groups = [group for cell in design.cells for group in kinds[cell.group, cell.key]]
        firsts = [0, *itertools.accumulate(map(space.size_of, groups))]

        def drawn(draw: Draw, number: int) -> Drawn:
            which = bisect.bisect_right(firsts, draw.place) - 1
            group, seed = groups[which], self.spec.seed ^ number
            fault = space.fault_in(group, draw.place - firsts[which], model=self.spec.faults.model, seed=seed)
            place = Place(
                tensor=group.target.tensor,
                role=group.target.role,
                layer=group.target.layer,
                field=group.bit.field,
                field_bit=group.bit.bit,
                position=fault.position,
                step=fault.step,
                element=fault.element,
            )
            return Drawn(fault, place)

        yield drawn

    def _space(self, extent: RunningExtent) -> FaultSpace:
        faults = self.spec.faults
        where = typing.cast(Where, faults.at)
        return FaultSpace(
            extent.sites, where, extent.lengths, faults.selection, Narrowing(), in_items=extent.in_items
        )

    def _kinds(self, space: FaultSpace) -> dict[DesignCell, list[SiteGroup]]:
        kinds, by = defaultdict(list), self.spec.by
        for group in space.groups:
            target, bit = group.target, group.bit
            kind = DesignCell(
                group=by
                and group_name(by, target.layer, target.role, target.tensor, bit.bit_class, bit.rank),
                bit_class=bit.bit_class,
                rank=bit.rank,
                role=target.role,
                type=target.type,
                field=bit.field,
            )
            kinds[kind].append(group)
        return kinds


def _extent_of(worker: CampaignWorker) -> RunningExtent:
    engine = worker.engine
    if engine.probe.tasks is None:
        lengths = [len(window) for window in engine.tokens()]
    else:
        lengths = [answer.n_positions for answer in sound_answers(engine)]
    return RunningExtent(engine.call(find_sites), lengths, in_items=engine.probe.tasks is not None)


def _guess(group: SiteGroup) -> float:
    if group.bit.bit_class not in (BitClass.FLOAT_EXPONENT, BitClass.SCALE_EXPONENT):
        return 0.0
    form = type_by_name(group.target.type).layout.bits[group.bit.in_block].number.float_format
    return _TOP_EXPONENT_GUESS if form and group.bit.rank == form.exponent_bits - 1 else _EXPONENT_GUESS
