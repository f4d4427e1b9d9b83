"""What llama.cpp takes for a key that a file lacks. It depends on the architecture, so llama.cpp is asked."""

import contextlib

import msgspec

from faultscope.base.errors import EngineError
from faultscope.compare.records import KeyChange
from faultscope.layout.container import Model
from faultscope.llamacpp.loader import Answer, Loader
from faultscope.llamacpp.log import logged_keys

_ADDS_BOS, _ADDS_EOS = "tokenizer.ggml.add_bos_token", "tokenizer.ggml.add_eos_token"


def with_assumptions(a: Model, b: Model, changes: list[KeyChange]) -> list[KeyChange]:
    """The changes with `assumed` filled in. llama.cpp is started only if it may have something to tell."""
    assumed: dict[str, str] = {}
    with Loader() as loader:
        for model, other_has_it in ((a, "only_b"), (b, "only_a")):
            askable = {*logged_keys(model.architecture), _ADDS_BOS, _ADDS_EOS}
            absent = [c.key for c in changes if c.change == other_has_it and c.key in askable]
            if absent and not model.problems:
                with contextlib.suppress(EngineError):
                    values = _settled_values(model, loader.ask(model))
                    assumed |= {key: values[key] for key in absent if key in values}
    return [msgspec.structs.replace(change, assumed=assumed.get(change.key)) for change in changes]


def _settled_values(model: Model, answer: Answer) -> dict[str, str]:
    values = answer.log.settled_values(model.architecture)
    if answer.tokenizer:
        values |= {_ADDS_BOS: str(answer.tokenizer.adds_bos), _ADDS_EOS: str(answer.tokenizer.adds_eos)}
    return values
