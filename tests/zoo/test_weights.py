"""A checkpoint's tensors are read as the safetensors library reads them, and a broken file is refused."""

import json

import numpy as np
import pytest

from faultscope import FormatError
from faultscope.zoo.weights import stored_tensors

pytestmark = pytest.mark.fast

SOUND = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_values_are_those_that_the_library_wrote(tmp_path, dtype):
    save_file = pytest.importorskip("safetensors.numpy", exc_type=ImportError).save_file
    values = {
        "b": np.arange(6).reshape(2, 3).astype(dtype),
        "a": np.array(2.5, dtype),
        "none": np.zeros((0, 2), dtype),
    }
    save_file(values | {"mask": np.ones(3, bool)}, tmp_path / "model.safetensors", {"format": "pt"})
    found = {tensor.name: tensor for tensor in stored_tensors(tmp_path)}
    assert list(found) == ["a", "b", "mask", "none"]
    assert all(np.array_equal(found[name].load(), values[name]) for name in values)
    assert found["mask"].equals(found["mask"]) and not found["mask"].equals(found["b"])


@pytest.mark.parametrize(
    ("header", "n_bytes"),
    [
        ({"a": SOUND}, 7),
        ({"a": SOUND}, 9),
        ({"a": SOUND, "b": SOUND}, 8),
        ({"a": SOUND | {"data_offsets": [4, 12]}}, 12),
        ({"a": SOUND | {"data_offsets": [-8, 0]}}, 0),
        ({"a": SOUND | {"shape": [3]}}, 8),
        ({"a": SOUND | {"shape": [-1, -2]}}, 8),
        ({"a": SOUND | {"data_offsets": [0]}}, 8),
        ({"a": SOUND | {"dtype": ["F32"]}}, 8),
        ({"a": {}}, 8),
        ([], 0),
    ],
)
def test_a_header_that_does_not_fit_its_file_is_refused(tmp_path, header, n_bytes):
    text = json.dumps(header).encode()
    (tmp_path / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + bytes(n_bytes))
    with pytest.raises(FormatError, match="truncated, damaged or no safetensors file"):
        stored_tensors(tmp_path)
