"""The losses that metrics read."""

import numpy as np
import pytest

from faultscope.engine.metrics.logits import Pass, Reference

pytestmark = pytest.mark.fast


def test_losses_keep_the_digits_that_stored_readings_were_made_from():
    rng = np.random.default_rng(0)
    windows, logits = rng.integers(5000, size=(2, 4)).tolist(), rng.normal(0, 3, (2, 4, 5000)).astype("f4")
    logits[1, 1, 7] = -np.inf
    losses = Pass(windows, logits).losses
    assert np.isnan(losses).tolist() == [False] * 4 + [True, False]
    for row, token, loss in zip(logits[0], windows[0][1:], losses, strict=False):
        total = np.exp(row - row.max()).sum(dtype=np.float64)
        assert loss == float(row.max()) - float(row[token]) + np.log(total)
    assert losses[:3] == pytest.approx(Reference(logits[0], windows[0][1:]).clean.nll, abs=1e-6)
