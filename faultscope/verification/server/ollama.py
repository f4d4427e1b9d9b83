"""A running Ollama as a side. It is asked in a way that unloads no model, and loads none a second time."""

import math
import re
from collections.abc import Sequence
from functools import cache

import msgspec

from faultscope.base.errors import InputError, SourceError, option
from faultscope.base.system import system
from faultscope.layout.container import Model
from faultscope.layout.sources.ollama import BLOB_NAME, Blob
from faultscope.verification.server.connection import Connection, ServerError
from faultscope.verification.server.predictions import (
    N_CANDIDATES,
    Candidate,
    Prediction,
    prediction_of,
    probability_of,
)
from faultscope.verification.sides import Conversation

_PART_OF_A_CHARACTER = "\N{REPLACEMENT CHARACTER}"
_NAMES_SHOWN = 10


class _Version(msgspec.Struct):
    version: str


class _OllamaListed(msgspec.Struct):
    name: str
    context_length: int | None = None
    remote_host: str = ""


class _OllamaModels(msgspec.Struct):
    models: list[_OllamaListed] | None


class _Shown(msgspec.Struct):
    modelfile: str = ""
    template: str = ""
    system: str = ""

    @property
    def identity(self) -> str | None:
        sources = (line for line in self.modelfile.splitlines() if line.startswith("FROM "))
        blob = BLOB_NAME.search(next(sources, ""))
        return _digest(blob["sha256"]) if blob else None


class _OllamaLikely(msgspec.Struct):
    token: str
    logprob: float | None


class _OllamaPosition(msgspec.Struct):
    top_logprobs: list[_OllamaLikely] = []


class _OllamaGenerated(msgspec.Struct):
    response: str
    logprobs: list[_OllamaPosition] | None = None
    prompt_eval_count: int = 0


class _Debugged(msgspec.Struct):
    rendered_template: str


class _Rendered(msgspec.Struct):
    debugged: _Debugged = msgspec.field(name="_debug_info")


class Ollama:
    """Without `served`, it takes the model that holds the file, or else the only one that could be meant."""

    name = "the server"
    n_at_once = 4

    def __init__(self, connection: Connection, model: Model, served: str | None) -> None:
        self._connection = connection
        self.software = f"Ollama {connection.ask('/api/version', _Version).version}"
        self.token_counts: dict[str, int] = {}
        """Of the prompts that it was asked, which is all that it shows of its tokenizer."""
        self.identity_of = cache(_identity_of)
        self._show = cache(lambda name: connection.ask("/api/show", _Shown, {"model": name}))
        loaded = {each.name: each for each in connection.ask("/api/ps", _OllamaModels).models or ()}
        self.served = self._choose(model, served, list(loaded))
        if loaded and self.served not in loaded:
            load = system.command_line(["ollama", "run", self.served, ""])
            raise SourceError(
                f"{connection.url} is busy with {', '.join(loaded)}, which loading {self.served} might "
                f"push out. Load it yourself with `{load}`."
            )
        self._options: dict[str, object] = {"num_predict": 1, "temperature": 0, "stop": []}
        # With any other context, Ollama would load the model anew, and so hide what its memory held.
        if loaded and (n_tokens := loaded[self.served].context_length):
            self._options["num_ctx"] = n_tokens
        self.template = self._show(self.served).template + self._show(self.served).system

    def _choose(self, model: Model, served: str | None, loaded: Sequence[str]) -> str:
        listed = self._connection.ask("/api/tags", _OllamaModels).models or ()
        names = [each.name for each in listed if not each.remote_host]
        by_name = {name.lower(): name for name in names}
        source = model.sources[0]
        if served is None and isinstance(source, Blob) and source.part.model.lower() in by_name:
            served = source.part.model
        if served is not None:
            fitting = [by_name[key] for key in (served.lower(), f"{served.lower()}:latest") if key in by_name]
        else:
            holding = [name for name in names if self._show(name).identity == self.identity_of(model)]
            fitting = [name for name in holding if name in loaded] or holding
            fitting = fitting or next((list(some) for some in (loaded, names) if len(some) == 1), [])
        if not fitting:
            lacks = f"named {served}" if served else f"that holds {model.name}"
            raise InputError(
                f"{self._connection.url} has no model {lacks}. Name one with {option('server_model')}. "
                f"It has {', '.join(names[:_NAMES_SHOWN]) or 'none'}."
            )
        return fitting[0]

    def identity(self) -> str | None:
        """What it tells of the file that it loaded."""
        return self._show(self.served).identity

    def spell(self, conversation: Conversation) -> str:
        request = self._request(messages=conversation.messages, _debug_render_only=True)
        return self._connection.ask("/api/chat", _Rendered, request).debugged.rendered_template

    def _request(self, **fields: object) -> dict[str, object]:
        return {"model": self.served, "stream": False, "options": self._options, **fields}

    def predict(self, prompt: str) -> Prediction:
        request = self._request(prompt=prompt, raw=True, logprobs=True, top_logprobs=N_CANDIDATES)
        try:
            answer = self._connection.ask("/api/generate", _OllamaGenerated, request)
        except ServerError as error:
            # Ollama fails where its sampler or its JSON meets such a number.
            if re.search(r"\b(NaN|Inf)\b", error.reason):
                return {"": math.nan}
            raise
        if answer.prompt_eval_count:
            self.token_counts[prompt] = answer.prompt_eval_count
        if answer.logprobs and (likeliest := answer.logprobs[0].top_logprobs):
            return prediction_of((_name(each.token), probability_of(each.logprob)) for each in likeliest)
        if answer.response:
            raise SourceError(
                f"{self._connection.url} gives no probabilities, so what it computes can't be seen. "
                f"It is {self.software}: upgrade it."
            )
        return {}

    def may_be_disturbed(self) -> bool:
        """It doesn't show its other requests. So it counts as repeatable only if they make no difference."""
        return False

    def shown(self, candidates: Sequence[Candidate]) -> Prediction:
        """What it would answer if these were its candidates. It shows none for a token that isn't text."""
        if candidates[0].ends_generation or not _name(candidates[0].text):
            return {}
        return prediction_of((_name(each.text), each.probability) for each in candidates)


def _name(text: str) -> str:
    return "" if _PART_OF_A_CHARACTER in text else text


def _identity_of(model: Model) -> str:
    blob = BLOB_NAME.fullmatch(model.paths[0].name)
    return _digest(blob["sha256"] if blob else model.sha256())


def _digest(sha256: str) -> str:
    return f"the SHA-256 {sha256.lower()}"
