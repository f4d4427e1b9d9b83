"""A GGUF on llama.cpp, as a side. llama.cpp can abort, so it runs in a worker."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cached_property, partial
from typing import Any, TypeVar

from faultscope.layout.container import Model
from faultscope.layout.container.chat_template import TEMPLATE_KEY, Prompt, spell
from faultscope.layout.container.vocabulary import Token, Vocabulary
from faultscope.llamacpp.builds import Build, proved
from faultscope.llamacpp.process import Worker
from faultscope.llamacpp.settings import Settings
from faultscope.verification.gguf_pass import SpecialTokens, compute, special_tokens, tokenize
from faultscope.verification.sides import Activations, Conversation, Stimulus

T = TypeVar("T")

_TEMPLATE_TIMEOUT_S = 60.0


class GgufSide(AbstractContextManager["GgufSide"]):
    """Unless `proves`, it also runs in a build that fails its proof."""

    def __init__(
        self, model: Model, settings: Settings, *, name: str = "the file", proves: bool = True
    ) -> None:
        self.model, self.settings, self.name = model, settings, name
        self.vocabulary = Vocabulary(model)
        self._start = partial(Worker, llama_cpp=settings.llama_cpp, proves=proves)
        self._worker = self._start()

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Run a module-level function in the worker, with the model and the settings first."""
        if not self._worker.alive:
            self._worker.close()
            self._worker = self._start()
        return self._worker.call(function, self.model, self.settings, *arguments)

    @property
    def build(self) -> Build:
        return proved(self.settings.llama_cpp)

    @cached_property
    def special(self) -> SpecialTokens:
        return self.call(special_tokens)

    def tokens(self, ids: Sequence[int]) -> list[Token]:
        return list(map(self.vocabulary.token, ids))

    def piece(self, token: int | None) -> str:
        """A token's text as the vocabulary stores it."""
        return "" if token is None else self.vocabulary.token(token).text or ""

    def template(self, *, tools: bool = False) -> str | None:
        found = (tools and self.model.get(f"{TEMPLATE_KEY}.tool_use")) or self.model.get(TEMPLATE_KEY)
        return found if isinstance(found, str) else None

    def prompt(self, conversation: Conversation) -> Prompt:
        template = self.template(tools=bool(conversation.tools))
        if template is None:
            return Prompt(None, "it has no chat template")
        variables = {
            "bos_token": self.piece(self.special.bos),
            "eos_token": self.piece(self.special.eos),
            "messages": conversation.messages,
            "add_generation_prompt": conversation.opens_reply,
            **({"tools": conversation.tools} if conversation.tools else {}),
        }
        return self._worker.call(spell, template, variables, timeout_s=_TEMPLATE_TIMEOUT_S)

    def tokenize(self, texts: Sequence[str]) -> list[list[int]]:
        return self.call(tokenize, texts)

    def run(self, stimulus: Stimulus, fed: Activations | None = None) -> Activations:
        return self.call(compute, stimulus, fed)

    def __exit__(self, *_: object) -> None:
        self._worker.close()
