"""Versions of a tiny model that differ by damage, by an edit or by other weights."""

import numpy as np

from faultscope.layout.bitmap import BitMap
from faultscope.layout.container import open_model
from faultscope.llamacpp.codec import decode, encode
from tests.support.ggufs import flipped


def overwritten(data, start, junk):
    return (data[:start] + junk + data[start + len(junk) :])[: len(data)]


def with_visible_flip(data, layout, block=7):
    """`layout` is a model with the same header as `data`."""
    return flipped(data, BitMap(open_model(layout)).address("blk.1.ffn_down.weight", block, "d", 14))


def with_harmless_flip(data, layout, block=3):
    return flipped(data, BitMap(open_model(layout)).address("blk.0.ffn_up.weight", block, "qs", 0))


def with_value(data, layout, key, value):
    """An edit in place, as gguf-set-metadata makes it. `value` is as long as the old one."""
    return overwritten(data, open_model(layout).metadata[key].end - len(value), value)


def with_weights(data, layout, name, change):
    """One tensor's weights put through a function, and quantized again."""
    model = open_model(layout)
    tensor = model.by_name[name]
    weights = decode(tensor.type, model.read_blocks(tensor)).reshape(tensor.n_rows, -1)
    return overwritten(data, tensor.byte_offset, encode(tensor.type, change(weights)).tobytes())


def tuned(weights, share=0.02):
    """With a merged update of rank 8."""
    rng = np.random.default_rng(0)
    update = rng.normal(size=(len(weights), 8)) @ rng.normal(size=(8, weights.shape[1]))
    return (weights + update * share * weights.std() / update.std()).astype(np.float32)


def with_new_rows(weights):
    """As when the rows of added tokens are set to the mean of the others."""
    weights[-3:] = weights.mean(axis=0)
    return weights
