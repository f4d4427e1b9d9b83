"""Tasks as one model's tokens. Choices are cut and scored as llama-perplexity does it."""

import itertools
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from faultscope.base.errors import InputError, option
from faultscope.engine.resident import Resident
from faultscope.engine.types import MAX_TOKENS
from faultscope.engine.windows import text_tokens
from faultscope.layout.container.chat_template import QUESTION, TEMPLATE_KEY, render
from faultscope.llamacpp.runtime import LoadedModel
from faultscope.tasks import ChoiceTask, PromptTask, TaskSet

# In WinoGrande the filled-in choice itself is scored only when no more tokens than this are left.
_FEW_TOKENS = 3
# All the choices of an item are decoded in one context.
_MAX_CELLS = 2 * MAX_TOKENS


class ChoiceItem(NamedTuple):
    task: ChoiceTask
    shared: list[int]
    """The tokens with which every choice begins."""
    endings: list[list[int]]
    scored: list[slice]
    """The part of each ending that its likelihood is averaged over."""

    @property
    def n_cells(self) -> int:
        return len(self.shared) + sum(map(len, self.endings))


class PromptItem(NamedTuple):
    task: PromptTask
    prompt: list[int]
    one_line: bool
    """Outside a chat no token ends the answer, so the end of its line does."""

    @property
    def n_cells(self) -> int:
        return len(self.prompt) + self.task.max_tokens


Item = ChoiceItem | PromptItem


def task_set(resident: Resident) -> TaskSet:
    if resident.probe.tasks is None:
        raise InputError(f"This fault strikes an item of a task set, so give {option('tasks')}.")
    return resident.probe.tasks


@cache
def item_of(resident: Resident, index: int) -> Item:
    tasks = task_set(resident)
    if not 0 <= index < len(tasks.items):
        raise InputError(f"The tasks are items 0 to {len(tasks.items) - 1:,}, not {index:,}.")
    task, tokenize = tasks.items[index], _tokenizer(resident)
    item: Item
    if isinstance(task, ChoiceTask):
        item = _choice_item(task, tokenize, resident.loaded, chat=tasks.chat)
        length = len(item.shared) + max(map(len, item.endings))
    else:
        one_line = not tasks.chat and not any("\n" in answer.strip() for answer in task.answers)
        item = PromptItem(task, tokenize(task.prompt, ""), one_line)
        length = item.n_cells
    limit = min(resident.model.hyperparameter("context_length") or MAX_TOKENS, MAX_TOKENS)
    if length <= limit and item.n_cells > _MAX_CELLS:
        raise InputError(
            f"{tasks.name}, line {task.line:,}: with all its choices the item takes {item.n_cells:,} tokens, "
            f"and the limit is {_MAX_CELLS:,}. Shorten it or leave it out."
        )
    if length > limit:
        raise InputError(
            f"{tasks.name}, line {task.line:,}: with its answer the item takes {length:,} tokens, and the "
            f"context of {resident.model.name} is limited to {limit:,}. Shorten it or leave it out."
        )
    return item


def check_items(resident: Resident) -> None:
    """Refuse a task set before any of it is run."""
    for index in range(len(task_set(resident).items)):
        item_of(resident, index)


@cache
def _tokenizer(resident: Resident) -> Callable[[str, str], list[int]]:
    """From a prompt and the text after it to their tokens."""
    loaded = resident.loaded
    if not task_set(resident).chat:
        return lambda prompt, following: text_tokens(loaded, prompt + following, resident.probe.reads_markers)
    turn = _chat_turn(resident)

    def in_chat(prompt: str, following: str) -> list[int]:
        return text_tokens(loaded, turn.replace(QUESTION, prompt.strip()) + following, reads_markers=True)

    return in_chat


def _chat_turn(resident: Resident) -> str:
    model = resident.model
    template = model.get(TEMPLATE_KEY)
    if not isinstance(template, str):
        raise InputError(f"{model.name} has no chat template. Leave out {option('chat')}.")
    ids = {name: model.get(f"tokenizer.ggml.{name}_id") for name in ("bos_token", "eos_token")}
    texts = {
        name: resident.loaded.detokenize([id_] if isinstance(id_, int) else []) for name, id_ in ids.items()
    }
    rendered = render(template, texts)
    if rendered.asked is None or QUESTION not in rendered.asked:
        reason = rendered.error or "it leaves out the user's message"
        raise InputError(f"The chat template of {model.name} fails: {reason}. Leave out {option('chat')}.")
    return rendered.asked


def _choice_item(
    task: ChoiceTask, tokenize: Callable[[str, str], list[int]], loaded: LoadedModel, *, chat: bool
) -> ChoiceItem:
    wholes = [tokenize(task.prompt, _following(task, choice, chat=chat)) for choice in task.choices]
    # Every choice keeps a token of its own, even one that is the beginning of another.
    columns = zip(*(whole[:-1] for whole in wholes), strict=False)
    n_shared = len(list(itertools.takewhile(lambda tokens: len(set(tokens)) == 1, columns)))
    shared = wholes[0][:n_shared] or [loaded.start_token()]
    endings = [whole[n_shared:] for whole in wholes]
    if task.rest is None:
        return ChoiceItem(task, shared, endings, [slice(None)] * len(endings))
    scored = []
    for choice, ending in zip(task.choices, endings, strict=True):
        start = 0
        if min(map(len, endings)) > _FEW_TOKENS:
            start = min(max(len(tokenize(task.prompt, choice)) - n_shared, 0), len(ending) - 1)
        # The full stop is left out.
        scored.append(slice(start, max(len(ending) - 1, start + 1)))
    return ChoiceItem(task, shared, endings, scored)


def _following(task: ChoiceTask, choice: str, *, chat: bool) -> str:
    if task.rest is not None:
        return choice + task.rest
    if chat:
        return choice.lstrip()
    return choice if task.prompt[-1].isspace() or choice[0].isspace() else f" {choice}"
