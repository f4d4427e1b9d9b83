"""The selected bits of the file. Each trial draws one as its site, where the fault model strikes."""

import contextlib
from collections.abc import Iterator

from faultscope.campaign.design.populations.base import Drawn, FaultMaker, Population
from faultscope.campaign.design.sampler import Draw
from faultscope.campaign.design.strata import Design, GroupScorer, draw_up, group_name, joined
from faultscope.campaign.run.workers.local import WorkerPool
from faultscope.campaign.run.workers.worker import CampaignWorker
from faultscope.campaign.spec import Spec
from faultscope.campaign.store.records import Place
from faultscope.campaign.supplied import Supplied
from faultscope.engine.resident import Resident
from faultscope.layout.bitmap import BitGroup, BitMap, select
from faultscope.layout.container import Model
from faultscope.risk import Coefficients, RiskMap, load_coefficients
from faultscope.risk.survey import survey


class FileBits(Population):
    @property
    def description(self) -> str:
        kind = "flip" if self.spec.single_flips else f"{self._fault} fault"
        return f"random {kind} in {self._selected('the file')}"

    def design(self, model: Model, pool: WorkerPool, supplied: Supplied) -> Design:
        if not self.spec.uses_risk:
            return _design(model, self.spec, None)
        arguments = self.spec, supplied.coefficients, pool.rough
        design: Design = pool.submit(CampaignWorker.call, _scored_design, *arguments).result()
        return design

    def strikes_header(self, model: Model) -> bool:
        # Strata give every class a trial, where a uniform sample may never come to the header.
        selected = select(model, self.spec.faults.selection)
        return self.spec.sampling == "stratified" and any(group.tensor is None for group in selected)

    @contextlib.contextmanager
    def striker(self, model: Model, design: Design, supplied: Supplied) -> Iterator[FaultMaker]:
        bitmap, address = BitMap(model), design.addresses()

        def drawn(draw: Draw, number: int) -> Drawn:
            site = bitmap.locate(address(draw.place))
            place = Place(
                site=site.bit,
                tensor=site.tensor,
                role=site.role,
                layer=site.layer,
                block=site.block,
                field=site.field,
                field_bit=site.field_bit,
            )
            return Drawn(strike(site.bit, [self.spec.seed, number]), place)

        with self._striking(model, supplied) as strike:
            yield drawn


def _scored_design(resident: Resident, spec: Spec, coefficients: Coefficients | None, rough: bool) -> Design:
    """Draw up cells by risk scores.

    It runs in the engine's process, where numpy has one thread, so no score differs with the cores.
    """
    risk = RiskMap(resident.model, survey(resident, rough=rough), coefficients or load_coefficients())
    return _design(resident.model, spec, risk.probabilities, risk.threads)


def _design(model: Model, spec: Spec, scores: GroupScorer | None, threads: int = 1) -> Design:
    selected = select(model, spec.faults.selection)
    focused = spec.precision is not None
    cheap_head = focused and spec.single_flips and not (spec.engine.gpu_layers or spec.generation)
    if spec.by is None:
        return draw_up(model, selected, scores, focused=focused, cheap_head=cheap_head, threads=threads)
    groups: dict[str, list[BitGroup]] = {}
    for bits in selected:
        tensor = bits.tensor.name if bits.tensor else None
        name = group_name(spec.by, bits.layer, bits.role, tensor, bits.bit_class, bits.rank)
        groups.setdefault(name, []).append(bits)
    return joined(
        {
            name: draw_up(model, own, scores, focused=True, cheap_head=False, threads=threads)
            for name, own in groups.items()
        }
    )
