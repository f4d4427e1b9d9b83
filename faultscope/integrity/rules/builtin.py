"""The rules that `check` runs, in the order in which it reports.

A rule is a function from a `Subject` to findings. To add one, write its file and name it in a table here.
A finding that `report` has no sentence for is told by its docstring and its facts.
"""

import contextlib

from faultscope.integrity.findings import Finding, damage_among
from faultscope.integrity.rules import (
    attachments,
    chat,
    experts,
    first_use,
    loading,
    projector,
    scan,
    special_tokens,
    structure,
)
from faultscope.integrity.rules.subject import Rule, Subject, apply_rules
from faultscope.layout.container import Model
from faultscope.llamacpp.loader import Loader

# These read only the header, and may find damage.
STRUCTURE_RULES: tuple[Rule, ...] = (
    structure.header_problems,
    structure.no_tensors,
    structure.missing_layers,
)
# So does this, but it needs a worker and a header that llama.cpp can open as a file.
LOADER_RULES: tuple[Rule, ...] = (loading.refusal,)
# These read only the header, and only warn.
SETTING_RULES: tuple[Rule, ...] = (
    special_tokens.missing_pretokenizer,
    special_tokens.misplaced_ids,
    special_tokens.wrong_flags,
    first_use.faulty_tokenizer,
    chat.broken_templates,
    chat.misspelt_markers,
    chat.endless_turn,
    chat.unopened_turn,
    attachments.refused_adapter,
    attachments.refused_directions,
    attachments.refused_draft_layers,
    projector.refused_projector,
)
HEADER_RULES = (*STRUCTURE_RULES, *LOADER_RULES, *SETTING_RULES)
# This reads every weight once, in file order.
SCAN_RULES: tuple[Rule, ...] = (scan.scan_weights,)
# These read some of the weights, or have llama.cpp read them.
ROW_RULES: tuple[Rule, ...] = (
    chat.untrained_markers,
    experts.unfilled_experts,
    attachments.idle_adapter,
    first_use.failed_decode,
)


def find_damage(model: Model, loader: Loader | None = None) -> list[Finding]:
    """What `check` finds in a model by itself, without warnings. llama.cpp is asked only with a `loader`."""
    subject = Subject(model, loader or Loader())
    with subject.asking_meanwhile() if loader else contextlib.nullcontext():
        in_weights = apply_rules(SCAN_RULES, subject)
    in_header = apply_rules([*STRUCTURE_RULES, *(LOADER_RULES if loader else ())], subject)
    return damage_among([*in_header, *in_weights])
