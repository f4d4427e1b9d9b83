"""Differing metadata keys in words."""

from faultscope.compare.causes.records import KeysDiffer, MetadataDiffers
from faultscope.compare.metadata import IMATRIX_KEYS
from faultscope.compare.records import ArrayChange, Comparison, ItemChange, KeyChange, Scalar
from faultscope.layout.container.vocabulary import TOKEN_TYPES_KEY
from faultscope.report.lists import some
from faultscope.report.text import counted, shortened

_KEYS_NAMED = 6
_ITEMS_NAMED = 6
_LEADS = {
    "tokenizer": "The tokenizers differ, which can change the output even with equal tensors",
    "chat_template": "The chat templates differ, so one conversation can become two different prompts",
    "metadata": "Metadata differs",
}
# What the loader's log doesn't tell.
_FALLBACKS = {
    "tokenizer.ggml.pre": "llama.cpp splits a BPE model's text by a default pre-tokenizer",
    TOKEN_TYPES_KEY: "llama.cpp takes the tokens for NORMAL",
    "tokenizer.chat_template": "llama.cpp's chat programs assume ChatML",
}


def keys_message(reason: KeysDiffer, result: Comparison) -> str:
    prefixes = tuple(f"{side.architecture}." for side in (result.a, result.b))
    named = set(reason.keys)
    changes = [change for change in result.metadata if change.key in named]
    renamed = _only_renamed(changes, *prefixes)
    changes = [change for change in changes if change.key not in renamed]
    # A file's name and licence matter less than what it computes with.
    computing = reason.hyperparameters if isinstance(reason, MetadataDiffers) else []
    changes.sort(key=lambda change: change.key not in computing)
    sentences = [f"{_LEADS[reason.kind]}: {some(list(map(_key_phrase, changes)), _KEYS_NAMED, '; ')}."]
    if renamed:
        sentences.append(
            f"Under the two architectures' names, {len(renamed) // 2:,} keys have the same values."
        )
    if computing:
        keys = some([key for key in computing if key not in renamed])
        sentences.append(f"What the model computes changes with {keys}, as it would with other weights.")
    if any(change.key.startswith(IMATRIX_KEYS) for change in changes):
        sentences.append("The importance matrix is only a claim: no difference found here is traced to one.")
    return " ".join(sentences)


def _only_renamed(changes: list[KeyChange], prefix_a: str, prefix_b: str) -> set[str]:
    """The keys that have a twin of the same value under the other architecture's name."""
    only_b = {change.key: change.b for change in changes if change.change == "only_b"}
    renamed = set()
    for change in changes:
        twin = prefix_b + change.key.removeprefix(prefix_a)
        if change.change == "only_a" and change.key.startswith(prefix_a) and only_b.get(twin) == change.a:
            renamed |= {change.key, twin}
    return renamed


def _key_phrase(change: KeyChange) -> str:
    ours, theirs = _value(change.a, change.token_a), _value(change.b, change.token_b)
    if change.change != "changed":
        has, lacks, value = ("A", "B", ours) if change.change == "only_a" else ("B", "A", theirs)
        facts = f"only in {has}" if change.kind == "chat_template" else f"only in {has}, as {value}"
        if change.assumed:
            facts += f"; for {lacks} llama.cpp assumes {change.assumed}"
        elif change.key in _FALLBACKS:
            facts += f"; for {lacks} {_FALLBACKS[change.key]}"
    elif change.array:
        facts = _array_phrase(change, change.array)
    elif change.kind == "chat_template":
        facts = "its text"
    elif change.a == change.b:
        facts = key_detail(change) or "its items"
    else:
        facts = f"{ours} in A, {theirs} in B"
    if change.bit is not None:
        facts += f"; one bit apart, at address {change.bit}"
    return f"{change.key} ({facts})"


def _value(value: Scalar | None, token: str | None) -> str:
    return _quoted(value) if token is None else f"{value} {_quoted(token)}"


def _quoted(value: Scalar | None) -> str:
    return shortened(f"{value:.8g}" if isinstance(value, float) else repr(value), 80)


def item_text(change: KeyChange, value: Scalar | None) -> str:
    if value is None:
        return "absent"
    return str(value) if change.key == TOKEN_TYPES_KEY else _quoted(value)


def _array_phrase(change: KeyChange, array: ArrayChange) -> str:
    def item_phrase(item: ItemChange) -> str:
        name = f"item {item.index}" if item.token is None else f"token {item.index} {_quoted(item.token)}"
        return f"{name} is {item_text(change, item.a)} in A and {item_text(change, item.b)} in B"

    parts = [item_phrase(item) for item in array.items[:_ITEMS_NAMED]]
    n_places = array.differing + abs(array.length_a - array.length_b)
    if n_places > len(parts):
        parts.append(f"and {n_places - len(parts):,} more")
    if array.length_a != array.length_b:
        parts.insert(0, f"{counted(array.length_a, 'item')} in A and {array.length_b:,} in B")
    return ", ".join(parts) or f"{change.a} in A, {change.b} in B"


def key_detail(change: KeyChange) -> str | None:
    """What the two values alone don't show."""
    if change.stored_as:
        return f"stored as {change.stored_as[0]} in A and {change.stored_as[1]} in B"
    if change.assumed:
        return f"llama.cpp assumes {change.assumed}"
    array, parts = change.array, []
    if array is None:
        return None
    n_shared = min(array.length_a, array.length_b)
    if array.differing:
        summary = f"{array.differing:,} of {n_shared:,} items differ"
        if shared := [item for item in array.items if item.index < n_shared]:
            first = min(shared, key=lambda item: item.index)
            values = f"{item_text(change, first.a)} in A, {item_text(change, first.b)} in B"
            summary += f", first item {first.index:,}: {values}"
        parts.append(summary)
    if extra := array.length_b - array.length_a:
        parts.append(f"{'B' if extra > 0 else 'A'} has {counted(abs(extra), 'item')} more")
    return "; ".join(parts) or None
