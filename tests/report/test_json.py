import json

import pytest

from faultscope.report.jsonout import to_json

pytestmark = pytest.mark.fast


def test_json_is_ascii_indented_and_has_null_for_what_is_not_finite():
    plain = {
        "empty": [[], {}],
        "names": ["café \U0001f600", "bad\udcff", '"\\'],
        "numbers": [1e-7, 2**70, -0.0],
    }
    for document in (plain, plain | {"names": plain["names"][::2]}):
        assert to_json(document) == json.dumps(document, indent=2)
    assert to_json({"kl": [float("nan"), float("-inf"), 1.5]}) == json.dumps(
        {"kl": [None, None, 1.5]}, indent=2
    )
