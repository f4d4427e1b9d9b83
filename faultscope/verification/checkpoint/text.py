"""The stages of the template and the tokens against a checkpoint, and what explains a difference in them."""

import itertools
import unicodedata
from collections.abc import Iterator, Sequence
from functools import partial

from msgspec.structs import replace

from faultscope.layout.container import Array, read_array
from faultscope.layout.container.chat_template import TEMPLATE_KEY
from faultscope.layout.container.vocabulary import ADD_BOS_KEY, TOKEN_TYPES_KEY, TOKENS_KEY, Token, TokenType
from faultscope.llamacpp.runtime import RefusedError
from faultscope.verification.checkpoint.side import CheckpointSide
from faultscope.verification.findings import OtherTokens
from faultscope.verification.gguf_pass import tokenize
from faultscope.verification.gguf_side import GgufSide
from faultscope.verification.records import Discrepancy, Verification
from faultscope.verification.samples import COMMON_TEXTS, CONVERSATIONS, TEXTS
from faultscope.verification.texts import (
    Split,
    compare_prompts,
    first_split,
    shortest_finding,
    split_finding,
    splits,
)

_PRE_KEY, _MERGES_KEY = "tokenizer.ggml.pre", "tokenizer.ggml.merges"
# One name for each of llama.cpp's widely used ways of splitting text.
_SPLITTERS = (
    *("gpt-2", "smollm", "llama-bpe", "qwen2", "gpt-4o", "tekken"),
    *("deepseek-v3", "deepseek-llm", "deepseek-coder", "falcon", "bloom", "default"),
)
_MAX_MERGES_TRIED = 512


def compare_templates(ours: GgufSide, theirs: CheckpointSide, result: Verification) -> None:
    result.findings += _wrong_ends(ours, theirs)
    if not theirs.tokenizer.chat_template:
        result.compared["template"] = "the tokens that end generation; the checkpoint has no chat template"
        if ours.template():
            result.warnings.append(Discrepancy(stage="template", kind="added", key=TEMPLATE_KEY))
        return
    result.compared["template"] = f"{len(CONVERSATIONS)} conversations, and the tokens that end generation"
    expected = list(map(theirs.prompt, CONVERSATIONS))
    difference = compare_prompts(CONVERSATIONS, list(map(ours.prompt, CONVERSATIONS)), expected, theirs.name)
    if difference is None:
        return
    # If transformers makes the same prompts of the file's template, only the engines differ.
    borrowed = (theirs.prompt(each, ours.template(tools=bool(each.tools))).text for each in CONVERSATIONS)
    if ours.template() and list(borrowed) == [prompt.text for prompt in expected]:
        result.warnings.append(replace(difference, kind="rendering"))
    else:
        result.findings.append(difference)


def _wrong_ends(ours: GgufSide, theirs: CheckpointSide) -> Iterator[Discrepancy]:
    """llama.cpp also stops at some markers by their text, which is no mistake."""
    finding = partial(OtherTokens, stage="template", kind="end", key="tokenizer.ggml.eos_token_id")
    eos, own_eos = ours.special.eos, theirs.tokenizer.eos_token_id
    listed = {token for token in theirs.ending if 0 <= token < len(ours.vocabulary)}
    if missed := sorted(listed - ours.special.ending):
        yield finding(job="ending", ours=[], theirs=ours.tokens(missed))
    elif eos is not None and own_eos is not None and eos not in {*listed, own_eos}:
        yield finding(job="eos", ours=ours.tokens([eos]), theirs=ours.tokens([own_eos]))


def compare_tokens(ours: GgufSide, theirs: CheckpointSide, result: Verification) -> None:
    markers = theirs.markers
    texts = [*TEXTS, *(f"a {marker} b{marker}\n" for marker in markers[:8])]
    result.compared["tokens"] = f"the vocabulary with its merges and markers, and {len(texts)} texts"
    in_tables = [*_wrong_vocabulary(ours, theirs), *_wrong_merges(ours, theirs)]
    if unread := next(splits(ours, theirs, markers), None):
        in_tables.append(_unread_marker(ours, theirs, unread))
    result.findings += [*_wrong_opening(ours, theirs), *in_tables]
    if in_tables:
        return

    differing = list(splits(ours, theirs, texts))
    unnormalized = [split for split in differing if _only_unnormalized(ours, split)]
    others = [split for split in differing if split not in unnormalized]
    if unnormalized:
        result.warnings.append(shortest_finding(ours, theirs, unnormalized[0], kind="normalization"))
    if others and (splitter := _better_splitter(ours, theirs, texts, len(differing))):
        stored = ours.model.get(_PRE_KEY)
        splitters = str(stored) if stored else None, splitter
        result.findings.append(shortest_finding(ours, theirs, others[0], key=_PRE_KEY, splitters=splitters))
    elif common := [split for split in others if split.text in COMMON_TEXTS]:
        key = _PRE_KEY if _MERGES_KEY in ours.model.metadata else None
        result.findings.append(shortest_finding(ours, theirs, common[0], key=key, by_rules=True))
    elif others:
        result.warnings.append(shortest_finding(ours, theirs, others[0], kind="rare_text"))
    elif overruled := first_split(ours, theirs.by_class, COMMON_TEXTS):
        result.warnings.append(replace(overruled, kind="overruled"))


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
            tokens = ours.call(tokenize, texts, {_PRE_KEY: splitter})
        except RefusedError:
            continue
        if (n_differing := sum(a != b for a, b in zip(tokens, expected, strict=True))) < n_wrong:
            best, n_wrong = splitter, n_differing
        if not n_wrong:
            break
    return best


def _wrong_opening(ours: GgufSide, theirs: CheckpointSide) -> Iterator[Discrepancy]:
    finding = partial(OtherTokens, stage="tokens", kind="opening")
    our_opening, their_opening = ours.tokens(ours.special.opening), ours.tokens(theirs.opening)
    bos, their_bos = ours.special.bos, theirs.tokenizer.bos_token_id
    key = "tokenizer.ggml.bos_token_id"
    if our_opening != their_opening:
        key = key if our_opening and their_opening else ADD_BOS_KEY
        yield finding(key=key, job="opening", ours=our_opening, theirs=their_opening)
    elif bos is not None and their_bos not in (None, bos) and "bos_token" in (ours.template() or ""):
        yield finding(key=key, job="bos", ours=ours.tokens([bos]), theirs=ours.tokens([their_bos]))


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
        yield OtherTokens(
            stage="tokens",
            kind="vocabulary",
            key=TOKENS_KEY,
            job="id",
            ours=ours.tokens(wrong[:1]),
            theirs=[Token(wrong[0], theirs.tokenizer.convert_ids_to_tokens(wrong[0]))],
            n_differing=len(wrong),
        )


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
        counts = {"n_merges": len(their_merges), "n_merges_lost": len(lost)}
        yield shortest_finding(ours, theirs, felt[0], kind="merges", key=_MERGES_KEY, **counts)


def _unread_marker(ours: GgufSide, theirs: CheckpointSide, split: Split) -> Discrepancy:
    found = replace(split_finding(ours, theirs, split), kind="marker")
    kind = ours.vocabulary.type_of(split.theirs[-1])
    if kind in (TokenType.CONTROL, TokenType.USER_DEFINED):
        return found
    return replace(found, key=TOKEN_TYPES_KEY, marker_type=kind.name)
