"""Copying a model with other values for some of its keys."""

from collections.abc import Mapping

import msgspec

from faultscope.base.arguments import checked
from faultscope.base.errors import InputError
from faultscope.base.files import StrPath, atomic_output
from faultscope.layout.container import open_model
from faultscope.layout.container.write import header_with_keys


class KeysSet(msgspec.Struct, frozen=True, kw_only=True):
    """A copy of a model in which some keys were set."""

    output: str
    keys: dict[str, int | float]
    before: dict[str, int | float | None]
    """None for a key that was added."""


@checked
def set_keys(
    model: StrPath, keys: Mapping[str, int | float | bool], *, output: StrPath, force: bool = False
) -> KeysSet:
    """Write a copy of a model in which some keys have these numbers or flags, as `check` advises.

    A key that is absent is added. Every tensor stays as it is, whatever its type.
    """
    opened = open_model(model)
    paths, (shard, *others) = opened.paths, opened.shards
    if others:
        raise InputError(
            f"{opened.name} is a set of shards. Merge them first, with `llama-gguf-split --merge`."
        )
    header = header_with_keys(shard, keys)
    with atomic_output(output, force=force, inputs=paths, like=paths[0]) as draft, draft.open("wb") as file:
        file.write(header)
        file.writelines(opened.chunks(shard.data_start))
    before = {key: value if isinstance(value := opened.get(key), int | float) else None for key in keys}
    return KeysSet(output=str(output), keys=dict(keys), before=before)
