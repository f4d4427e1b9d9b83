"""For tests that make many seals."""

import hashlib
import os

import pytest

from faultscope.integrity.rules.builtin import find_damage
from faultscope.integrity.seal import sealing
from faultscope.integrity.seal.file import open_seal


@pytest.fixture(scope="module")
def no_loader():
    """`seal` without asking llama.cpp about the model, which costs a process each time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sealing, "find_damage", lambda model, loader: find_damage(model))
        yield


def drop_from_cache(path):
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def as_version_1(path):
    """Rewrite a seal as the first releases wrote it: the same code, with no origin and no armour."""
    made = open_seal(path)
    code = made.content.read(0, made.geometry.code_bytes - 32)
    code = code[:8] + (1).to_bytes(4, "little") + code[12:]
    path.write_bytes(code + hashlib.sha256(code).digest())
    return path
