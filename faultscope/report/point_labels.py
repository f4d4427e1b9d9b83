"""Naming the points of a plot, so that no name covers another name or a point."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# In typographic points, from the point to its name's corner.
_RIGHT, _UP = 7, 3
_STEP, _MOST_STEPS = 3, 80
# The room that a point's mark takes, and that between two names.
_MARK_PIXELS, _GAP_PIXELS = 5, 1
_LEADER = {"arrowstyle": "-", "color": "#aab2bb", "lw": 0.5, "shrinkA": 1, "shrinkB": 3}


def label_points(
    figure: "Figure", axes: "Axes", points: Sequence[tuple[float, float]], labels: Sequence[str]
) -> None:
    """Write each name right of its point, or else as near as there is room, with a line to it.

    Call it last, since it fixes the figure's layout.
    """
    from matplotlib.transforms import Bbox

    texts = [
        axes.annotate(label, point, xytext=(_RIGHT, _UP), textcoords="offset points", fontsize=8)
        for point, label in zip(points, labels, strict=True)
    ]
    figure.draw_without_rendering()
    figure.set_layout_engine("none")
    taken = [Bbox([pixel, pixel]).padded(_MARK_PIXELS) for pixel in axes.transData.transform(points)]
    shifts = sorted(range(-_STEP * _MOST_STEPS, _STEP * _MOST_STEPS, _STEP), key=lambda up: (abs(up), -up))
    for point, text in zip(points, texts, strict=True):
        unshifted = text.get_window_extent()
        boxes = ((up, unshifted.translated(0, up * figure.dpi / 72)) for up in shifts)
        inside = ((up, box) for up, box in boxes if axes.bbox.y0 < box.y0 and box.y1 < figure.bbox.y1)
        up = next((up for up, box in inside if not box.count_overlaps(taken)), 0)
        text.xyann = (_RIGHT, _UP + up)
        taken.append(text.get_window_extent().padded(_GAP_PIXELS))
        if up:
            axes.annotate("", point, (_RIGHT, 2 * _UP + up), textcoords="offset points", arrowprops=_LEADER)
