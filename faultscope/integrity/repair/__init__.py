"""Mending a model: from its seal, from an intact copy, or by a guess."""

from faultscope.integrity.repair.records import Repaired

__all__ = ["Repaired"]
