"""The tokens that a header lists, and the ids that it gives special jobs."""

import enum
from functools import cached_property
from typing import Any

import msgspec

from faultscope.layout.container.header import read_array
from faultscope.layout.container.model import Array, Model, ValueType

TOKENS_KEY = "tokenizer.ggml.tokens"
TOKEN_TYPES_KEY = "tokenizer.ggml.token_type"
ADD_BOS_KEY, ADD_EOS_KEY = "tokenizer.ggml.add_bos_token", "tokenizer.ggml.add_eos_token"


class TokenType(enum.IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class Token(msgspec.Struct, frozen=True):
    id: int
    text: str | None
    """None if the vocabulary has no such id. Bytes that aren't UTF-8 show as backslash escapes."""


class Vocabulary:
    """A model's tokens, read on first use. An array that is absent, or of the wrong type, counts as empty."""

    def __init__(self, model: Model) -> None:
        self._model = model

    def __len__(self) -> int:
        array = self._model.get(TOKENS_KEY)
        return array.count if isinstance(array, Array) else 0

    @cached_property
    def texts(self) -> list[bytes]:
        return self._items(TOKENS_KEY, ValueType.STRING)

    @cached_property
    def _types(self) -> list[int]:
        return self._items(TOKEN_TYPES_KEY, ValueType.INT32, ValueType.UINT32)

    def _items(self, key: str, *item_types: ValueType) -> list[Any]:
        array = self._model.get(key)
        if isinstance(array, Array) and array.item_type in item_types:
            return read_array(self._model, self._model.metadata[key])
        return []

    def token(self, token_id: int) -> Token:
        listed = 0 <= token_id < len(self.texts)
        return Token(token_id, self.texts[token_id].decode(errors="backslashreplace") if listed else None)

    def find(self, text: str) -> Token | None:
        stored = text.encode(errors="replace")
        return Token(self.texts.index(stored), text) if stored in self.texts else None

    def type_of(self, token_id: int) -> TokenType:
        stored = self._types[token_id] if 0 <= token_id < len(self._types) else None
        return next((known for known in TokenType if known == stored), TokenType.NORMAL)

    def special_tokens(self) -> dict[str, Token]:
        """The tokens with special jobs, by key, such as `tokenizer.ggml.eos_token_id`."""
        return {
            key: self.token(entry.value)
            for key, entry in self._model.metadata.items()
            if key.startswith("tokenizer.ggml.") and key.endswith("_token_id") and type(entry.value) is int
        }

    def first_repeat(self) -> tuple[Token, Token] | None:
        """Two tokens with one text. llama.cpp names each empty token after its id, so those don't count."""
        first_ids: dict[bytes, int] = {}
        for token_id, text in enumerate(self.texts):
            if text and first_ids.setdefault(text, token_id) != token_id:
                return self.token(first_ids[text]), self.token(token_id)
        return None
