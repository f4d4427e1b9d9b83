"""Which metadata keys differ, and the causes that they amount to."""

import difflib
import re
from collections.abc import Iterator
from typing import get_args

from faultscope.compare.records import Cause, CauseKind, KeyChange
from faultscope.compare.scan import same_bytes
from faultscope.compare.wording import n_of
from faultscope.container import Array, Entry, Model, Value, read_array

IMATRIX_KEYS = "quantize.imatrix."
LABEL_KEYS = ("general.file_type", "general.quantization_version")

# Past these, a change is still reported, but not taken apart. Vocabularies have up to 0.6 million merges.
MAX_ARRAY_BYTES = 16 << 20
MAX_ARRAY_ITEMS = 1 << 20
MAX_TEXT_LINES = 5000

_AFTER_TAG = re.compile(r"(?<=%\})(?!\n)")


def key_changes(a: Model, b: Model) -> list[KeyChange]:
    """Tokenizer and chat template first."""
    changes = []
    for key in a.metadata | b.metadata:
        ours, theirs = a.metadata.get(key), b.metadata.get(key)
        if ours and theirs and _same(a, ours, b, theirs):
            continue
        kind = _kind(key)
        changes.append(
            KeyChange(
                key=key,
                kind=kind,
                change="changed" if ours and theirs else "only_a" if ours else "only_b",
                a=shown(ours.value) if ours else None,
                b=shown(theirs.value) if theirs else None,
                detail=_detail(a, ours, b, theirs) if ours and theirs else None,
                text_diff=_text_diff(a.get(key), b.get(key)) if kind == "chat_template" else [],
            )
        )
    return sorted(changes, key=lambda change: get_args(CauseKind).index(change.kind))


def shown(value: Value) -> int | float | bool | str:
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
    return ours.value == theirs.value and (
        not _listable(ours) or read_array(a, ours) == read_array(b, theirs)
    )


def _listable(entry: Entry) -> bool:
    small = entry.end - entry.start <= MAX_ARRAY_BYTES
    return small and isinstance(entry.value, Array) and entry.value.count <= MAX_ARRAY_ITEMS


def _detail(a: Model, ours: Entry, b: Model, theirs: Entry) -> str | None:
    if ours.value_type != theirs.value_type:
        return f"stored as {ours.value_type.name} in A and {theirs.value_type.name} in B"
    if not (_listable(ours) and _listable(theirs)):
        return None
    left, right = read_array(a, ours), read_array(b, theirs)
    # A NaN is unequal to itself, but prints the same.
    places = [i for i, (x, y) in enumerate(zip(left, right, strict=False)) if x != y and repr(x) != repr(y)]
    parts = []
    if places:
        first = f"item {places[0]:,}: {_item(left[places[0]])} in A, {_item(right[places[0]])} in B"
        parts.append(f"{len(places):,} of {min(len(left), len(right)):,} items differ, first {first}")
    if extra := len(right) - len(left):
        parts.append(f"{'B' if extra > 0 else 'A'} has {n_of(abs(extra), 'item')} more")
    return "; ".join(parts) or None


def _item(item: object) -> str:
    text = repr(item.decode(errors="backslashreplace") if isinstance(item, bytes) else item)
    return text if len(text) <= 60 else f"{text[:57]}..."


def _text_diff(ours: Value | None, theirs: Value | None) -> list[str]:
    """Many templates are one long line, so a line also ends after each statement."""
    texts = [value if isinstance(value, str) else "" for value in (ours, theirs)]
    if max(map(len, texts)) > MAX_ARRAY_BYTES:
        return []
    left, right = (_AFTER_TAG.sub("\n", text).split("\n") if text else [] for text in texts)
    if max(len(left), len(right)) > MAX_TEXT_LINES:
        return []
    return list(difflib.unified_diff(left, right, "A", "B", n=2, lineterm=""))


def _described(change: KeyChange) -> str:
    if change.change != "changed":
        return f"{change.key} (only in {change.change[-1].upper()})"
    if change.kind == "chat_template" or change.a == change.b:
        return change.key
    return f"{change.key} ({_item(change.a)} in A, {_item(change.b)} in B)"


def key_causes(a: Model, b: Model, changes: list[KeyChange], others: list[Cause]) -> Iterator[Cause]:
    """A key that only records one of the `others` is no cause of its own."""
    kinds = {cause.kind for cause in others}
    recorded = (IMATRIX_KEYS,) * ("imatrix" in kinds) + LABEL_KEYS * ("type_mix" in kinds)
    leads: dict[CauseKind, str] = {
        "tokenizer": "The tokenizers differ, which can change the output even with equal tensors",
        "chat_template": "The chat templates differ, so one conversation can become two different prompts",
        "metadata": "Metadata differs",
    }
    for kind, lead in leads.items():
        mine = [c for c in changes if c.kind == kind and not c.key.startswith(recorded)]
        if not mine:
            continue
        keys = [change.key for change in mine]
        more = f"; and {len(mine) - 3:,} more" if len(mine) > 3 else ""
        message = f"{lead}: {'; '.join(map(_described, mine[:3]))}{more}."
        if "tokenizer.ggml.pre" in keys and None in (
            a.get("tokenizer.ggml.pre"),
            b.get("tokenizer.ggml.pre"),
        ):
            message += " Without a pre-tokenizer key, llama.cpp splits a BPE model's text by a default rule."
        if any(key.startswith(f"{a.architecture}.") for key in keys):
            message += f" The keys under {a.architecture} can change what the model computes."
        if any(key.startswith(IMATRIX_KEYS) for key in keys):
            message += " The importance matrix is only a claim: no difference found here is traced to one."
        yield Cause(kind, message, {"keys": keys})
    versions = a.shards[0].version, b.shards[0].version
    if versions[0] != versions[1]:
        message = f"A is GGUF version {versions[0]} and B version {versions[1]}."
        yield Cause("metadata", message, {"versions": versions})
