"""Which metadata keys differ, and in what: values, items of arrays, tokens and lines of templates."""

import contextlib
import difflib
import re
from collections.abc import Mapping
from typing import Any, Literal, get_args

import msgspec

from faultscope.base.errors import EngineError
from faultscope.compare.records import ArrayChange, CauseKind, ItemChange, KeyChange, Scalar
from faultscope.layout.container import Array, Entry, Model, Value, read_array
from faultscope.layout.container.overlay import same_bytes
from faultscope.layout.container.vocabulary import (
    ADD_BOS_KEY,
    ADD_EOS_KEY,
    TOKEN_TYPES_KEY,
    TokenType,
    Vocabulary,
)
from faultscope.llamacpp.loader import Answer, Loader
from faultscope.llamacpp.log import logged_keys

IMATRIX_KEYS = "quantize.imatrix."
LABEL_KEYS = ("general.file_type", "general.quantization_version")

# Past these, a change is still reported, but not taken apart. Vocabularies have up to 0.6 million merges.
MAX_ARRAY_BYTES = 16 << 20
MAX_ARRAY_ITEMS = 1 << 20
MAX_TEXT_LINES = 5000
MAX_LISTED_ITEMS = 512

_ONE_FOR_EACH_TOKEN = (TOKEN_TYPES_KEY, "tokenizer.ggml.scores")
_TYPE_NAMES = {token_type.value: token_type.name for token_type in TokenType}
_AFTER_TAG = re.compile(r"(?<=%\})(?!\n)")


def key_changes(a: Model, b: Model, lone_edits: Mapping[str, int]) -> list[KeyChange]:
    """The keys that differ, tokenizer and template first. `lone_edits` has a key's one differing bit."""
    changes = []
    vocabularies = Vocabulary(a), Vocabulary(b)
    for key in a.metadata | b.metadata:
        ours, theirs = a.metadata.get(key), b.metadata.get(key)
        if ours and theirs and _same(a, ours, b, theirs):
            continue
        change: Literal["only_a", "only_b", "changed"] = "only_a" if ours else "only_b"
        stored_as = array = None
        if ours and theirs:
            change = "changed"
            if ours.value_type != theirs.value_type:
                stored_as = ours.value_type.name, theirs.value_type.name
            elif listable(ours) and listable(theirs):
                array = _array_change(key, read_array(a, ours), read_array(b, theirs), vocabularies)
        kind = _kind(key)
        changes.append(
            KeyChange(
                key=key,
                kind=kind,
                change=change,
                a=shown(ours.value) if ours else None,
                b=shown(theirs.value) if theirs else None,
                text_diff=_text_diff(a.get(key), b.get(key)) if kind == "chat_template" else [],
                stored_as=stored_as,
                array=array,
                token_a=_token_named(ours, vocabularies[0]),
                token_b=_token_named(theirs, vocabularies[1]),
                bit=lone_edits.get(key),
            )
        )
    return sorted(changes, key=lambda change: get_args(CauseKind).index(change.kind))


def shown(value: Value) -> Scalar:
    return f"[{value.count:,} x {value.item_type.name}]" if isinstance(value, Array) else value


def _kind(key: str) -> CauseKind:
    if key.startswith("tokenizer."):
        return "chat_template" if key.startswith("tokenizer.chat_template") else "tokenizer"
    return "order_or_alignment" if key.startswith("split.") or key == "general.alignment" else "metadata"


def _same(a: Model, ours: Entry, b: Model, theirs: Entry) -> bool:
    n_bytes = ours.end - ours.value_start
    if ours.value_type != theirs.value_type or n_bytes != theirs.end - theirs.value_start:
        return False
    if a.big_endian == b.big_endian:
        return same_bytes(a, ours.value_start, b, theirs.value_start, n_bytes)
    return ours.value == theirs.value and (not listable(ours) or read_array(a, ours) == read_array(b, theirs))


def listable(entry: Entry) -> bool:
    small = entry.end - entry.start <= MAX_ARRAY_BYTES
    return small and isinstance(entry.value, Array) and entry.value.count <= MAX_ARRAY_ITEMS


def _token_named(entry: Entry | None, vocabulary: Vocabulary) -> str | None:
    if entry and entry.key.endswith("_token_id") and isinstance(entry.value, int):
        return vocabulary.token(entry.value).text
    return None


def _array_change(
    key: str, ours: list[Any], theirs: list[Any], vocabularies: tuple[Vocabulary, Vocabulary]
) -> ArrayChange:
    # A NaN is unequal to itself, but prints the same.
    pairs = enumerate(zip(ours, theirs, strict=False))
    differing = [index for index, (x, y) in pairs if x != y and repr(x) != repr(y)]
    shorter, longer = sorted((len(ours), len(theirs)))
    places = [*differing, *range(shorter, longer)]
    if len(places) > 1 and all(isinstance(side[0], bytes) for side in (ours, theirs) if side):
        places = _new_texts_first(places, ours, theirs)

    def item(side: list[Any], index: int) -> Scalar | None:
        if index >= len(side):
            return None
        value: Scalar | bytes | list[Any] = side[index]
        if isinstance(value, bytes):
            return value.decode(errors="backslashreplace")
        if isinstance(value, list):
            return repr(value)[:200]
        return _TYPE_NAMES.get(value, value) if key == TOKEN_TYPES_KEY and isinstance(value, int) else value

    def token(index: int) -> str | None:
        if key not in _ONE_FOR_EACH_TOKEN:
            return None
        return vocabularies[0 if index < len(ours) else 1].token(index).text

    items = [ItemChange(i, item(ours, i), item(theirs, i), token(i)) for i in places[:MAX_LISTED_ITEMS]]
    return ArrayChange(len(ours), len(theirs), len(differing), items)


def _new_texts_first(places: list[int], ours: list[bytes], theirs: list[bytes]) -> list[int]:
    """One token that is inserted moves all those after it, which would bury it."""
    in_a, in_b = ({side[i] for i in places if i < len(side)} for side in (ours, theirs))
    in_both = in_a & in_b
    return sorted(places, key=lambda i: all(side[i] in in_both for side in (ours, theirs) if i < len(side)))


def _text_diff(ours: Value | None, theirs: Value | None) -> list[str]:
    """A unified diff of two templates. Many are one long line, so a line also ends after each statement."""
    texts = [value if isinstance(value, str) else "" for value in (ours, theirs)]
    if max(map(len, texts)) > MAX_ARRAY_BYTES:
        return []
    left, right = (_AFTER_TAG.sub("\n", text).split("\n") if text else [] for text in texts)
    if max(len(left), len(right)) > MAX_TEXT_LINES:
        return []
    return list(difflib.unified_diff(left, right, "A", "B", n=2, lineterm=""))


def with_assumptions(a: Model, b: Model, changes: list[KeyChange]) -> list[KeyChange]:
    """The changes with `assumed` filled in: what llama.cpp takes for a key that a file lacks.

    That depends on the architecture, so llama.cpp is asked, but only if it may have something to tell.
    """
    assumed: dict[str, str] = {}
    with Loader() as loader:
        for model, other_has_it in ((a, "only_b"), (b, "only_a")):
            askable = {*logged_keys(model.architecture), ADD_BOS_KEY, ADD_EOS_KEY}
            absent = [c.key for c in changes if c.change == other_has_it and c.key in askable]
            if absent and not model.problems:
                with contextlib.suppress(EngineError):
                    values = _settled_values(model, loader.ask(model))
                    assumed |= {key: values[key] for key in absent if key in values}
    return [msgspec.structs.replace(change, assumed=assumed.get(change.key)) for change in changes]


def _settled_values(model: Model, answer: Answer) -> dict[str, str]:
    values = answer.log.settled_values(model.architecture)
    if answer.tokenizer:
        values |= {ADD_BOS_KEY: str(answer.tokenizer.adds_bos), ADD_EOS_KEY: str(answer.tokenizer.adds_eos)}
    return values
