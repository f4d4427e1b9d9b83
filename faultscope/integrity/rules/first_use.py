"""Models that llama.cpp loads, and that fail on the first text or the first token."""

import string
from collections.abc import Iterator

from faultscope.integrity.findings import Caution, Finding
from faultscope.integrity.rules.loading import NoGraph
from faultscope.integrity.rules.special_tokens import generates_text
from faultscope.integrity.rules.subject import Subject
from faultscope.layout.container import Model, Tensor
from faultscope.layout.container.chat_template import TEMPLATE_KEY
from faultscope.layout.sources import LocalFile
from faultscope.llamacpp.log import reason_in
from faultscope.llamacpp.process import WorkerDiedError

_WORDS = "the quick brown fox jumps over a lazy dog"
_PLAIN_TEXT = f"{_WORDS},\nand 12 more: caf\u00e9, \u72d0."
# With these, a text holds every byte that UTF-8 uses, apart from control characters and private planes.
_CODE_POINTS = (
    *range(0x80, 0xC0),
    *range(0xC0, 0x800, 0x40),
    0x800,
    *range(0x1000, 0x10000, 0x1000),
    0x1F426,
)
_ANY_TEXT = _PLAIN_TEXT + string.printable[:-2] + "".join(map(chr, _CODE_POINTS))
# These normalize a text by design, and those are not for prose.
_NORMALIZING, _NOT_FOR_PROSE = ("bert", "t5"), ("hybriddna", "whitespace", "test")


class TokenizerAborts(Caution, frozen=True, kw_only=True):
    kind: str = "tokenizer"
    reason: str
    n_bytes_without_token: int
    """Of a SentencePiece vocabulary, which needs a token for each."""


class TextAltered(Caution, frozen=True, kw_only=True):
    kind: str = "tokenizer"
    label: str
    text: str
    result: str


class DecodeAborts(Finding, frozen=True, kw_only=True):
    """llama.cpp aborts on the first token. `tensor` is the first of those whose type may be the cause."""

    kind: str = "aborts"
    reason: str
    type: str | None
    n_suspects: int


def faulty_tokenizer(subject: Subject) -> Iterator[Finding]:
    model, tokenizer = subject.model, subject.tokenizer
    if not tokenizer or (tokenizer.adds_bos and tokenizer.bos is None):
        return
    label = str(model.get("tokenizer.ggml.model"))
    # A chat needs its line breaks, whatever the tokenizer.
    text = _WORDS if label in _NORMALIZING and TEMPLATE_KEY not in model.metadata else _PLAIN_TEXT
    try:
        result, _ = subject.loader.retold(model, [text, _ANY_TEXT])
    except WorkerDiedError as error:
        lacking = {f"<0x{byte:02X}>".encode() for byte in range(256)} - set(subject.vocabulary.texts)
        yield TokenizerAborts(
            reason=str(error), n_bytes_without_token=len(lacking) if label == "llama" else 0
        )
        return
    writes = generates_text(model) or (label in _NORMALIZING and _is_decoder(model))
    if writes and label not in _NOT_FOR_PROSE and result.strip() != text:
        yield TextAltered(label=label, text=text, result=result)


def _is_decoder(model: Model) -> bool:
    return model.causal and "output_norm.weight" in model.by_name


def failed_decode(subject: Subject) -> Iterator[Finding]:
    """Try to compute one token. That reads every weight again, so it takes `strict` or an odd type."""
    model = subject.model
    if not subject.computes or not model.tensors:
        return
    suspects = [tensor for tensor in model.tensors if _has_odd_type(tensor)]
    if not (suspects or subject.strict) or not all(isinstance(file, LocalFile) for file in model.sources):
        return
    try:
        if failure := subject.loader.decode(model):
            yield NoGraph(reason=reason_in(failure))
    except WorkerDiedError as error:
        if error.timed_out or error.killed:
            yield NoGraph(reason=str(error))
            return
        first = next(iter(suspects), None)
        yield DecodeAborts(
            reason=reason_in(str(error)),
            tensor=first.name if first else None,
            type=first.type.name if first else None,
            n_suspects=len(suspects),
        )


def _has_odd_type(tensor: Tensor) -> bool:
    """Whether ggml may lack a kernel for a tensor. It needs most weights other than matrices in F32."""
    if tensor.type.name in ("F64", "I8", "I16", "I32", "I64"):
        return True
    plain_matrix = 1 < tensor.shape[0] < tensor.n_weights and "conv" not in tensor.name
    return tensor.type.name != "F32" and not (plain_matrix and tensor.name.endswith(".weight"))
