"""One job done on many models, in which a model that can't be done doesn't stop the rest."""

from collections.abc import Callable
from typing import Generic, TypeVar

import msgspec

from faultscope.base.errors import FaultscopeError
from faultscope.layout.container.discover import Found, Search, Skipped
from faultscope.llamacpp.builds import Build

T = TypeVar("T")


class Refusal(msgspec.Struct, frozen=True):
    model: str
    error: str


class Batch(msgspec.Struct, Generic[T], frozen=True, kw_only=True):
    """What `seal` or `repair` did with a list of models, a folder or a store."""

    models: tuple[T, ...]
    refused: tuple[Refusal, ...]
    skipped: tuple[Skipped, ...]
    llama_cpp: Build | None = None


def run_job(job: Callable[[Found], T | Skipped], search: Search, *, several: bool) -> T | Batch[T]:
    """Do a job on the models found. For a single one, its result or its error is the answer."""
    if not several:
        result = job(search.models[0])
        assert not isinstance(result, Skipped)
        return result
    done, refused, skipped = [], [], list(search.skipped)
    for found in search.models:
        try:
            result = job(found)
        except FaultscopeError as error:
            refused.append(Refusal(found.name, str(error)))
            continue
        if isinstance(result, Skipped):
            skipped.append(result)
        else:
            done.append(result)
    return Batch(models=tuple(done), refused=tuple(refused), skipped=tuple(skipped))
