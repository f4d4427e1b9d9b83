"""Sentences for files that llama.cpp refuses, and for seals and references of other files."""

from faultscope.integrity.baselines import ForeignReference
from faultscope.integrity.findings import Finding, Remedies
from faultscope.integrity.rules import loading
from faultscope.integrity.rules.structure import HeaderProblem, HollowAdapter, MissingLayer, NoTensors
from faultscope.report.check.fixes import by_setting, quoted_token, with_keys
from faultscope.report.lists import first_of
from faultscope.report.text import counted, dimensions, quoted_command

_AGAIN = "Download or convert it again."
_REFUSES = "llama.cpp refuses the file:"


def describe_loading(finding: Finding, remedies: Remedies) -> str | None:
    match finding:
        case HeaderProblem(kind="stale_split_keys"):
            return f"{finding.message} {with_keys({'split.count': 0}, remedies)}".strip()
        case HollowAdapter():
            return (
                "The adapter has no tensors, so it has no effect. "
                "Save the trained adapter, and convert it again."
            )
        case NoTensors(severity="warning"):
            return f"The file has no tensors: it is a vocabulary, and no model that can run. {_AGAIN}"
        case NoTensors():
            return f"The file is only a header, with no tensors. {_AGAIN}"
        case MissingLayer():
            return _missing_layer(finding)
        case loading.UnknownName():
            return (
                f"This llama.cpp can't load the file, since it does not know {finding.value!r} as "
                f"{finding.key}. A newer build or a fork may."
            )
        case loading.OtherRuntime():
            layout = "is laid out as Ollama's own are" if finding.has_tokenizer else "has no tokenizer"
            return f"The file {layout}, so it is for another runtime. llama.cpp refuses it: {finding.reason}."
        case loading.NoGraph():
            return f"llama.cpp loads the file, but can't set it up to compute: {finding.reason}."
        case loading.Refused():
            start = "The loader aborts or hangs on the file:" if finding.died else _REFUSES
            return f"{start} {finding.reason}. {by_setting(finding.fix, remedies) if finding.fix else _AGAIN}"
        case loading.WrongArchitecture():
            declared = "is missing" if finding.architecture is None else f"is {finding.architecture!r}"
            return (
                f"{_REFUSES} general.architecture {declared}, but the keys are those of "
                f"{finding.key_prefix!r}, such as {finding.key_prefix}.block_count. {_AGAIN}"
            )
        case loading.MissingKey():
            return f"{_REFUSES} the key {finding.key} is missing.{_similar(finding.similar)} {_AGAIN}"
        case loading.MissingTensor():
            return f"{_REFUSES} the tensor {finding.tensor} is missing.{_similar(finding.similar)} {_AGAIN}"
        case loading.EmptyTensors():
            return (
                f"No runtime can use the file, for {counted(finding.n_empty, 'tensor')} without any values: "
                f"{first_of(finding.names, finding.n_empty)}. The checkpoint may have been saved before "
                "its shards were gathered. Save it whole, and convert it again."
            )
        case loading.StrayTensors():
            found = f"the model has no use for {counted(finding.n_stray, 'tensor')}"
            fix = by_setting(finding.fix, remedies) if finding.fix else "Convert it again without them."
            return f"{_REFUSES} {found}: {first_of(finding.names, finding.n_stray)}. {fix}"
        case loading.VocabularyMismatch():
            return _vocabulary_mismatch(finding)
        case loading.ShapeMismatch():
            return _shape_mismatch(finding, remedies)
        case loading.DuplicateToken(tokens=(first, second)):
            return f"llama.cpp aborts on the file: {quoted_token(first)} is also token {second.id}. {_AGAIN}"
        case ForeignReference():
            return _foreign_reference(finding, remedies)
    return None


def _similar(name: str | None) -> str:
    return f" It has {name}, which may be that name damaged." if name else ""


def _missing_layer(finding: MissingLayer) -> str:
    named = first_of([f"blk.{layer}" for layer in finding.layers], finding.n_missing)
    found = f"{finding.key} declares {finding.n_declared:,} layers, but the tensors of {named} are missing."
    if 0 < finding.layers[0] == finding.n_declared - finding.n_missing:
        found += (
            f" If the count takes in draft layers that were left out, it should be {finding.layers[0]:,}."
        )
    return f"{found} {_AGAIN}"


def _vocabulary_mismatch(finding: loading.VocabularyMismatch) -> str:
    found = (
        f"{_REFUSES} tokenizer.ggml.tokens lists {finding.n_tokens} tokens, but {finding.tensor} has room "
        f"for {finding.n_rows}."
    )
    if not finding.without_row:
        return f"{found} Convert it again, with the vocabulary padded to {finding.n_rows} tokens."
    tokens = first_of(
        [quoted_token(token) for token in finding.without_row], finding.n_tokens - finding.n_rows
    )
    return (
        f"{found} There is none for {tokens}. "
        "Resize the embeddings or drop the added tokens, and convert it again."
    )


def _shape_mismatch(finding: loading.ShapeMismatch, remedies: Remedies) -> str:
    stored = [f"no {key}" if value is None else f"{key} = {value}" for key, value in finding.stored.items()]
    found = (
        f"{_REFUSES} {finding.tensor} is {dimensions(finding.shape)}, but it should be "
        f"{dimensions(finding.expected)} with {' and '.join(stored) or 'these keys'}."
    )
    if not finding.fix:
        return f"{found} {_AGAIN}"
    return f"{found} {by_setting(finding.fix, remedies)}"


def _foreign_reference(finding: ForeignReference, remedies: Remedies) -> str:
    found = f"The reference {finding.reference} is another model, or another build of this one"
    if finding.label and finding.reference_label and finding.label != finding.reference_label:
        found += f" ({finding.reference_label} against {finding.label})"
    command = quoted_command("faultscope", "diff", remedies.model or str(finding.model), finding.reference)
    return f"{found}, so it shows nothing about damage. See how they differ with {command}."
