"""The causes that differing metadata keys amount to."""

from collections.abc import Iterator

from faultscope.compare.causes.records import (
    MetadataDiffers,
    Reason,
    TemplatesDiffer,
    TokenizersDiffer,
    VersionsDiffer,
)
from faultscope.compare.metadata import IMATRIX_KEYS, LABEL_KEYS
from faultscope.compare.records import KeyChange
from faultscope.container import Model


def key_causes(a: Model, b: Model, changes: list[KeyChange], others: list[Reason]) -> Iterator[Reason]:
    """A key that only records one of the `others` is no cause of its own."""
    kinds = {reason.kind for reason in others}
    recording: list[str] = []
    if "imatrix" in kinds:
        recording.append(IMATRIX_KEYS)
    if "type_mix" in kinds:
        recording += LABEL_KEYS
    own = [change for change in changes if not change.key.startswith(tuple(recording))]
    for record in (TokenizersDiffer, TemplatesDiffer, MetadataDiffers):
        if keys := [change.key for change in own if change.kind == record.kind]:
            yield record(keys)
    versions = a.shards[0].version, b.shards[0].version
    if versions[0] != versions[1]:
        yield VersionsDiffer(versions)
