"""For tests that make many seals."""

import pytest

from faultscope.integrity.check import find_damage
from faultscope.integrity.seal import sealing


@pytest.fixture(scope="module")
def no_loader():
    """`seal` without asking llama.cpp about the model, which costs a process each time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sealing, "find_damage", lambda model, loader: find_damage(model))
        yield
