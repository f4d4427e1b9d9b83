"""A program written against the last release keeps working."""

import json
import lzma
from pathlib import Path

from tests.support.surface import surface

# What `python -m tests.support.surface` printed in the release.
RELEASED = Path(__file__).with_name("released-surface.json.xz")


def test_every_released_name_argument_field_and_flag_is_still_there():
    released = set(json.loads(lzma.decompress(RELEASED.read_bytes())))
    assert {
        "inject(bits=)",
        "CampaignReport.models.hard_rate.low",
        "faultscope check --seal VALUE",
    } < released
    assert sorted(released - set(surface())) == []
