"""Where faults are drawn from. A new population is a module here, and a line in `population_of`."""

from faultscope.campaign.design.populations.base import Population
from faultscope.campaign.design.populations.error_rates import ErrorRates
from faultscope.campaign.design.populations.file_bits import FileBits
from faultscope.campaign.design.populations.running import RunningValues
from faultscope.campaign.spec import Spec

__all__ = ["Population", "population_of"]


def population_of(spec: Spec) -> Population:
    if not spec.faults.in_file:
        return RunningValues(spec)
    if spec.faults.error_rates:
        return ErrorRates(spec)
    return FileBits(spec)
