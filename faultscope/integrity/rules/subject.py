"""What a rule is given: a model, with the slow facts that several rules need, each worked out once."""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from faultscope.integrity.findings import Finding
from faultscope.layout.bitmap import layer_of
from faultscope.layout.container import Model, Problem
from faultscope.layout.container.chat_template import TEMPLATE_KEY, Rendered, render
from faultscope.layout.container.model import EMBEDDING
from faultscope.layout.container.oddities import find_oddities
from faultscope.layout.container.vocabulary import TOKENS_KEY, Vocabulary
from faultscope.llamacpp.loader import Answer, Loader, Piece, Tokenizer
from faultscope.llamacpp.process import WorkerDiedError

Attachment = Literal["adapter", "projector"]

RENDER_TIMEOUT_S = 10.0
_MAX_TEMPLATES = 8
# llama.cpp also takes the name of a template that it has built in, such as `chatml`.
_TEMPLATE_NAME = re.compile(r"[\w.-]*")


def attachment_kind(model: Model) -> Attachment | None:
    if model.is_projector:
        return "projector"
    has_pairs = any(name.endswith((".lora_a", ".lora_b")) for name in model.by_name)
    declared = model.get("general.type") == "adapter" and model.architecture != "controlvector"
    return "adapter" if declared or (has_pairs and EMBEDDING not in model.by_name) else None


@dataclass(frozen=True)
class Subject:
    model: Model
    loader: Loader
    strict: bool = False

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.model)

    @cached_property
    def oddities(self) -> list[Problem]:
        return list(find_oddities(self.model))

    @cached_property
    def attachment(self) -> Attachment | None:
        return attachment_kind(self.model)

    @property
    def opens(self) -> bool:
        """Whether llama.cpp may open the file, for all that the header shows."""
        return self.model.has_only_surplus and all(oddity.kind == "garbled_name" for oddity in self.oddities)

    @property
    def is_main_model(self) -> bool:
        """Whether it claims to be something that llama.cpp loads by itself, if only a vocabulary."""
        model = self.model
        if self.attachment or model.architecture == "controlvector" or model.get("general.type") == "imatrix":
            return False
        claims_it = "general.architecture" in model.metadata or TOKENS_KEY in model.metadata
        return claims_it and not self.holds_only_draft_layers

    @cached_property
    def holds_only_draft_layers(self) -> bool:
        """Whether the file has only layers that predict further tokens, which may ship by themselves."""
        model = self.model
        declared = model.hyperparameter("block_count") or 0
        drafts = range(declared - (model.hyperparameter("nextn_predict_layers") or 0), declared)
        present = {layer_of(name) for name in model.by_name if name.startswith("blk.")}
        return (
            bool(present)
            and drafts.start > 0
            and all(layer is not None and layer in drafts for layer in present)
        )

    @cached_property
    def answer(self) -> Answer | None:
        """What llama.cpp's loader says. None if the header alone shows that it would refuse."""
        return self.loader.ask(self.model) if self.is_main_model and self.opens else None

    @property
    def computes(self) -> bool:
        """Whether llama.cpp loads the model and builds its graph."""
        return bool(self.answer and not self.answer.refusal and not self.answer.graph_failure)

    @contextlib.contextmanager
    def asking_meanwhile(self) -> Iterator[None]:
        """Get the `answer` while the block does work that needs no loader."""
        with ThreadPoolExecutor(1) as thread:
            asking = thread.submit(lambda: self.answer)
            try:
                yield
                asking.result()
            except BaseException:
                self.loader.interrupt()
                thread.shutdown()
                # The next model would be blamed for the dead worker.
                self.loader.close()
                raise

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self.answer.tokenizer if self.answer else None

    def tokenize(self, text: str) -> list[Piece]:
        """Tokenize as a chat runtime would. Empty if llama.cpp can't."""
        return self.loader.tokenize(self.model, text) if text and self.tokenizer else []

    @cached_property
    def chats(self) -> dict[str, Rendered]:
        """A short conversation in each of the model's chat templates, by key."""
        if not self.answer:
            return {}
        templates = [
            (key, entry.value)
            for key, entry in self.model.metadata.items()
            if key == TEMPLATE_KEY or key.startswith(f"{TEMPLATE_KEY}.")
            if isinstance(entry.value, str) and not _TEMPLATE_NAME.fullmatch(entry.value.strip())
        ]
        return {key: self._rendered(template) for key, template in sorted(templates)[:_MAX_TEMPLATES]}

    def _rendered(self, template: str) -> Rendered:
        texts = {"bos_token": "", "eos_token": ""}
        if self.tokenizer:
            for name, token_id in (("bos_token", self.tokenizer.bos), ("eos_token", self.tokenizer.eos)):
                if token_id is not None:
                    texts[name] = self.vocabulary.token(token_id).text or ""
        try:
            return self.loader.run(render, template, texts, timeout_s=RENDER_TIMEOUT_S)
        except WorkerDiedError as error:
            late = f"it did not finish in {RENDER_TIMEOUT_S:g} s"
            return Rendered(error=late if error.timed_out else "it crashed the process that rendered it")


Rule = Callable[[Subject], Iterable[Finding]]


def apply_rules(rules: Iterable[Rule], subject: Subject) -> list[Finding]:
    return [finding for rule in rules for finding in rule(subject)]
