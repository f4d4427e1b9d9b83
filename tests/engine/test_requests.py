"""What a worker is sent."""

from dataclasses import dataclass, field
from functools import cached_property

import pytest

from faultscope.llamacpp.process import Worker

pytestmark = pytest.mark.fast


class Meddler:
    """Does what another thread may do while its owner is being pickled."""

    def __reduce__(self):
        return int, (self.owner.doubled,)


@dataclass(frozen=True)
class Owner:
    meddler: Meddler = field(default_factory=Meddler)
    number: int = 21

    @cached_property
    def doubled(self):
        return 2 * self.number


def test_an_argument_may_fill_a_cached_property_while_it_is_sent():
    owner = Owner()
    owner.meddler.owner = owner
    with Worker() as worker:
        assert worker.call(vars, owner) == {"meddler": 42, "number": 21}
