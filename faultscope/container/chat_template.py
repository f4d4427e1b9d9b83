"""Rendering a chat template as chat runtimes do. It is a stranger's program, so use this inside a worker.

Jinja's sandbox keeps it from the system, a limit keeps it from the memory, and the worker's owner keeps time.
"""

import datetime
import itertools
import json
from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox

from faultscope.memory import memory_cap

TEMPLATE_KEY = "tokenizer.chat_template"
QUESTION, REPLY, FOLLOW_UP = "Which bird is that", "That is a wren", "And where does it nest"

# Some templates print the date, and a prompt must not depend on when it was rendered.
_TODAY = datetime.datetime(2025, 1, 1)
# Some runtimes leave these undefined when there are no tools, and others don't.
_EXTRAS: tuple[Mapping[str, object], ...] = (
    {},
    {"tools": None, "documents": None, "functions": "", "datetime": str(_TODAY)},
)
_MAX_EXTRA_MEMORY_BYTES = 1 << 29
_MAX_OUTPUT_CHARACTERS = 1 << 20
_MAX_ERROR_CHARACTERS = 200


class Rendered(NamedTuple):
    """Conversations as a template spells them, or why it can't. One that it declines has neither."""

    error: str | None = None
    parsed: bool = True
    asked: str | None = None
    """The question alone."""
    replied: str | None = None
    """The question and the reply."""
    continued: str | None = None
    """The question, the reply and the follow-up."""


class _DeclinedError(Exception):
    """The template says that it doesn't support this conversation."""


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its content."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it so)

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def render(template: str, variables: Mapping[str, str]) -> Rendered:
    with memory_cap(_MAX_EXTRA_MEMORY_BYTES):
        try:
            compiled = _environment().from_string(template, globals=dict(variables))
        except jinja2.TemplateSyntaxError as error:
            return Rendered(error=f"{_short(error.message)} (line {error.lineno})", parsed=False)
        except (MemoryError, RecursionError, SyntaxError, ValueError) as error:
            return Rendered(error=_short(error), parsed=False)
        attempts = []
        for in_parts, extras in itertools.product((False, True), _EXTRAS):
            attempts.append(_conversations(compiled, extras, in_parts=in_parts))
            if QUESTION in (attempts[-1].asked or ""):
                return attempts[-1]
    return next((attempt for attempt in attempts if not attempt.error), attempts[0])


def _conversations(template: jinja2.Template, extras: Mapping[str, object], *, in_parts: bool) -> Rendered:
    """Templates for images take a message's content as a list of parts, and others as a string."""
    turns = (("user", QUESTION), ("assistant", REPLY), ("user", FOLLOW_UP))
    texts: list[str | None] = []
    for length in (1, 2, 3):
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if in_parts else text}
            for role, text in turns[:length]
        ]
        try:
            text = template.render(extras, messages=messages, add_generation_prompt=length != 2)
        except _DeclinedError:
            texts.append(None)
        except Exception as error:  # A template can raise whatever Python can.
            # Templates for speech call functions that only llama.cpp's speech tools give them.
            return Rendered() if str(error).startswith("'tts_") else Rendered(error=_short(error))
        else:
            if len(text) > _MAX_OUTPUT_CHARACTERS:
                return Rendered(error=f"it writes {len(text):,} characters for {length} short turns")
            texts.append(text)
    return Rendered(asked=texts[0], replied=texts[1], continued=texts[2])


def _environment() -> jinja2.Environment:
    def decline(*_: object) -> NoReturn:
        raise _DeclinedError

    def to_json(value: Any, *_: object, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=False, indent=options.get("indent"))

    environment = jinja2.sandbox.SandboxedEnvironment(
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=[_GenerationTag, jinja2.ext.loopcontrols, jinja2.ext.do],
    )
    environment.filters |= {"tojson": to_json, "from_json": json.loads}
    environment.globals |= {"raise_exception": decline, "strftime_now": _TODAY.strftime}
    return environment


def _short(error: object) -> str:
    return (str(error) or type(error).__name__)[:_MAX_ERROR_CHARACTERS].rstrip(".")
