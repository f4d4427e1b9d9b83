"""Mending a model: from its seal, from a sound copy, or by a guess."""

from faultscope.integrity.repair.records import Repaired

__all__ = ["Repaired"]
