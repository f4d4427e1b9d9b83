"""The built-in tasks. Each is made from its answer, so the answer is right by construction."""

import hashlib
from collections.abc import Sequence
from typing import TypeVar

from faultscope.tasks.items import ChoiceTask, PromptTask, Task

T = TypeVar("T")

_EACH_KIND = 8
_ANSWER_TOKENS = 16
_WORDS = ("river", "candle", "tiger", "window", "pepper", "garden", "silver", "rocket", "violin", "basket")
_NAMES = ("Anna", "Ben", "Clara", "David", "Emma", "Frank", "Grace", "Henry")
_CITIES = ("Paris", "Tokyo", "Cairo", "Boston", "Madrid", "Sydney", "Berlin", "Dublin")

Question = tuple[str, Sequence[str]]
"""A prompt and four answers, the right one first."""


def built_in_tasks() -> tuple[Task, ...]:
    """Make tasks of copying, looking up and counting, in turn. Half offer choices, and half are open."""
    tasks: list[Task] = []
    for number in range(_EACH_KIND):
        for prompt, answers in (_copying(number), _looking_up(number), _counting(number)):
            line = len(tasks) + 1
            if number % 2:
                tasks.append(
                    PromptTask(line=line, prompt=prompt, answers=(answers[0],), max_tokens=_ANSWER_TOKENS)
                )
            else:
                choices = tuple(_shuffled(answers, line))
                tasks.append(
                    ChoiceTask(line=line, prompt=prompt, choices=choices, answer=choices.index(answers[0]))
                )
    return tuple(tasks)


def _copying(number: int) -> Question:
    words = _shuffled(_WORDS, number)
    pairs = [f"{words[2 * index]} {words[2 * index + 1]}" for index in range(4)]
    return f"The password is {pairs[0]}.\nQuestion: What is the password?\nAnswer:", pairs


def _looking_up(number: int) -> Question:
    names, cities = _shuffled(_NAMES, number)[:4], _shuffled(_CITIES, number)[:4]
    facts = _shuffled([f"{name} lives in {city}." for name, city in zip(names, cities, strict=True)], number)
    return f"{' '.join(facts)}\nFinish the sentence: {names[0]} lives in", cities


def _counting(number: int) -> Question:
    first = _shuffled(range(11, 90), "counts")[number]
    counted = ", ".join(str(first + step) for step in range(4))
    return f"Continue the sequence of numbers: {counted},", [str(first + step) for step in (4, 5, 6, 7)]


def _shuffled(things: Sequence[T], seed: object) -> list[T]:
    """Shuffle by a hash rather than a library's generator, so that no upgrade can change the tasks."""
    return sorted(things, key=lambda thing: hashlib.sha256(f"{seed} {thing}".encode()).digest())
