"""Conversations to score: the user's JSON Lines of `messages`, or the built-in ones."""

import re
from importlib import resources
from typing import Any, NamedTuple

from faultscope.base.csv_text import LineError
from faultscope.base.errors import InputError, option
from faultscope.tasks.columns import Record
from faultscope.tasks.records import records_of

_EXAMPLE = '{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello."}]}'


class Reply(NamedTuple):
    """An assistant's turn, with all that led to it."""

    where: str
    """The file and line of its conversation."""
    history: list[dict[str, Any]]
    message: dict[str, Any]
    tools: Any


def built_in_conversations() -> str:
    return (resources.files(__package__) / "conversations.jsonl").read_text("utf-8")


def replies_in(text: str, name: str) -> tuple[Reply, ...]:
    """Every reply of every conversation. `name` stands for the text in messages."""
    if not re.match(r"\s*(\[\s*)?\{", text):
        raise InputError(f"With {option('chat')}, {name} must have a conversation on each line: {_EXAMPLE}")
    try:
        replies = tuple(reply for record in records_of(text) for reply in _replies(record, name))
    except LineError as error:
        raise InputError(f"{name}, {error}") from None
    if not replies:
        raise InputError(f"Only replies are scored, and {name} has no `assistant` message after another.")
    return replies


def _replies(record: Record, name: str) -> list[Reply]:
    values = dict(record.pairs)
    if not isinstance(values.get("messages"), list):
        raise LineError(record.line, f"it has no list of `messages`. A conversation is {_EXAMPLE}")
    messages = [_message(each, record.line) for each in values["messages"]]
    return [
        Reply(f"{name}, line {record.line:,}", messages[:index], message, values.get("tools"))
        for index, message in enumerate(messages)
        if index
        and message["role"] == "assistant"
        and (message["content"].strip() or "tool_calls" in message)
    ]


def _message(given: Any, line: int) -> dict[str, Any]:
    """With its content as one string, and without the empty keys that exports from tables add."""
    if not isinstance(given, dict) or not isinstance(given.get("role"), str):
        raise LineError(line, f"a message has no `role`. A conversation is {_EXAMPLE}")
    message = {key: value for key, value in given.items() if value not in (None, [])}
    content = message.get("content", "" if "tool_calls" in message else None)
    if isinstance(content, list) and all(
        isinstance(p, dict) and isinstance(p.get("text"), str) for p in content
    ):
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise LineError(line, f"the `content` of a message of {given['role']!r} is missing, or is not text.")
    return message | {"content": content}
