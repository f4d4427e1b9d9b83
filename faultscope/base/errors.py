"""What can go wrong on our side. What a fault does to a model is a value, never one of these."""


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


class BuildError(FaultscopeError):
    """A build of llama.cpp can't be found or driven. It is no EngineError, since no model is to blame."""


class FunctionError(FaultscopeError):
    """A user's fault model, metric or defence raised, hung or returned the wrong kind of thing."""


def option(name: str) -> str:
    """How a message names an option: by its Python keyword. The command line shows the flag in its place."""
    return f"`{name}`"
