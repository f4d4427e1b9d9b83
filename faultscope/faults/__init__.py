"""The injector: interventions, the fault models that make them, and copies that carry them."""

from faultscope.faults.copy import copy_targets, write_copy
from faultscope.faults.fault import NO_FAULT, Fault
from faultscope.faults.models import FaultModel, parse_fault_model
from faultscope.faults.running import RunningFault

Intervention = Fault | RunningFault
"""What one trial does to a model. The engine asks every kind the same things:

- `in_file`, the bits that are wrong from the load on;
- `flipped`, those or the bits of the file that come and go;
- `upsets`, what strikes while it runs. Each has a place, a first `step`, and what it does to the bits there;
- `window` and `item`, the one sequence that is struck. None stands for all of them;
- `running`, the form in which the upsets are stored, if there are any.
"""

__all__ = [
    "NO_FAULT",
    "Fault",
    "FaultModel",
    "Intervention",
    "RunningFault",
    "copy_targets",
    "parse_fault_model",
    "write_copy",
]
