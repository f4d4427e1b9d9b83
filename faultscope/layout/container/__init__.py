"""Bytes to a read-only model: header, shards, limits and problems."""

from faultscope.base.files import shard_names
from faultscope.layout.container.header import read_array
from faultscope.layout.container.model import Array, Entry, Model, Problem, Shard, Tensor, Value, ValueType
from faultscope.layout.container.shards import load_model, open_model

__all__ = [
    "Array",
    "Entry",
    "Model",
    "Problem",
    "Shard",
    "Tensor",
    "Value",
    "ValueType",
    "load_model",
    "open_model",
    "read_array",
    "shard_names",
]
