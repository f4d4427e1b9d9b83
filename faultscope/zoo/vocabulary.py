"""A checkpoint's tokenizer as GGUF metadata."""

from pathlib import Path
from typing import Any, Literal

import gguf
import msgspec

from faultscope.base.errors import InputError
from faultscope.base.files import read_text
from faultscope.base.progress import log
from faultscope.zoo.checkpoint import T, UnsupportedError, read_json

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
# llama.cpp knows ways of splitting text only by name, and a wrong name tokenizes differently without a word.
_SPLITTERS = {
    ("ByteLevel words",): "gpt-2",
    ("Digits singly", "ByteLevel words"): "smollm",
    (f"Split Isolated {_WORDS}\\p{{N}}{{1,3}}{_REST}", "ByteLevel"): "llama-bpe",
}
_NFC = {"type": "NFC"}
# A GGUF has three keys for tokens that end an answer. At these, among others, llama.cpp stops without one.
_END_KEYS = ("eos", "eot", "eom")
_KNOWN_ENDS = (
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|end|>",
    "</s>",
)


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


class _Token(msgspec.Struct, kw_only=True):
    content: str
    special: bool = False


class _Added(_Token):
    id: int


class _TokenizerConfig(msgspec.Struct):
    added_tokens_decoder: dict[int, _Token] = {}
    bos_token: str | _Token | None = None
    eos_token: str | _Token | None = None


class _Generation(msgspec.Struct):
    eos_token_id: int | list[int] | None = None

    @property
    def ends(self) -> list[int]:
        return [self.eos_token_id] if isinstance(self.eos_token_id, int) else self.eos_token_id or []


class _TemplateFile(msgspec.Struct):
    chat_template: str | None = None


class TokenizerFile(msgspec.Struct):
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


def read_tokenizer(path: Path) -> TokenizerFile:
    tokenizer = read_json(path, TokenizerFile)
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


def add_vocabulary(writer: gguf.GGUFWriter, tokenizer: TokenizerFile, folder: Path, n_tokens: int) -> None:
    config = _optional(folder / "tokenizer_config.json", _TokenizerConfig)
    tokens = {index: (text, gguf.TokenType.NORMAL) for text, index in tokenizer.model.vocab.items()}
    # Tokens that were added for a fine-tune may stand only in the other files.
    listed_apart = _optional(folder / "added_tokens.json", dict[str, int])
    later = {
        index: _Token(content=text) for text, index in listed_apart.items()
    } | config.added_tokens_decoder
    added_tokens = {index: token for index, token in later.items() if index not in tokens}
    for index, added in (added_tokens | {token.id: token for token in tokenizer.added_tokens}).items():
        control = added.special or (added.content.startswith("<|") and added.content.endswith("|>"))
        tokens[index] = added.content, gguf.TokenType.CONTROL if control else gguf.TokenType.USER_DEFINED
    if not tokens or min(tokens) < 0 or max(tokens) >= n_tokens:
        raise InputError(f"The token ids in {folder} don't fit the model's vocabulary of {n_tokens:,}.")
    listed = [tokens.get(index, (f"[PAD{index}]", gguf.TokenType.UNUSED)) for index in range(n_tokens)]
    try:
        special = gguf.SpecialVocab(folder, load_merges=True, n_vocab=n_tokens)
    except (ValueError, AttributeError, TypeError) as error:
        raise InputError(f"The tokenizer's settings in {folder} can't be read: {error}.") from error
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(tokenizer.splitter)
    texts = [text for text, _ in listed]
    writer.add_token_list(texts)
    writer.add_token_types([kind for _, kind in listed])
    # Left unsaid, llama.cpp would guess from the splitter's name.
    special.add_special_token.setdefault("bos", False)
    # gguf looks these up only among tokenizer.json's added tokens, and else takes config.json's older ids.
    for key, token in (("bos", config.bos_token), ("eos", config.eos_token)):
        text = token.content if isinstance(token, _Token) else token
        if text in texts:
            special.special_token_ids[key] = texts.index(text)
    special.special_token_ids |= _end_tokens(folder, texts, special.special_token_ids)
    special.chat_template = _template_files(folder) or special.chat_template
    special.add_to_gguf(writer, quiet=True)


def _end_tokens(folder: Path, texts: list[str], keys: dict[str, int]) -> dict[str, int]:
    """Free keys for the tokens at which transformers stops generating."""
    ends = _optional(folder / "generation_config.json", _Generation).ends
    ends = ends or read_json(folder / "config.json", _Generation).ends
    taken, free = [keys.get(key) for key in _END_KEYS], [key for key in _END_KEYS if key not in keys]
    due = [index for index in dict.fromkeys(ends) if index not in taken and 0 <= index < len(texts)]
    if len(due) > len(free):
        due = [index for index in due if texts[index] not in _KNOWN_ENDS]
    if lost := [texts[index] for index in due[len(free) :]]:
        log.warning("A GGUF has room for three end tokens, so give llama.cpp %s as stop words", lost)
    return dict(zip(free, due, strict=False))


def _template_files(folder: Path) -> str | list[dict[str, str]] | None:
    """The chat templates that have files of their own. They replace those in tokenizer_config.json."""
    default = folder / "chat_template.jinja"
    if not default.is_file():
        return _optional(folder / "chat_template.json", _TemplateFile).chat_template
    files = {"default": default} | {
        p.stem: p for p in sorted(folder.glob("additional_chat_templates/*.jinja"))
    }
    return [{"name": name, "template": read_text(path)} for name, path in files.items()]


def _optional(path: Path, kind: type[T]) -> T:
    return read_json(path, kind) if path.is_file() else kind()
