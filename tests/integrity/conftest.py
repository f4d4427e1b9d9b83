import numpy as np
import pytest

from faultscope.container import open_model
from faultscope.llamacpp.codec import encode
from faultscope.quants import type_by_name
from tests.support.ggufs import Raw, gguf_bytes


@pytest.fixture
def one_tensor(tmp_path):
    """`one_tensor(values, "Q4_0")` is a model that holds just those values, quantized by ggml."""

    def write(values, quant, name="blk.0.ffn_up.weight"):
        kind = type_by_name(quant)
        rows = np.atleast_2d(values).astype(np.float32)
        importance = np.ones(rows.shape[1]) if quant.startswith("IQ") else None
        tensor = Raw(name, values.shape[::-1], kind.id, encode(kind, rows, importance).tobytes())
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.gguf"
        path.write_bytes(gguf_bytes({}, [tensor]))
        return open_model(path)

    return write


@pytest.fixture
def saved(tmp_path):
    def save(data, name="damaged.gguf"):
        (tmp_path / name).write_bytes(data)
        return tmp_path / name

    return save
