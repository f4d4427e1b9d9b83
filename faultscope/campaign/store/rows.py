"""The rows that a campaign exports, and a trial as the flat columns of a CSV file or a data frame."""

from collections.abc import Mapping
from typing import Any

import msgspec

from faultscope.engine import Outcome
from faultscope.engine.types import Readings, Status
from faultscope.faults import RunningFault
from faultscope.layout.quants import BitClass

ROWS_VERSION = 3


class TrialRow(msgspec.Struct, frozen=True, kw_only=True):
    """One trial. It holds nothing that differs between two runs of one spec on one kind of machine."""

    trial_id: int
    model: str
    bits: list[int]
    site: int | None
    """The bit that was drawn. The fields down to `in_head` describe it."""
    tensor: str | None
    role: str | None
    type: str | None
    layer: int | None
    block: int | None
    field: str | None
    field_bit: int | None
    bit_class: BitClass | None
    rank: int | None
    in_head: bool
    fault: str
    stratum: str
    population: int
    weight: float
    """`population` over the stratum's trials: how many bits this row stands for."""
    outcome: Outcome
    ppl_ratio: float | None
    kl_mean: float | None
    top1_changed: int | None
    nll: float | None
    identical: bool
    flat: bool
    retokenized: bool
    method: str | None
    worker_kind: str
    clean_nll: float
    floor_kl: float
    alarms: dict[str, bool]
    version: int = 1
    """Of the rows' format. Version 1 has none of the fields from here on."""
    sha256: str | None = None
    seed: int | None = None
    drawn_from: str | None = None
    """The population, in words."""
    group: str | None = None
    value_before: float | int | None = None
    value_after: float | int | None = None
    """The number that holds the site. None outside blocks, and where it is not finite."""
    position: int | None = None
    step: int | None = None
    element: int | None = None
    running_fault: RunningFault | None = None
    metrics: dict[str, Readings] = {}
    lanes: int = 1
    """The width that it was run at, which a replay needs to give the same figures."""


class EvidenceRow(msgspec.Struct, frozen=True, kw_only=True):
    """A count of bits, or one pass. docs/reference/formats.md says which columns each kind has."""

    model: str
    kind: str
    screen: str | None = None
    bit_class: str | None = None
    role: str | None = None
    field: str | None = None
    rank: int | None = None
    n_bits: int
    hard_failures: int | None = None
    first: int | None = None
    site: int | None = None
    status: Status | None = None
    ppl_ratio: float | None = None
    kl_mean: float | None = None
    quiet: bool | None = None


def flattened(row: TrialRow) -> dict[str, Any]:
    """A row's columns, with `alarms.NAME` for each defence and `metrics.NAME.READING` for each reading."""
    columns: dict[str, Any] = msgspec.to_builtins(row)
    columns |= {f"alarms.{name}": alarm for name, alarm in row.alarms.items()}
    columns["alarms"] = " ".join(name for name, alarm in row.alarms.items() if alarm)
    for metric, readings in columns.pop("metrics").items():
        columns |= {f"metrics.{metric}.{name}": reading for name, reading in readings.items()}
    return columns


def nested(columns: Mapping[str, Any]) -> dict[str, Any]:
    """The reverse of `flattened`. A metric that has no reading at all was not measured."""
    row: dict[str, Any] = {}
    alarms: dict[str, Any] = {}
    metrics: dict[str, dict[str, Any]] = {}
    for column, value in columns.items():
        prefix, _, rest = column.partition(".")
        if prefix == "alarms" and rest:
            if value is not None:
                alarms[rest] = value
        elif prefix == "metrics" and rest:
            metric, _, name = rest.partition(".")
            metrics.setdefault(metric, {})[name] = value
        else:
            row[column] = value
    if not isinstance(row.get("alarms"), dict):
        row["alarms"] = alarms or dict.fromkeys((row.get("alarms") or "").split(), True)
    measured = {name: found for name, found in metrics.items() if any(v is not None for v in found.values())}
    return row | {"metrics": row.get("metrics") or measured}
