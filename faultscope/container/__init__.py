"""Bytes to a read-only model: header, shards, limits and problems."""

from faultscope.container.header import read_array
from faultscope.container.model import Array, Entry, Model, Problem, Shard, Tensor, Value, ValueType
from faultscope.container.shards import load_model, open_model
from faultscope.files import shard_names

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
