"""Rendering a chat template as llama-server does. It is a stranger's program, so use this inside a worker.

It can reach nothing but its own values, a limit keeps it from the memory, and the worker's owner keeps time.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from faultscope.base.system import system
from faultscope.layout.container.jinja.runtime import UnknownFunctionError, run
from faultscope.layout.container.jinja.syntax import SyntaxNode, TemplateError, parse
from faultscope.layout.container.jinja.values import TODAY, DeclinedError, decoded

TEMPLATE_KEY = "tokenizer.chat_template"
QUESTION, REPLY, FOLLOW_UP = "Which bird is that", "That is a wren", "And where does it nest"

Message = Mapping[str, object]

_SYSTEM: Message = {"role": "system", "content": "Be brief"}
_ASK: Message = {"role": "user", "content": QUESTION}
_REPLY: Message = {"role": "assistant", "content": REPLY}
_FOLLOW_UP: Message = {"role": "user", "content": FOLLOW_UP}
# Templates for images take every message's content as a list of parts. Those for translation take the
# user's so, with two languages that llama.cpp fills in.
_ROLES_IN_PARTS = ((), ("system", "user", "assistant"), ("user",))
_LANGUAGES = {"source_lang_code": "en-GB", "target_lang_code": "en-GB"}
_THOUGHT = "It is small and brown"
_FAILURES = (TemplateError, MemoryError, RecursionError, TypeError, ValueError, ArithmeticError)
_MAX_EXTRA_MEMORY_BYTES = 1 << 29
_MAX_OUTPUT_CHARACTERS = 1 << 20
_MAX_ERROR_CHARACTERS = 200


class Rendered(NamedTuple):
    """Conversations as a template spells them, or why it can't. One that it declines is None."""

    error: str | None = None
    parsed: bool = True
    asked: str | None = None
    """The question alone."""
    unprompted: str | None = None
    """The same without `add_generation_prompt`."""
    replied: str | None = None
    """The question and the reply."""
    continued: str | None = None
    """The question, the reply and the follow-up."""


class Prompt(NamedTuple):
    """A conversation as a template spells it, or why the template won't."""

    text: str | None
    refusal: str | None = None


def dates(day: datetime) -> dict[str, str]:
    """The variables in which llama.cpp tells a template the day."""
    return {"datetime": f"{day:%b %d %Y}", "date_string": f"{day:%d %b %Y}"}


def render(template: str, variables: Mapping[str, str]) -> Rendered:
    given = dates(TODAY) | {name: _as_bytes(text) for name, text in variables.items()}
    with system.memory_cap(_MAX_EXTRA_MEMORY_BYTES):
        try:
            parsed = parse(_as_bytes(template))
        except _FAILURES as error:
            return Rendered(error=_short(error), parsed=False)
        attempts = []
        for in_parts in _ROLES_IN_PARTS:
            attempts.append(_conversations(parsed, given, in_parts))
            asked = attempts[-1].asked or ""
            if QUESTION in asked and f"'text': '{QUESTION}" not in asked and not attempts[-1].error:
                return attempts[-1]
    return attempts[0]


def spell(template: str, variables: Mapping[str, object]) -> Prompt:
    """One conversation's prompt as of today. `variables` has its messages."""
    now = datetime.now()
    with system.memory_cap(_MAX_EXTRA_MEMORY_BYTES):
        try:
            given = {**dates(now), "strftime_now": now.strftime, **_all_as_bytes(variables)}
            text = run(parse(_as_bytes(template)), given)
        except (DeclinedError, *_FAILURES) as error:
            return Prompt(None, f"its template raises '{_short(error)}'")
    return Prompt(decoded(text[:_MAX_OUTPUT_CHARACTERS]))


def _conversations(
    template: Sequence[SyntaxNode], variables: Mapping[str, object], in_parts: Sequence[str]
) -> Rendered:
    refusals: list[DeclinedError] = []

    def spelt(turns: Sequence[Message], **flags: bool) -> str | None:
        messages = [_with_parts(turn) if turn["role"] in in_parts else dict(turn) for turn in turns]
        try:
            text = run(template, {**variables, **flags, "messages": messages})
        except DeclinedError as refusal:
            refusals.append(refusal)
            return None
        if len(text) > _MAX_OUTPUT_CHARACTERS:
            raise TemplateError(f"it writes {len(text):,} characters for {len(turns)} short turns")
        return decoded(text)

    try:
        unprompted = functools.partial(spelt, enable_thinking=_supports_thinking(spelt))
        prompted = functools.partial(unprompted, add_generation_prompt=True)
        # Some templates demand a reply's reasoning, which llama.cpp then gives as empty.
        reply = _REPLY if prompted([_ASK, _REPLY, _FOLLOW_UP]) else {**_REPLY, "reasoning_content": ""}
        rendered = Rendered(
            asked=prompted([_ASK]),
            unprompted=unprompted([_ASK]),
            replied=unprompted([_ASK, reply]),
            continued=prompted([_ASK, reply, _FOLLOW_UP]),
        )
        # llama-server tries this one as it starts, and leaves the system's turn out for some templates.
        if prompted([_SYSTEM, _ASK, reply, _FOLLOW_UP]) is None and rendered.continued is None:
            return rendered._replace(error=f"it raises '{_short(refusals[-1])}'")
    except _FAILURES as error:
        # Templates for speech call functions that only llama.cpp's speech tools give them.
        if isinstance(error, UnknownFunctionError) and error.name.startswith("tts_"):
            return Rendered()
        return Rendered(error=_short(error))
    return rendered


def _supports_thinking(spelt: Callable[..., str | None]) -> bool:
    """Whether llama-server would enable thinking: if it changes how a reply opens, or reasoning is shown."""
    with contextlib.suppress(*_FAILURES):
        openings = {
            (spelt([_ASK], add_generation_prompt=True, enable_thinking=on) or "").partition(QUESTION)[2]
            for on in (False, True)
        }
        reasoned = [_ASK, {**_REPLY, "reasoning_content": _THOUGHT}]
        return len(openings) > 1 or _THOUGHT in (spelt(reasoned, enable_thinking=True) or "")
    return False


def _with_parts(message: Message) -> Message:
    part = {"type": "text", "text": message["content"], **_LANGUAGES}
    return {**message, "content": [part]}


def _as_bytes(text: str) -> str:
    return text.encode(errors="replace").decode("latin-1")


def _all_as_bytes(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _all_as_bytes(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_all_as_bytes(item) for item in value]
    return _as_bytes(value) if isinstance(value, str) else value


def _short(error: Exception) -> str:
    return (decoded(str(error)) or type(error).__name__)[:_MAX_ERROR_CHARACTERS].rstrip(".")
