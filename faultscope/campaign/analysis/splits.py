"""The ways in which a model's trials can be split: by what their cells are, or by where they struck."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from faultscope.base.arrays import Flags, Floats
from faultscope.base.errors import InputError
from faultscope.campaign.design.populations import population_of
from faultscope.campaign.design.strata import DesignCell
from faultscope.campaign.store.table import TrialTable
from faultscope.layout.bitmap import layer_of

STRATIFIED_KEYS = {"bit_class", "group", "error_rate", "fault"}
"""The design keeps their values apart from its first trials on."""

_CELL_KEYS = ("bit_class", "role", "rank", "type", "field", "in_head", "group", "error_rate")
_KEYS = (*_CELL_KEYS, "fault", "layer", "position")


class TrialSplit(NamedTuple):
    """A value for each trial, by which faults are grouped."""

    key: str
    labels: Sequence[Any]
    codes: Floats
    """For each trial, an index into `labels`, or NaN if it has no such value."""
    cells_with: Callable[[int], Flags]
    """The cells that may hold faults of a code."""

    def code_of(self, label: Any) -> int:
        if label not in self.labels:
            known = ", ".join(map(str, self.labels)) or "none"
            raise InputError(f"These faults have no {self.key} {label!r}. They have: {known}.")
        return self.labels.index(label)


def split_by(table: TrialTable, key: str) -> TrialSplit:
    """The split by one of the rows' columns."""
    if key in _CELL_KEYS:
        return split_by_cell(table, key, lambda cell: getattr(cell, key))
    if key == "fault":
        return split_by_cell(table, key, population_of(table.spec).fault_name)
    if key == "layer":
        return TrialSplit(
            key, _numbers(table.layer), table.layer, lambda layer: _cells_in_layer(table, layer)
        )
    if key == "position":
        return TrialSplit(key, _numbers(table.position), table.position, lambda _: _every_cell(table))
    raise InputError(f"Faults can't be told apart by {key!r}. The keys are {', '.join(_KEYS)}.")


def split_by_cell(table: TrialTable, key: str, label_of: Callable[[DesignCell], Any]) -> TrialSplit:
    """The split by something that a trial's cell tells. Numbers ascend, and names keep the cells' order."""
    of_cells = [label_of(cell) for cell in table.cells]
    labels = [label for label in dict.fromkeys(of_cells) if label is not None]
    if not any(isinstance(label, str) for label in labels):
        labels.sort()
    code_of = {label: code for code, label in enumerate(labels)}
    codes = np.array([code_of.get(label) for label in of_cells], np.float64)
    return TrialSplit(key, labels, codes[table.cell], lambda code: codes == code)


def split_into_bands(table: TrialTable, key: str, n_bands: int) -> TrialSplit:
    """The split into runs of neighbouring layers or positions, with labels such as `16-31`."""
    numbers = split_by(table, key)
    count = len(numbers.labels)
    width = math.ceil(count / n_bands)
    spans = [(first, min(first + width, count) - 1) for first in range(0, count, width)]
    labels = [f"{first}-{last}" if first < last else str(first) for first, last in spans]
    return TrialSplit(f"{key} band", labels, numbers.codes // width, lambda _: _every_cell(table))


def _numbers(column: Floats) -> range:
    return range(int(np.nanmax(column, initial=0)) + 1)


def _every_cell(table: TrialTable) -> Flags:
    return np.ones(len(table.cells), np.bool_)


def _cells_in_layer(table: TrialTable, layer: int) -> Flags:
    """The cells that may hold some of a layer: all, unless the design keeps the layers apart."""
    if table.spec.by == "layer":
        return np.array([cell.group == str(layer) for cell in table.cells])
    if table.spec.by == "tensor":
        return np.array([layer_of(cell.group or "") == layer for cell in table.cells])
    return _every_cell(table)
