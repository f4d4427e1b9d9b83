"""What can go wrong on our side. What a fault does to a model is a value, never one of these."""

import contextlib
import os
from collections.abc import Iterator

# In the environment, so that worker processes word their messages alike.
_ON_COMMAND_LINE = "FAULTSCOPE_NAMES_FLAGS"


class FaultscopeError(Exception):
    """The job could not be done. The message says where, what was found and what to do."""


class InputError(FaultscopeError):
    """An argument, a spec or a text can't be used as given."""


class SourceError(FaultscopeError):
    """A file can't be found, read or fetched."""


class FormatError(FaultscopeError):
    """A file's bytes are not what its format requires."""


class OutputError(FaultscopeError):
    """An output can't be written, or writing it would destroy something."""


class EngineError(FaultscopeError):
    """llama.cpp can't do what was asked with a model that has no injected fault."""


class FunctionError(FaultscopeError):
    """A user's fault model, metric or defence raised, hung or returned the wrong kind of thing."""


def option(argument: str, flag: str | None = None) -> str:
    """What a message calls an option: `gpu_layers` in Python, and --gpu-layers on the command line."""
    if _ON_COMMAND_LINE in os.environ:
        return flag or f"--{argument.replace('_', '-')}"
    return f"`{argument}`"


@contextlib.contextmanager
def naming_flags() -> Iterator[None]:
    """Within this, messages speak to a user of the command line."""
    os.environ[_ON_COMMAND_LINE] = "1"
    try:
        yield
    finally:
        os.environ.pop(_ON_COMMAND_LINE, None)
