"""Faults as sets of flipped bits: the models that make them, and copies that carry them."""

from faultscope.faults.copy import copy_targets, write_copy
from faultscope.faults.fault import Fault
from faultscope.faults.models import FaultModel, parse_fault_model
from faultscope.faults.running import RunningFault

AnyFault = Fault | RunningFault

__all__ = [
    "AnyFault",
    "Fault",
    "FaultModel",
    "RunningFault",
    "copy_targets",
    "parse_fault_model",
    "write_copy",
]
