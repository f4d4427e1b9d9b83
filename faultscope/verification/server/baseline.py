"""What a healthy server answered, as a small JSON file."""

import hashlib
from typing import Literal

import msgspec

from faultscope.base.errors import FormatError, InputError, option
from faultscope.base.files import StrPath, read_text
from faultscope.layout.container import Model
from faultscope.verification.server.predictions import Prediction

VERSION = 1


class _Versioned(msgspec.Struct, frozen=True, kw_only=True):
    format: Literal["faultscope server baseline"]
    version: int


class ServerBaseline(_Versioned, frozen=True, kw_only=True):
    header_sha256: str
    """Of the model whose server it was."""
    software: str
    served: str | None
    """The server's name for the model, where it has several."""
    identity: str | None
    template_sha256: str
    tolerance: float
    repeatable: bool
    """Whether it gave the same answers when it was asked in another way."""
    predictions: dict[str, Prediction]
    """By prompt."""
    sha256: str = ""
    """Of the rest, so that damage to this file is not laid on the server."""

    def digest(self) -> str:
        content = msgspec.json.encode(msgspec.structs.replace(self, sha256=""), order="sorted")
        return hashlib.sha256(content).hexdigest()

    def as_text(self) -> str:
        signed = msgspec.structs.replace(self, sha256=self.digest())
        return msgspec.json.format(msgspec.json.encode(signed), indent=1).decode() + "\n"


def header_sha256(model: Model) -> str:
    return hashlib.sha256(model.read(0, model.shards[0].table_end)).hexdigest()


def template_sha256(template: str) -> str:
    return hashlib.sha256(template.encode()).hexdigest()


def read_baseline(path: StrPath, model: Model) -> ServerBaseline:
    """Refuse one that is damaged, too new, or of another model."""
    text, again = read_text(path), f"Make one with {option('record')} while the server is healthy."
    try:
        version = msgspec.json.decode(text, type=_Versioned).version
        if version > VERSION:
            raise FormatError(f"{path} is a baseline of version {version}. Upgrade faultscope to read it.")
        baseline = msgspec.json.decode(text, type=ServerBaseline)
    except (msgspec.DecodeError, RecursionError) as error:
        raise FormatError(f"{path} is no baseline of a server ({error}). {again}") from None
    if baseline.sha256 != baseline.digest():
        raise FormatError(f"{path} was damaged or edited after it was recorded. {again}")
    if baseline.header_sha256 != header_sha256(model):
        raise InputError(
            f"{path} was recorded for another model than {model.name}, or before its header changed. {again}"
        )
    return baseline
