"""The stages of the template and the tokens against a checkpoint, and what explains a difference in them."""

import itertools
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from faultscope.layout.container import Array, read_array
from faultscope.layout.container.chat_template import TEMPLATE_KEY
from faultscope.layout.container.vocabulary import TOKENS_KEY, TokenType
from faultscope.llamacpp.runtime import RefusedError
from faultscope.verification.checkpoint.side import CheckpointSide
from faultscope.verification.gguf_pass import tokenize_with
from faultscope.verification.gguf_side import GgufSide
from faultscope.verification.records import Discrepancy, Ledger
from faultscope.verification.samples import COMMON_TEXTS, CONVERSATIONS, TEXTS
from faultscope.verification.sides import Conversation, Prompt
from faultscope.verification.texts import Split, compare_prompts, shortest_split, split_finding, splits

_PRE_KEY, _MERGES_KEY = "tokenizer.ggml.pre", "tokenizer.ggml.merges"
_TYPES_KEY = "tokenizer.ggml.token_type"
# One name for each of llama.cpp's widely used ways of splitting text.
_SPLITTERS = (
    *("gpt-2", "smollm", "llama-bpe", "qwen2", "gpt-4o", "tekken"),
    *("deepseek-v3", "deepseek-llm", "deepseek-coder", "falcon", "bloom", "default"),
)
_MAX_MERGES_TRIED = 512
_CONVERT = "Convert the checkpoint again, with a current converter."


class _BorrowedTemplate(NamedTuple):
    """The file's template, as transformers renders it."""

    ours: GgufSide
    theirs: CheckpointSide
    name: str = "the file"

    def prompts(self, conversations: Sequence[Conversation]) -> list[Prompt]:
        return [
            self.theirs.prompt(each, self.ours.template(tools=bool(each.tools))) for each in conversations
        ]


def compare_templates(ours: GgufSide, theirs: CheckpointSide, ledger: Ledger) -> None:
    ledger.findings += _wrong_ends(ours, theirs)
    if not theirs.tokenizer.chat_template:
        ledger.compared["template"] = "the tokens that end generation; the checkpoint has no chat template"
        if ours.template():
            message = "The file has a chat template, and the checkpoint has none to compare it with."
            ledger.warnings.append(
                Discrepancy(stage="template", kind="added", key=TEMPLATE_KEY, message=message)
            )
        return
    ledger.compared["template"] = f"{len(CONVERSATIONS)} conversations, and the tokens that end generation"
    if not (difference := compare_prompts(ours, theirs, CONVERSATIONS)):
        return
    if ours.template() and not compare_prompts(_BorrowedTemplate(ours, theirs), theirs, CONVERSATIONS):
        cause = " The templates are alike, but llama.cpp and transformers render them differently."
        ledger.warnings.append(replace(difference, kind="rendering", message=difference.message + cause))
    else:
        advice = "Convert again, or give llama.cpp the checkpoint's template with --chat-template-file."
        ledger.findings.append(replace(difference, advice=advice))


def _wrong_ends(ours: GgufSide, theirs: CheckpointSide) -> Iterator[Discrepancy]:
    """llama.cpp also stops at some markers by their text, which is no mistake."""

    def finding(message: str) -> Discrepancy:
        key = "tokenizer.ggml.eos_token_id"
        return Discrepancy(stage="template", kind="end", key=key, message=message, advice=_CONVERT)

    eos, own_eos = ours.special.eos, theirs.tokenizer.eos_token_id
    listed = {token for token in theirs.ending if 0 <= token < len(ours.vocabulary)}
    if missed := sorted(listed - ours.special.ending):
        tokens = ", ".join(_shown(ours, token) for token in missed)
        yield finding(f"The checkpoint ends generation at {tokens}, and llama.cpp goes on.")
    elif eos is not None and own_eos is not None and eos not in {*listed, own_eos}:
        yield finding(
            f"The file's EOS is {_shown(ours, eos)}, and the checkpoint's is {_shown(ours, own_eos)}."
        )


def _shown(ours: GgufSide, token: int) -> str:
    return f"{token} {ours.piece(token)!r}"


def compare_tokens(ours: GgufSide, theirs: CheckpointSide, ledger: Ledger) -> None:
    markers = theirs.markers
    texts = [*TEXTS, *(f"a {marker} b{marker}\n" for marker in markers[:8])]
    ledger.compared["tokens"] = f"the vocabulary with its merges and markers, and {len(texts)} texts"
    in_tables = [*_wrong_vocabulary(ours, theirs), *_wrong_merges(ours, theirs)]
    if unread := next(splits(ours, theirs, markers), None):
        in_tables.append(_unread_marker(ours, theirs, unread))
    ledger.findings += [*_wrong_opening(ours, theirs), *in_tables]
    if in_tables:
        return

    differing = list(splits(ours, theirs, texts))
    unnormalized = [split for split in differing if _only_unnormalized(ours, split)]
    others = [split for split in differing if split not in unnormalized]
    if unnormalized:
        cause = "llama.cpp doesn't normalize Unicode, as the checkpoint's tokenizer does."
        ledger.warnings.append(_shortest(ours, theirs, unnormalized, cause, kind="normalization"))
    if others and (splitter := _better_splitter(ours, theirs, texts, len(differing))):
        cause = f"{_PRE_KEY} is {ours.model.get(_PRE_KEY) or 'absent'}, where {splitter} fits the checkpoint."
        advice = (
            f"Convert the checkpoint again, or run llama.cpp with: --override-kv {_PRE_KEY}=str:{splitter}"
        )
        ledger.findings.append(_shortest(ours, theirs, others, cause, key=_PRE_KEY, advice=advice))
    elif common := [split for split in others if split.text in COMMON_TEXTS]:
        cause = "The vocabularies are alike, so they split text by different rules."
        key = _PRE_KEY if _MERGES_KEY in ours.model.metadata else None
        ledger.findings.append(_shortest(ours, theirs, common, cause, key=key, advice=_CONVERT))
    elif others:
        cause = "No key mends that: llama.cpp's own tokenizer departs from transformers' on such rare text."
        ledger.warnings.append(_shortest(ours, theirs, others, cause, kind="rare_text"))
    elif overruled := next(splits(ours, theirs.by_class, COMMON_TEXTS), None):
        overruled = shortest_split(ours, theirs.by_class, overruled)
        cause = " The file follows tokenizer.json, which that class overrules."
        found = split_finding(ours, theirs.by_class, overruled, ours.piece)
        ledger.warnings.append(replace(found, kind="overruled", message=found.message + cause))


def _shortest(
    ours: GgufSide, theirs: CheckpointSide, differing: Sequence[Split], cause: str, **facts: str | None
) -> Discrepancy:
    found = split_finding(ours, theirs, shortest_split(ours, theirs, differing[0]), ours.piece)
    return replace(found, message=f"{found.message} {cause}", **facts)


def _only_unnormalized(ours: GgufSide, split: Split) -> bool:
    forms = [unicodedata.normalize("NFC", split.text), unicodedata.normalize("NFKC", split.text)]
    return split.theirs in ours.tokenize(forms)


def _better_splitter(
    ours: GgufSide, theirs: CheckpointSide, texts: Sequence[str], n_wrong: int
) -> str | None:
    """The pre-tokenizer under which fewest texts differ, if that is fewer than now."""
    if _MERGES_KEY not in ours.model.metadata:
        return None
    expected, best = theirs.tokenize(texts), None
    for splitter in _SPLITTERS:
        try:
            tokens = ours.call(tokenize_with, {_PRE_KEY: splitter}, texts)
        except RefusedError:
            continue
        if (n_differing := sum(a != b for a, b in zip(tokens, expected, strict=True))) < n_wrong:
            best, n_wrong = splitter, n_differing
        if not n_wrong:
            break
    return best


def _wrong_opening(ours: GgufSide, theirs: CheckpointSide) -> Iterator[Discrepancy]:
    def listed(tokens: Sequence[int]) -> str:
        return ", ".join(_shown(ours, token) for token in tokens) or "nothing"

    our_opening, their_opening = ours.special.opening, theirs.opening
    bos, their_bos = ours.special.bos, theirs.tokenizer.bos_token_id
    key = "tokenizer.ggml.bos_token_id"
    if our_opening != their_opening:
        key = key if our_opening and their_opening else "tokenizer.ggml.add_bos_token"
        message = (
            f"The file puts {listed(our_opening)} before a text, and the checkpoint {listed(their_opening)}."
        )
    elif None not in (bos, their_bos) and bos != their_bos and "bos_token" in (ours.template() or ""):
        message = (
            f"The file's BOS, which its template writes, is {listed([bos or 0])}, not {listed([their_bos])}."
        )
    else:
        return
    yield Discrepancy(stage="tokens", kind="opening", key=key, message=message, advice=_CONVERT)


def _wrong_tokens(ours: GgufSide, theirs: CheckpointSide) -> list[int]:
    """The ids whose text differs. A converter may decode a marker, a byte or SentencePiece's space."""
    stored, n_tokens = ours.vocabulary.texts, theirs.text_config.vocab_size

    def is_alike(token: int, text: str) -> bool:
        if stored[token] == text.encode():
            return True
        spellings = (text.replace("\u2581", " "), theirs.decode(token), f"<0x{text.encode().hex().upper()}>")
        return stored[token].decode(errors="replace") in spellings

    listed = ((token, text) for text, token in theirs.vocabulary.items() if token < n_tokens)
    return sorted(token for token, text in listed if token >= len(stored) or not is_alike(token, text))


def _wrong_vocabulary(ours: GgufSide, theirs: CheckpointSide) -> Iterator[Discrepancy]:
    if wrong := _wrong_tokens(ours, theirs):
        expected = theirs.tokenizer.convert_ids_to_tokens(wrong[0])
        message = (
            f"The vocabularies differ in {len(wrong):,} of their tokens. The first is "
            f"{_shown(ours, wrong[0])} in the file, and {expected!r} in the checkpoint."
        )
        yield Discrepancy(stage="tokens", kind="vocabulary", key=TOKENS_KEY, message=message, advice=_CONVERT)


def _wrong_merges(ours: GgufSide, theirs: CheckpointSide) -> Iterator[Discrepancy]:
    """A rare merge is in none of our texts. So each merge that differs is tried on the text that it makes."""
    if not isinstance(ours.model.get(_MERGES_KEY), Array):
        return
    stored = read_array(ours.model, ours.model.metadata[_MERGES_KEY])
    our_merges = [merge.decode(errors="replace") for merge in stored if isinstance(merge, bytes)]
    their_merges = theirs.merges()
    if not their_merges or our_merges == their_merges:
        return
    kept = set(our_merges)
    lost = [merge for merge in their_merges if merge not in kept]
    moved = (
        merge for pair in zip(our_merges, their_merges, strict=False) if len(set(pair)) > 1 for merge in pair
    )
    tried = [*lost[:_MAX_MERGES_TRIED], *itertools.islice(moved, _MAX_MERGES_TRIED)]
    made = (theirs.vocabulary.get(merge.replace(" ", "", 1)) for merge in tried)
    texts = [theirs.decode(token) for token in made if token is not None]
    differing = splits(ours, theirs, [*texts, *COMMON_TEXTS])
    if felt := [split for split in differing if not _only_unnormalized(ours, split)]:
        cause = f"The file lacks {len(lost):,} of the checkpoint's {len(their_merges):,} merges."
        cause = cause if lost else "The file has other merges, or has them in another order."
        yield _shortest(ours, theirs, felt, cause, kind="merges", key=_MERGES_KEY, advice=_CONVERT)


def _unread_marker(ours: GgufSide, theirs: CheckpointSide, split: Split) -> Discrepancy:
    found = replace(split_finding(ours, theirs, split, ours.piece), kind="marker", advice=_CONVERT)
    kind = ours.vocabulary.type_of(split.theirs[-1])
    if kind in (TokenType.CONTROL, TokenType.USER_DEFINED):
        return found
    cause = f" The file types that marker as {kind.name}, so llama.cpp doesn't look for it."
    return replace(found, key=_TYPES_KEY, message=found.message + cause)
