"""The benchmarks' large model predicts as its source does."""

import numpy as np
import pytest

from benchmarks.large_model import large_model
from faultscope import Session


@pytest.mark.parametrize("times", [2, 3])
def test_a_widened_model_gives_its_sources_logits(tiny, tmp_path, times):
    wide = large_model(tiny, tmp_path / "wide.gguf", times)
    assert wide.stat().st_size > times * tiny.stat().st_size
    with Session(tiny, tokens=16, threads=1) as small, Session(wide, tokens=16, threads=1) as large:
        assert np.std(large.logits() - small.logits()) < 0.05 * np.std(small.logits())
