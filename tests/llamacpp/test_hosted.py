import os

import pytest

from faultscope.base.errors import EngineError
from faultscope.llamacpp.hosted import Hosted
from faultscope.llamacpp.process import WorkerDiedError


def test_a_hosted_object_keeps_its_state_until_a_death_and_stays_stopped_once_aborted():
    with Hosted(list, "ab") as letters:
        letters.call(list.append, "c")
        assert letters.call(len) == 3
        first = letters.pid
        letters.interrupt()
        with pytest.raises(WorkerDiedError):
            letters.call(len)
        assert letters.call(len) == 2 and letters.pid not in (first, os.getpid())
        letters.interrupt()
        assert letters.call_twice(len) == 2
        letters.abort()
        with pytest.raises(EngineError, match="stopped"):
            letters.call_twice(len)
