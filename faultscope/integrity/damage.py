"""What the rules find in a model by itself, for the commands that need a part of `check`."""

import contextlib

from faultscope.integrity.findings import Finding
from faultscope.integrity.rules import builtin
from faultscope.integrity.rules.subject import Subject, apply_rules
from faultscope.layout.container import Model
from faultscope.llamacpp.loader import Loader


def find_damage(model: Model, loader: Loader | None = None) -> list[Finding]:
    """What `check` finds in a model by itself, without warnings. llama.cpp is asked only with a `loader`."""
    subject = Subject(model, loader or Loader())
    with subject.asking_meanwhile() if loader else contextlib.nullcontext():
        in_weights = apply_rules(builtin.SCAN_RULES, subject)
    in_header = apply_rules([*builtin.STRUCTURE_RULES, *(builtin.LOADER_RULES if loader else ())], subject)
    return [finding for finding in (*in_header, *in_weights) if finding.severity == "damage"]
