"""Tokenizer settings with which a model loads, and then reads its prompts wrongly or never stops."""

import re
from collections.abc import Iterator

from faultscope.integrity.findings import Caution, Finding
from faultscope.integrity.rules.subject import Subject
from faultscope.layout.container import Model
from faultscope.layout.container.vocabulary import ADD_BOS_KEY, Token, TokenType

_BOS_KEY, _EOS_KEY = "tokenizer.ggml.bos_token_id", "tokenizer.ggml.eos_token_id"
_BOUNDARY_KEYS = (_BOS_KEY, _EOS_KEY, "tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id")
# Older converters typed every token as normal, so one that is written in brackets gets the benefit of doubt.
_BRACKETED = re.compile(r"\W?[<\[〈].+[>\]〉\[]")
# These collapse without a first token. For any other model only a run can tell.
_NEEDS_BOS = "gemma"


class MissingPretokenizer(Caution, frozen=True, kw_only=True):
    kind: str = "missing_pretokenizer"


class IdOutOfRange(Caution, frozen=True, kw_only=True):
    kind: str = "special_id"
    key: str
    token_id: int
    n_tokens: int


class IdOnText(Caution, frozen=True, kw_only=True):
    kind: str = "special_id"
    key: str
    token: Token
    by_default: bool
    """Whether the key is absent, and the id is llama.cpp's default."""


class BosNotAdded(Caution, frozen=True, kw_only=True):
    kind: str = "bos_flag"
    architecture: str
    token: Token
    declared: bool
    """Whether the file has the flag at all."""


class BosUndefined(Caution, frozen=True, kw_only=True):
    kind: str = "bos_flag"


class EosAdded(Caution, frozen=True, kw_only=True):
    kind: str = "eos_flag"
    token: Token | None


def missing_pretokenizer(subject: Subject) -> Iterator[Finding]:
    if subject.answer and subject.answer.log.lacks_pretokenizer:
        yield MissingPretokenizer()


def misplaced_ids(subject: Subject) -> Iterator[Finding]:
    vocabulary, tokenizer = subject.vocabulary, subject.tokenizer
    if not vocabulary.texts:
        return
    declared = vocabulary.special_tokens()
    for key, token in declared.items():
        if token.text is None:
            yield IdOutOfRange(key=key, token_id=token.id, n_tokens=len(vocabulary))
    # RWKV's models do end a turn with a blank line.
    if not generates_text(subject.model) or subject.model.get("tokenizer.ggml.model") == "rwkv":
        return
    in_use: dict[str, Token] = {}
    if tokenizer and tokenizer.adds_bos and tokenizer.bos is not None:
        in_use[_BOS_KEY] = vocabulary.token(tokenizer.bos)
    if tokenizer and tokenizer.eos is not None:
        in_use[_EOS_KEY] = vocabulary.token(tokenizer.eos)
    for key, token in (in_use | declared).items():
        if key in _BOUNDARY_KEYS and _is_ordinary_text(subject, token):
            yield IdOnText(key=key, token=token, by_default=key not in declared)


def _is_ordinary_text(subject: Subject, token: Token) -> bool:
    if token.text is None:
        return False
    token_type = subject.vocabulary.type_of(token.id)
    if token_type is TokenType.BYTE:
        # A model of bytes has nothing else to use, and takes control characters.
        return not re.fullmatch(r"<0x0[0-8]>", token.text)
    return token_type is TokenType.NORMAL and not _BRACKETED.fullmatch(token.text)


def wrong_flags(subject: Subject) -> Iterator[Finding]:
    model, tokenizer, token = subject.model, subject.tokenizer, subject.vocabulary.token
    if not tokenizer or not generates_text(model):
        return
    if tokenizer.adds_bos and tokenizer.bos is None:
        yield BosUndefined()
    if not tokenizer.adds_bos and tokenizer.bos is not None and _NEEDS_BOS in str(model.architecture):
        declared = ADD_BOS_KEY in model.metadata
        yield BosNotAdded(architecture=str(model.architecture), token=token(tokenizer.bos), declared=declared)
    if tokenizer.adds_eos:
        yield EosAdded(token=None if tokenizer.eos is None else token(tokenizer.eos))


def generates_text(model: Model) -> bool:
    """Whether a model writes text. Encoders and embedders don't, and are meant to get an end token."""
    return (
        model.get("tokenizer.ggml.model") not in ("bert", "t5")
        and model.causal
        and not model.hyperparameter("pooling_type")
        and not re.search(r"embed|rerank", str(model.get("general.name")), re.IGNORECASE)
    )
