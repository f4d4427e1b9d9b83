"""A checkpoint's tokenizer as GGUF metadata."""

import hashlib
from pathlib import Path
from typing import Any, Literal

import gguf
import msgspec

from faultscope.errors import InputError
from faultscope.zoo.checkpoint import UnsupportedError, read_json

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
# llama.cpp knows ways of splitting text only by name, and a wrong name tokenizes differently without a word.
_SPLITTERS = {
    ("ByteLevel words",): "gpt-2",
    ("Digits singly", "ByteLevel words"): "smollm",
    (f"Split Isolated {_WORDS}\\p{{N}}{{1,3}}{_REST}", "ByteLevel"): "llama-bpe",
}
# llama.cpp's converter goes by the tokens that a test text gets, and so gives StarCoder's merges, which
# Granite has, a name of their own whatever tokenizer.json says. The key is the SHA-256 of the merges' lines.
_SPLITTER_BY_MERGES = {"da302fc35c8c328471559ef6cba43496da6a050d2b7575ea633888611b2d0ac8": "refact"}
_NFC = {"type": "NFC"}


class _Step(msgspec.Struct):
    type: str
    pretokenizers: "list[_Step]" = []
    add_prefix_space: bool = False
    use_regex: bool = True
    individual_digits: bool = False
    pattern: dict[str, str] = {}
    behavior: str = ""
    invert: bool = False

    def signature(self) -> tuple[str, ...]:
        """What it does to text, in the words of `_SPLITTERS`."""
        if self.type == "Sequence":
            return tuple(part for step in self.pretokenizers for part in step.signature())
        details = {
            "words": self.type == "ByteLevel" and self.use_regex,
            "spaced": self.add_prefix_space,
            "singly": self.individual_digits,
            "inverted": self.invert,
            f"{self.behavior} {self.pattern.get('Regex')}": self.type == "Split",
        }
        return (" ".join((self.type, *(word for word, holds in details.items() if holds))),)


class _Bpe(msgspec.Struct):
    vocab: dict[str, int]
    type: Literal["BPE"] = "BPE"
    byte_fallback: bool = False
    ignore_merges: bool = False
    continuing_subword_prefix: Literal[""] | None = None
    end_of_word_suffix: Literal[""] | None = None


class _Added(msgspec.Struct):
    id: int
    content: str
    special: bool = False


class Tokenizer(msgspec.Struct):
    model: _Bpe
    added_tokens: list[_Added] = []
    normalizer: Any = None
    pre_tokenizer: _Step | None = None

    @property
    def splitter(self) -> str:
        """llama.cpp's name for its way of splitting text. Empty if the zoo doesn't know it."""
        name = _SPLITTERS.get(self.pre_tokenizer.signature() if self.pre_tokenizer else (), "")
        # The same rules, under the name that llama.cpp's converter gives GPT-NeoX's tokenizer.
        return "olmo" if name == "gpt-2" and self.normalizer == _NFC else name


def read_tokenizer(path: Path) -> Tokenizer:
    tokenizer = read_json(path, Tokenizer)
    # llama.cpp looks up whole words before merging only under Llama 3's splitter.
    other_merging = tokenizer.model.ignore_merges and tokenizer.splitter != "llama-bpe"
    # Like llama.cpp's converter, let NFC through: it leaves nearly all text as it is.
    other_text = tokenizer.normalizer not in (None, _NFC)
    if not tokenizer.splitter or other_merging or other_text or tokenizer.model.byte_fallback:
        raise UnsupportedError(
            f"{path} is no tokenizer that the zoo converts: byte-level BPE that splits text as GPT-2, SmolLM "
            "or Llama 3 does."
        )
    return tokenizer


def add_vocabulary(writer: gguf.GGUFWriter, tokenizer: Tokenizer, folder: Path, n_tokens: int) -> None:
    tokens = {index: (text, gguf.TokenType.NORMAL) for text, index in tokenizer.model.vocab.items()}
    for added in tokenizer.added_tokens:
        control = added.special or (added.content.startswith("<|") and added.content.endswith("|>"))
        tokens[added.id] = added.content, gguf.TokenType.CONTROL if control else gguf.TokenType.USER_DEFINED
    if not tokens or min(tokens) < 0 or max(tokens) >= n_tokens:
        raise InputError(f"The token ids in {folder} don't fit the model's vocabulary of {n_tokens:,}.")
    listed = [tokens.get(index, (f"[PAD{index}]", gguf.TokenType.UNUSED)) for index in range(n_tokens)]
    try:
        special = gguf.SpecialVocab(folder, load_merges=True, n_vocab=n_tokens)
    except (ValueError, AttributeError, TypeError) as error:
        raise InputError(f"The tokenizer's settings in {folder} can't be read: {error}.") from error
    merges_sha256 = hashlib.sha256("\n".join(special.merges).encode()).hexdigest()
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_SPLITTER_BY_MERGES.get(merges_sha256, tokenizer.splitter))
    writer.add_token_list([text for text, _ in listed])
    writer.add_token_types([kind for _, kind in listed])
    # Left unsaid, llama.cpp would guess from the splitter's name.
    special.add_special_token.setdefault("bos", False)
    special.add_to_gguf(writer, quiet=True)
