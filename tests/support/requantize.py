"""Copies of an F16 model with chosen matrices in other types, made without llama.cpp's recipes."""

import gguf
import numpy as np

from faultscope.layout.quants import type_by_name
from faultscope.llamacpp.codec import encode
from tests.support.rewrite import rewrite


def requantize(source, out, kind, *, only=None, edit=None, keys=None):
    """Store every F16 tensor, or `only` some, as `kind`. `edit` maps names to changes of their weights."""

    def convert(tensors):
        for name, (data, stored) in tensors.items():
            if stored == gguf.GGMLQuantizationType.F16 and (only is None or name in only):
                weights = (edit or {}).get(name, np.asarray)(data.astype(np.float32))
                blocks = encode(type_by_name(kind), weights.reshape(-1, data.shape[-1]))
                tensors[name] = (blocks.reshape(*data.shape[:-1], -1), gguf.GGMLQuantizationType[kind])
        return tensors

    return rewrite(source, out, tensors=convert, keys=keys)
