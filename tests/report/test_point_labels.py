import itertools

import pytest
from matplotlib.figure import Figure

from faultscope.report.point_labels import label_points

pytestmark = pytest.mark.fast

# A publisher's ladder crowds around four bits: each file's size in GB, and its KL.
LADDER = {
    "Q2_K": (3.0, 0.4),
    "IQ4_XS": (4.45, 0.036),
    "Q4_0": (4.68, 0.037),
    "IQ4_NL": (4.68, 0.035),
    "Q4_K_S": (4.69, 0.034),
    "Q4_K_M": (4.92, 0.030),
    "Q4_K_M-copy": (4.92, 0.030),
    "Q8_0": (8.5, 0.001),
}


def test_no_name_covers_another_or_a_point_and_a_lone_one_stays_by_its_point():
    figure = Figure((7.5, 4.2), layout="constrained")
    axes = figure.subplots()
    points = list(LADDER.values())
    axes.plot(*zip(*points, strict=True), "o")
    label_points(figure, axes, points, list(LADDER))
    figure.draw_without_rendering()
    names = {text.get_text(): text for text in axes.texts if text.get_text()}
    boxes = [text.get_window_extent() for text in names.values()]
    assert {name: text.xy for name, text in names.items()} == LADDER
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))
    assert not any(box.contains(*pixel) for box in boxes for pixel in axes.transData.transform(points))
    assert all(figure.bbox.contains(*corner) for box in boxes for corner in box.corners())
    led = {text.xy for text in axes.texts if text.arrow_patch}
    assert LADDER["Q4_K_M"] in led and not led & {LADDER["Q2_K"], LADDER["Q8_0"]}
