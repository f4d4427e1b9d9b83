"""llama.cpp's own server as a side."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

import msgspec

from faultscope.base.errors import InputError, SourceError, option
from faultscope.layout.container import Model
from faultscope.layout.container.vocabulary import Vocabulary
from faultscope.verification.server.connection import Connection, ServerError
from faultscope.verification.server.predictions import (
    N_CANDIDATES,
    Candidate,
    Prediction,
    prediction_of,
    probability_of,
)
from faultscope.verification.sides import Conversation

T = TypeVar("T")

# The server hides the probabilities when the token that it picks is half a character. They are taken
# before any bias, so a bias can make it pick a letter.
_PICK_A_LETTER = [["e", 1e9]]


class _Properties(msgspec.Struct):
    default_generation_settings: dict[str, object] | None
    chat_template: str = ""
    build_info: str = "of an unknown build"
    role: str = ""


class _Meta(msgspec.Struct):
    n_params: int
    size: int
    n_vocab: int


class _Listed(msgspec.Struct):
    id: str = ""
    meta: _Meta | None = None


class _Models(msgspec.Struct):
    data: list[_Listed]


class _Likely(msgspec.Struct):
    id: int
    logprob: float | None


class _Position(msgspec.Struct):
    top_logprobs: list[_Likely] = []


class _Completion(msgspec.Struct):
    completion_probabilities: list[_Position] = []


class _Applied(msgspec.Struct):
    prompt: str


class _Tokenized(msgspec.Struct):
    tokens: list[int]


class _Slot(msgspec.Struct):
    is_processing: bool


class LlamaServer:
    """`served` chooses among the models of a server in router mode, which is told to load none."""

    name = "the server"
    n_at_once = 1
    """How many requests test whether it repeats itself. One will do, since it shows when it has no others."""

    def __init__(self, connection: Connection, model: Model, served: str | None) -> None:
        self._connection, self._vocabulary, self.served = connection, Vocabulary(model), served
        properties = self._ask("/props", _Properties)
        if properties.role == "router":
            raise InputError(
                f"{connection.url} routes to several models. Name a loaded one with {option('server_model')}."
            )
        self.software = f"llama-server {properties.build_info}"
        self.template = properties.chat_template

    def _ask(self, path: str, answer_type: type[T], body: Mapping[str, object] | None = None) -> T:
        if self.served is None:
            return self._connection.ask(path, answer_type, body)
        chosen = {"model": self.served}
        return self._connection.ask(
            path, answer_type, body and {**body, **chosen}, {**chosen, "autoload": "false"}
        )

    def identity(self) -> str | None:
        """What it tells of the file that it loaded."""
        listed = self._ask("/v1/models", _Models).data
        meta = next((each.meta for each in listed if not listed[1:] or each.id == self.served), None)
        return _sizes(meta) if meta else None

    def identity_of(self, model: Model) -> str:
        n_bytes = sum(tensor.n_bytes for tensor in model.tensors)
        return _sizes(_Meta(model.n_weights, n_bytes, len(self._vocabulary)))

    def spell(self, conversation: Conversation) -> str:
        return self._ask("/apply-template", _Applied, {"messages": conversation.messages}).prompt

    def tokenize(self, texts: Sequence[str]) -> list[list[int]]:
        flags = {"add_special": False, "parse_special": True}
        return [self._ask("/tokenize", _Tokenized, {"content": text, **flags}).tokens for text in texts]

    def predict(self, prompt: str) -> Prediction:
        request = {
            "prompt": prompt,
            "n_predict": 1,
            "n_probs": N_CANDIDATES,
            "temperature": 0,
            "logit_bias": _PICK_A_LETTER,
            "post_sampling_probs": False,
            "backend_sampling": False,
            "cache_prompt": False,
            "stream": False,
        }
        positions = self._ask("/completion", _Completion, request).completion_probabilities
        if not positions or not positions[0].top_logprobs:
            raise SourceError(
                f"{self._connection.url} gives no probabilities, so what it computes can't be seen. "
                "Ask llama-server itself, in a build of 2025 or later, and not a proxy that drops `n_probs`."
            )
        likeliest = positions[0].top_logprobs
        return prediction_of((self._name(each.id), probability_of(each.logprob)) for each in likeliest)

    def may_be_disturbed(self) -> bool:
        """Whether a request might share its batch with another, which changes its rounding."""
        try:
            return any(slot.is_processing for slot in self._ask("/slots", list[_Slot]))
        except ServerError:
            return True

    def shown(self, candidates: Sequence[Candidate]) -> Prediction:
        """What it would answer if these were its candidates."""
        return prediction_of((self._name(each.token), each.probability) for each in candidates)

    def _name(self, token: int) -> str:
        return self._vocabulary.token(token).text or f"token {token}"


def _sizes(meta: _Meta) -> str:
    return f"{meta.n_params:,} weights in {meta.size:,} bytes, and {meta.n_vocab:,} tokens"
