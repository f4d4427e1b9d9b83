"""An argument is judged by its annotation, and the message says what is allowed."""

import math
from typing import Annotated, TypedDict, Unpack

import numpy as np
import pytest
from msgspec import Meta

from faultscope.base.arguments import Count, check_argument, checked
from faultscope.base.errors import InputError

pytestmark = pytest.mark.fast


@pytest.mark.parametrize(
    ("hint", "right", "wrong", "allowed"),
    [
        (Count, 1, 0, "a whole number of at least 1"),
        (Count | None, None, -(10**30), "a whole number of at least 1"),
        (Count, np.int64(3), True, "a whole number of at least 1"),
        (Annotated[int, Meta(ge=2, le=4096)], 4096, 10**30, "a whole number from 2 to 4,096"),
        (Annotated[float, Meta(gt=0, le=1e6)], 1, math.nan, "a number above 0 and at most 1,000,000"),
        (Annotated[float, Meta(ge=0.05, lt=1)], 0.05, 1, "a number of at least 0.05 and below 1"),
        (Annotated[float, Meta(ge=0, le=1, description="a share")], 0.8, 80, "a share"),
    ],
)
def test_a_range_is_held_and_worded(hint, right, wrong, allowed):
    check_argument("size", right, hint)
    with pytest.raises(InputError, match=f"^`size` takes {allowed}, not {wrong}"):
        check_argument("size", wrong, hint)


def test_a_range_holds_in_a_group_of_keywords():
    class Options(TypedDict, total=False):
        rounds: Count

    @checked
    def run(**options: Unpack[Options]):
        return options

    assert run(rounds=2) == {"rounds": 2}
    with pytest.raises(InputError, match="`rounds` takes a whole number of at least 1, not 0"):
        run(rounds=0)
