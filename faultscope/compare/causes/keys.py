"""The causes that differing metadata keys amount to."""

from collections.abc import Iterator

from faultscope.compare.causes.records import (
    MetadataDiffers,
    TemplatesDiffer,
    TokenizersDiffer,
    VersionsDiffer,
)
from faultscope.compare.metadata import IMATRIX_KEYS, LABEL_KEYS
from faultscope.compare.records import KeyChange, Reason
from faultscope.layout.container import Model

# With those under the architecture's name, these are the keys from which llama.cpp builds its graph.
_COMPUTING_KEYS = (
    "general.architecture",
    "general.tensor_extra.",
    "adapter.type",
    "adapter.lora.alpha",
    "adapter.alora.",
    "clip.",
    "diffusion.",
    "lilicorr.",
    "prism.",
    "xielu.",
)


def key_causes(a: Model, b: Model, changes: list[KeyChange], others: list[Reason]) -> Iterator[Reason]:
    """A key that only records one of the `others` is no cause of its own."""
    kinds = {reason.kind for reason in others}
    recording: list[str] = []
    if "imatrix" in kinds:
        recording.append(IMATRIX_KEYS)
    if "type_mix" in kinds:
        recording += LABEL_KEYS
    own = [change for change in changes if not change.key.startswith(tuple(recording))]
    for record in (TokenizersDiffer, TemplatesDiffer):
        if keys := [change.key for change in own if change.kind == record.kind]:
            yield record(keys)
    if rest := [change for change in own if change.kind == "metadata"]:
        computing = [change.key for change in rest if _changes_computation(change, a, b)]
        yield MetadataDiffers([change.key for change in rest], computing)
    versions = a.shards[0].version, b.shards[0].version
    if versions[0] != versions[1]:
        yield VersionsDiffer(versions)


def _changes_computation(change: KeyChange, a: Model, b: Model) -> bool:
    """A key that only spells out what llama.cpp assumes anyway changes nothing."""
    if not change.key.startswith((*_COMPUTING_KEYS, f"{a.architecture}.", f"{b.architecture}.")):
        return False
    value = change.b if change.a is None else change.a
    try:
        return change.assumed is None or float(change.assumed) != value
    except ValueError:
        return change.assumed != value
