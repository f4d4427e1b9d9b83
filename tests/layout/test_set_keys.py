import numpy as np
import pytest

from faultscope import InputError, open_model, set_keys

pytestmark = pytest.mark.fast


def test_a_new_key_takes_the_type_of_its_value_even_from_numpy(tiny, tmp_path):
    keys = {"a.count": np.int64(3), "a.scale": np.float32(0.5), "a.flag": np.True_}
    copy = open_model(set_keys(tiny, keys, output=tmp_path / "copy.gguf").output)
    assert [repr(copy.metadata[key]) for key in keys] == ["3", "0.5", "True"]


@pytest.mark.parametrize("keys", [{"a.name": "text"}, {"a.count": None}, {3: 1}], ids=str)
def test_only_numbers_and_flags_can_be_set(tiny, tmp_path, keys):
    with pytest.raises(InputError, match="`keys` takes a dict in which each key is a string"):
        set_keys(tiny, keys, output=tmp_path / "copy.gguf")
