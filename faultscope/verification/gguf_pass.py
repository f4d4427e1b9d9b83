"""What a GGUF's side does inside its worker: tokenize, and compute a pass whose layers are noted and fed."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from faultscope.base.errors import EngineError
from faultscope.layout.container import Model
from faultscope.llamacpp.bindings import GgmlTensor, llama
from faultscope.llamacpp.graph import read_array, write_bytes
from faultscope.llamacpp.runtime import LoadedModel, Overrides, batch_of
from faultscope.llamacpp.settings import Settings
from faultscope.llamacpp.watched import WatchedContext, Watcher
from faultscope.verification.sides import Activations, Stimulus

_LAYER_OUTPUT = re.compile(rb"l_out-(\d+)")
_vocabulary: list[LoadedModel] = []


class SpecialTokens(NamedTuple):
    """What llama.cpp makes of a vocabulary's keys, after its defaults and its corrections."""

    bos: int | None
    eos: int | None
    opening: list[int]
    """What it puts before every text."""
    ending: frozenset[int]
    """The tokens that end generation."""


def _loaded_vocabulary(model: Model, settings: Settings) -> LoadedModel:
    if not _vocabulary:
        _vocabulary.append(LoadedModel(model.files, settings, vocabulary_only=True))
    return _vocabulary[0]


def special_tokens(model: Model, settings: Settings) -> SpecialTokens:
    loaded = _loaded_vocabulary(model, settings)
    vocabulary = llama().llama_model_get_vocab(loaded.handle)
    bos, eos = llama().llama_vocab_bos(vocabulary), llama().llama_vocab_eos(vocabulary)
    return SpecialTokens(
        bos=bos if bos >= 0 else None,
        eos=eos if eos >= 0 else None,
        opening=loaded.tokenize(""),
        ending=frozenset(filter(loaded.ends_generation, range(loaded.vocabulary_size))),
    )


def tokenize(
    model: Model, settings: Settings, texts: Sequence[str], overrides: Overrides | None = None
) -> list[list[int]]:
    """With `overrides`, as if some keys had other values."""
    if not overrides:
        return _tokenized(_loaded_vocabulary(model, settings), texts)
    with LoadedModel(model.files, settings, vocabulary_only=True, overrides=overrides) as loaded:
        return _tokenized(loaded, texts)


def _tokenized(loaded: LoadedModel, texts: Sequence[str]) -> list[list[int]]:
    n_opening = len(loaded.tokenize(""))
    return [loaded.tokenize(text, special=True)[n_opening:] for text in texts]


@contextlib.contextmanager
def watched_context(model: Model, settings: Settings, n_tokens: int) -> Iterator[WatchedContext]:
    with (
        LoadedModel(model.files, settings, mapped=True) as loaded,
        WatchedContext(loaded, n_tokens) as context,
    ):
        yield context


def compute(model: Model, settings: Settings, stimulus: Stimulus, fed: Activations | None) -> Activations:
    with watched_context(model, settings, len(stimulus.tokens)) as context:
        return watched_pass(context, stimulus, fed)


def watched_pass(
    context: WatchedContext, stimulus: Stimulus, fed: Activations | None, watchers: Sequence[Watcher] = ()
) -> Activations:
    """Decode from an empty cache. `watchers` see a layer's output before it is noted and replaced."""
    outputs: dict[int, NDArray[np.float32]] = {}

    def note(_: int, address: int) -> None:
        layer = output_layer(address)
        assert layer is not None
        values = read_array(address)
        outputs[layer] = values.reshape(-1, values.shape[-1])
        if fed and layer < len(fed.layers):
            write_bytes(address, fed.layers[layer][-len(outputs[layer]) :])

    context.clear()
    layers = Watcher(lambda _, address: output_layer(address) is not None, note)
    logits = context.decode_watched(batch_of(stimulus.tokens, 0, stimulus.logits_from), [*watchers, layers])
    if not outputs or sorted(outputs) != list(range(len(outputs))):
        raise EngineError("llama.cpp doesn't mark each layer's output in this architecture's graph.")
    return Activations([outputs[layer] for layer in sorted(outputs)], logits.copy())


def output_layer(address: int) -> int | None:
    """The layer whose output a node is."""
    match = _LAYER_OUTPUT.fullmatch(GgmlTensor.from_address(address).name)
    return int(match[1]) if match else None
