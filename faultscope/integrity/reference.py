"""A model against an intact copy: every bit that differs, unless the copy is of another model."""

from collections.abc import Sequence

from faultscope.base.errors import FormatError, InputError
from faultscope.integrity.differences import Compared, Differences, wrong_lengths
from faultscope.integrity.findings import Finding
from faultscope.integrity.ruling.judge import Judge
from faultscope.integrity.ruling.records import Ruling
from faultscope.integrity.ruling.standing import reference_baseline
from faultscope.integrity.seal.file import Seal
from faultscope.layout.container import Model, load_model
from faultscope.layout.container.model import sha256_of
from faultscope.layout.container.overlay import byte_diff, same_bytes
from faultscope.layout.container.shards import view_as
from faultscope.layout.sources import Source

# Damage that leaves a header readable changes few of its entries.
_FOREIGN_SHARE = 1 / 4


class ForeignReference(Finding, frozen=True, kw_only=True):
    kind: str = "foreign_reference"
    reference: str
    label: str | None
    reference_label: str | None


def is_other_model(model: Model, reference: Model) -> bool:
    """Whether the headers show another model, quantization or edition, rather than a damaged copy."""
    ours, theirs = ({(t.name, t.type, t.shape) for t in each.tensors} for each in (model, reference))
    mostly_other = len(ours - theirs) > _FOREIGN_SHARE * len(ours)
    if model.n_bytes == reference.n_bytes:
        return mostly_other and not model.problems
    same_layout = ours == theirs and model.shards[0].table_end == reference.shards[0].table_end
    return mostly_other or not (same_layout or model.problems)


def against_reference(
    source: Source, reference: Model, judge: Judge, given: Sequence[str], seal: Seal | None
) -> Compared:
    """`given` and `seal` are the model's digests and its seal, which may vouch for either side."""
    sizes = tuple(shard.source.n_bytes for shard in reference.shards)
    try:
        model = load_model(source)
    except FormatError:
        # A file of another size that isn't a GGUF is better named for what it is than compared.
        if source.n_bytes not in sizes:
            raise
        model = None
    if model and len(model.shards) > len(sizes) == 1 and not model.problems:
        raise InputError(
            f"The reference {reference.name} is one file and {source.name} is a set of "
            f"{len(model.shards):,} shards, so their bytes can't match. Use `faultscope diff`."
        )
    view = view_as(source, sizes, f"The reference {reference.name}")
    if model and is_other_model(model, reference):
        return _foreign(model, reference, Ruling(cause="other_model"))
    findings = list(wrong_lengths(view, "reference"))
    if not findings and same_bytes(view, 0, reference, 0, reference.n_bytes):
        return Compared([])

    def digests() -> list[str]:
        return [sha256_of(file) for file in reference.sources]

    ruling = judge.rule(view, reference_baseline(view, reference, reference, digests, given, seal))
    if ruling.cause == "other_model":
        return _foreign(model, reference, ruling)
    differences = Differences(reference, "reference")
    for file in view.files:
        stored_end = file.start + min(file.n_bytes, file.n_bytes_stored)
        for changes in byte_diff(view, reference, file.start, stored_end):
            findings += differences.of_changes(changes)
    return Compared(findings, ruling)


def _foreign(model: Model | None, reference: Model, ruling: Ruling) -> Compared:
    label, reference_label = (each.label.name if each and each.label else None for each in (model, reference))
    finding = ForeignReference(reference=reference.name, label=label, reference_label=reference_label)
    return Compared([finding], ruling)
