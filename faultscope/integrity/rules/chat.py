"""Whether the chat template, the vocabulary and the weights agree on how a turn starts and ends.

A short conversation is rendered, and llama.cpp tokenizes what stands between its messages. A *marker* is a
special token there, or text that is written like one.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from faultscope.integrity.findings import Caution, Finding
from faultscope.integrity.rules.subject import Subject
from faultscope.integrity.rules.tiles import read_rows
from faultscope.layout.container import Model, Tensor
from faultscope.layout.container.chat_template import FOLLOW_UP, QUESTION, REPLY, TEMPLATE_KEY
from faultscope.layout.container.model import EMBEDDING, HEAD
from faultscope.layout.container.vocabulary import Token, TokenType

_MAX_GLUE_CHARACTERS = 2048
_BAR = "[|\uff5c]"
_BRACKETED = re.compile(r"<[^<>\s]{2,60}>|\[/?[A-Z_]{2,40}\]|\[\|\w{2,40}\|\]")
# Nobody writes these but for a token. `[INST]` and `<think>` are plain text to many models.
_MEANT_AS_TOKEN = re.compile(rf"<{_BAR}.+>|<.+{_BAR}>|<\w+_of_\w+>|</s>")
# Zephyr, and the many models that took its template, were trained on these as plain text.
_ROLE_NAME = re.compile(
    r"<\|(system|user|assistant|human|bot|model|prompt|prompter|answer)\|>", re.IGNORECASE
)
_REPLYING_ROLE = re.compile(r"assistant|model|bot|gpt|response|answer", re.IGNORECASE)
# An Inkling's reply is several messages, and it opens each of them itself.
_OPENED_BY_MODEL = "<|message_model|>"
# A model writes these itself, at the start of its reply.
_THOUGHTS = re.compile(r"[<\[][^<>\[\]]*(think|thought|reason)[^<>\[\]]*[>\]]", re.IGNORECASE)
# These have no closing marker, and end a reply by writing the next turn's `<|user|>`.
_STOPS_AT_NEXT_ROLE = "glm"
_SPECIAL_TYPES = (TokenType.CONTROL, TokenType.USER_DEFINED)
# Rows that got no gradient decay towards zero. Those that only fine-tuning trained are far above this share.
_UNTRAINED_SHARE = 1e-4
_N_TYPICAL_ROWS, _N_NEIGHBOURS = 16, 8
_TOKEN_TABLES = (EMBEDDING, HEAD)


class BrokenTemplate(Caution, frozen=True, kw_only=True):
    kind: str = "template"
    key: str
    parsed: bool
    error: str


class MuteTemplate(Caution, frozen=True, kw_only=True):
    """A template that renders, but leaves the user's message out."""

    kind: str = "template"


class TurnUnopened(Caution, frozen=True, kw_only=True):
    kind: str = "no_opening"
    opening: str
    """What stands between the question and a reply in a longer conversation."""


class NoStop(Caution, frozen=True, kw_only=True):
    kind: str = "no_stop"
    token: Token
    eos: Token | None


class MarkerAsText(Caution, frozen=True, kw_only=True):
    kind: str = "marker_as_text"
    token: Token
    token_type: str


class MarkerAbsent(Caution, frozen=True, kw_only=True):
    kind: str = "marker_absent"
    marker: str


class MarkersUntrained(Caution, frozen=True, kw_only=True):
    kind: str = "marker_untrained"
    tokens: tuple[Token, ...]
    zero: bool
    """Whether their rows are zero. If not, they equal each other or those of unused tokens."""


def broken_templates(subject: Subject) -> Iterator[Finding]:
    for key, rendered in subject.chats.items():
        # A named template, such as that for tools, needs more than a plain conversation to render.
        if rendered.error and (key == TEMPLATE_KEY or not rendered.parsed):
            yield BrokenTemplate(key=key, parsed=rendered.parsed, error=rendered.error)
        elif key == TEMPLATE_KEY and rendered.asked is not None and QUESTION not in rendered.asked:
            yield MuteTemplate()


def unopened_turn(subject: Subject) -> Iterator[Finding]:
    """Find a template that never opens the reply.

    A template may ignore `add_generation_prompt` if the end of the user's turn also opens the reply.
    """
    chat = subject.chats.get(TEMPLATE_KEY)
    if not chat or not chat.asked or REPLY not in (chat.continued or ""):
        return
    opening = _between(chat.continued, QUESTION, REPLY)
    full, written, unasked = (
        "".join(text.split())
        for text in (opening, _between(chat.asked, QUESTION, None), _between(chat.unprompted, QUESTION, None))
    )
    if not unasked.startswith(written) or _REPLYING_ROLE.search(written) or _OPENED_BY_MODEL in full:
        return
    cut_short = full.startswith(written) and _THOUGHTS.sub("", full.removeprefix(written))
    if cut_short or _REPLYING_ROLE.search(full):
        yield TurnUnopened(opening=opening)


def misspelt_markers(subject: Subject) -> Iterator[Finding]:
    glue = _glue(subject)
    spelt = {piece.token_id for piece in subject.tokenize(glue)}
    if not spelt:
        return
    for marker in dict.fromkeys(_BRACKETED.findall(glue)):
        token = subject.vocabulary.find(marker)
        if token and token.id not in spelt and len(subject.tokenize(marker)) > 1:
            yield MarkerAsText(token=token, token_type=subject.vocabulary.type_of(token.id).name)
        elif not token and _MEANT_AS_TOKEN.fullmatch(marker) and not _ROLE_NAME.fullmatch(marker):
            yield MarkerAbsent(marker=marker)


def endless_turn(subject: Subject) -> Iterator[Finding]:
    chat, answer, tokenizer = subject.chats.get(TEMPLATE_KEY), subject.answer, subject.tokenizer
    if not chat or not answer or not tokenizer:
        return
    last, earlier = _between(chat.replied, REPLY, None), _between(chat.continued, REPLY, FOLLOW_UP)
    # An EOS that follows only the last reply is not enough: the model has learned to go on after the others.
    closed_alike = _markers(subject, last)[:1] == _markers(subject, earlier)[:1] != []
    endings = [earlier] if closed_alike else [last, earlier]
    if any(piece.ends_generation for ending in endings for piece in subject.tokenize(ending)):
        return
    closer = _closer(subject, _markers(subject, last), _markers(subject, earlier))
    if not closer or closer.id == tokenizer.eos:
        return
    # Where a turn has several messages, llama.cpp knows that the end of one is not the end of the turn.
    if closer.text not in answer.log.not_ending:
        yield NoStop(
            token=closer, eos=None if tokenizer.eos is None else subject.vocabulary.token(tokenizer.eos)
        )


def _closer(subject: Subject, after_last: list[Token], after_earlier: list[Token]) -> Token | None:
    """The marker with which the model learned to end a reply, from those that follow one in either place.

    A marker that merely opens the next turn is none: such templates leave it to the model to write its EOS.
    """
    chat = subject.chats[TEMPLATE_KEY]
    bos = subject.tokenizer.bos if subject.tokenizer else None
    opening = _markers(
        subject, (chat.replied or chat.continued or "").partition(QUESTION)[0][:_MAX_GLUE_CHARACTERS]
    )
    opener = next((marker for marker in opening if marker.id != bos), None)
    after_question = _markers(subject, _between(chat.asked, QUESTION, None))

    def closing(markers: list[Token]) -> list[Token]:
        return list(itertools.takewhile(lambda marker: marker != opener and marker.id != bos, markers))

    pairs = zip(closing(after_last), closing(after_earlier), strict=False)
    if shared := [ours for ours, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)]:
        return shared[-1]
    if _STOPS_AT_NEXT_ROLE in str(subject.model.architecture) and after_earlier:
        return after_earlier[0]
    if after_last:
        # The last reply has a closer of its own, unless this only prompts for another reply.
        own = [marker for marker in closing(after_last) if marker not in after_question[1:]]
        return own[-1] if own and after_last != after_question else None
    # The last reply is left open. An opener also stands before the first question, and never right after it.
    first = next(iter(closing(after_earlier)), None)
    return first if first not in opening or [first] == after_question[:1] else None


def untrained_markers(subject: Subject) -> Iterator[Finding]:
    vocabulary = subject.vocabulary
    ids = dict.fromkeys(piece.token_id for piece in subject.tokenize(_glue(subject)))
    markers = [
        vocabulary.token(token_id) for token_id in ids if vocabulary.type_of(token_id) in _SPECIAL_TYPES
    ]
    for tensor in (subject.model.by_name.get(name) for name in _TOKEN_TABLES):
        if not tensor or not markers:
            continue
        rows = read_rows(subject.model, tensor, [token.id for token in markers])
        if rows is None:
            continue
        floor = _UNTRAINED_SHARE * _typical_size(subject.model, tensor)
        zero: list[Token] = []
        alike: dict[bytes, list[Token]] = defaultdict(list)
        for token, row in zip(markers, rows, strict=True):
            (zero if np.abs(row).max() <= floor else alike[row.tobytes()]).append(token)
        if zero:
            yield MarkersUntrained(tensor=tensor.name, tokens=tuple(zero), zero=True)
        for tokens in alike.values():
            if len(tokens) > 1 or _is_like_spare_tokens(subject.model, tensor, tokens[0]):
                yield MarkersUntrained(tensor=tensor.name, tokens=tuple(tokens), zero=False)


def _typical_size(model: Model, table: Tensor) -> float:
    rows = read_rows(model, table, range(0, table.n_rows, -(-table.n_rows // _N_TYPICAL_ROWS)))
    return (
        0.0 if rows is None else float(np.median(np.abs(np.nan_to_num(rows, posinf=0, neginf=0)).max(axis=1)))
    )


def _is_like_spare_tokens(model: Model, table: Tensor, token: Token) -> bool:
    """Whether a token's row is like those of unused tokens.

    Added tokens often all start as the mean row. A single twin may be a copy made on purpose.

    In the head, a marker that is only ever read stays like the spare tokens in a sound model too.
    """
    if table.name != EMBEDDING:
        return False
    around = range(max(token.id - _N_NEIGHBOURS, 0), min(token.id + _N_NEIGHBOURS + 1, table.n_rows))
    rows = read_rows(model, table, around)
    return rows is not None and (rows == rows[around.index(token.id)]).all(axis=1).sum() > 2


def _between(text: str | None, first: str, second: str | None) -> str:
    """What a template wrote after one message, up to the next or to the end."""
    after = (text or "").partition(first)[2]
    return (after.partition(second)[0] if second else after)[:_MAX_GLUE_CHARACTERS]


def _glue(subject: Subject) -> str:
    """All that stands between messages. What precedes the first may be a system prompt, of any text."""
    chat = subject.chats.get(TEMPLATE_KEY)
    if not chat:
        return ""
    spans = [(chat.asked, QUESTION, None), (chat.replied, REPLY, None), (chat.continued, REPLY, FOLLOW_UP)]
    return "\n".join(_between(*span) for span in spans).strip()


def _markers(subject: Subject, text: str) -> list[Token]:
    """Those in brackets count even if their type makes llama.cpp spell them in pieces."""
    vocabulary, markers = subject.vocabulary, []
    for part in filter(str.strip, re.split(f"({_BRACKETED.pattern})", text)):
        if _BRACKETED.fullmatch(part) and (token := vocabulary.find(part)):
            markers.append(token)
        else:
            ids = (piece.token_id for piece in subject.tokenize(part))
            markers += [
                vocabulary.token(each) for each in ids if vocabulary.type_of(each) is TokenType.CONTROL
            ]
    return markers
