"""The population seam: its cells, the fault at a place, and a description."""

import abc
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from faultscope.campaign.design.sampler import Draw, draws
from faultscope.campaign.design.strata import Design, DesignCell
from faultscope.campaign.run.workers.local import WorkerPool
from faultscope.campaign.spec import Spec
from faultscope.campaign.store.records import FileFacts, Place
from faultscope.campaign.supplied import Supplied
from faultscope.faults import Intervention, parse_fault_model
from faultscope.layout.bitmap import select
from faultscope.layout.container import Model
from faultscope.trials.striking import FaultAtSite, striking


class Drawn(NamedTuple):
    fault: Intervention
    place: Place


FaultMaker = Callable[[Draw, int], Drawn]
"""From a draw and its trial's number. With the spec's seed, that number seeds whatever else is random."""


class Population(abc.ABC):
    def __init__(self, spec: Spec) -> None:
        self.spec = spec

    @property
    @abc.abstractmethod
    def description(self) -> str:
        """What its rates are rates of, such as `random flip in scale_exponent`."""

    @abc.abstractmethod
    def design(self, model: Model, pool: WorkerPool, supplied: Supplied) -> Design:
        """Draw up its cells, which are stored before the first trial."""

    @abc.abstractmethod
    def striker(
        self, model: Model, design: Design, supplied: Supplied
    ) -> AbstractContextManager[FaultMaker]: ...

    def require_selection(self, model: Model) -> None:
        """Refuse selectors that match nothing, as far as the header can tell."""
        select(model, self.spec.faults.selection)

    def strikes_header(self, model: Model) -> bool:
        """Whether some trial is sure to strike outside the weights."""
        return False

    def draws(self, cells: Sequence[DesignCell]) -> Iterator[Draw]:
        return draws(cells, seed=self.spec.seed, stratified=self.spec.sampling == "stratified")

    def size(self, cells: Sequence[DesignCell], facts: FileFacts) -> int:
        """How many bits it holds."""
        return sum(cell.population for cell in cells)

    def trial_limit(self, cells: Sequence[DesignCell]) -> int:
        """The budget, or every place once if that is less."""
        return min(self.spec.budget, sum(cell.population for cell in cells))

    def fault_name(self, cell: DesignCell) -> str:
        return self._fault

    @property
    def _fault(self) -> str:
        return " or ".join(self.spec.fault_names)

    def _striking(self, model: Model, supplied: Supplied) -> AbstractContextManager[FaultAtSite]:
        return striking(model, supplied.function_for(self.spec) or parse_fault_model(self._at_site))

    @property
    def _at_site(self) -> str:
        """The built-in fault model that strikes at each site. `ber` draws sites, and flips them."""
        return self.spec.faults.model if parse_fault_model(self.spec.faults.model).has_site else "flip"

    def _selected(self, everything: str) -> str:
        """The selection in words."""
        faults = self.spec.faults
        conditions = (
            *(faults.only, faults.tensors, faults.roles, faults.types),
            _numbered("layer", faults.layers),
            [f"field {field}" for field in faults.fields],
            _numbered("bit", faults.field_bits),
        )
        return ", ".join(" or ".join(names) for names in conditions if names) or everything


def _numbered(noun: str, numbers: Sequence[int]) -> list[str]:
    """Such as `layers 0-5,9`, or nothing."""
    spans: list[list[int]] = []
    for number in sorted(set(numbers)):
        if spans and spans[-1][-1] == number - 1:
            spans[-1].append(number)
        else:
            spans.append([number])
    if not spans:
        return []
    listed = ",".join(f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans)
    return [f"{noun}s {listed}" if len(set(numbers)) > 1 else f"{noun} {listed}"]
