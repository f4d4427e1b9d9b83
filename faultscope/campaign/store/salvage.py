"""Rebuilding a damaged results file from the records that pass their checksums."""

import contextlib
import itertools
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from faultscope.base.errors import FormatError, option
from faultscope.base.files import atomic_output
from faultscope.base.progress import log
from faultscope.campaign.design.strata import Design, DesignCell
from faultscope.campaign.spec import MAX_TRIALS
from faultscope.campaign.store.database import (
    SCHEMA_VERSION,
    DamagedError,
    Database,
    checksum,
    copy_database,
    set_aside,
)
from faultscope.campaign.store.evidence import ModelSurvey
from faultscope.campaign.store.records import RunInfo, StoredTrial, Target, WorkerCalibration
from faultscope.campaign.store.store import KINDS, Places, SpareTrials, Store, first_trial_id, intact_trial

Records = dict[tuple[str, int], dict[int, bytes]]
"""By kind and position, and then by number."""

_LARGEST_PAGE_BYTES = 1 << 16
# A search for the end of an unreadable stretch of rows gives up after this many.
_LONGEST_GAP = 1 << 12
# SQLite's are signed 64-bit numbers.
_ROW_IDS = (1 << 63) - 1


def salvage_in_place(file: Path) -> SpareTrials:
    """Rebuild a file, and keep the damaged one beside it. Returns the intact trials beyond a gap."""
    records, trials = _sound_records(file)
    if int(records.get(("version", 0), {}).get(0, b"0")) > SCHEMA_VERSION:
        raise FormatError(f"{file} was written by a later faultscope. Upgrade this one.")
    if not (records.get(("run", 0)) and records.get(("models", 0))):
        raise FormatError(
            f"Nothing in {file} can be proved intact: it is of version 1, or its description of the run is "
            f"lost. Use another copy, or start again with {option('force')}."
        )
    targets = msgspec.json.decode(records["models", 0][0], type=list[Target])
    with atomic_output(file, force=True) as draft:
        shutil.copymode(file, draft)
        with contextlib.closing(Database(draft, "rw", name=file, locks=False)) as new:
            store = Store(new)
            with store.writing():
                n_kept = _rebuild(store, records, targets, trials)
        kept = set_aside(file, "damaged")
    log.info("Kept %s intact trials. The damaged file is now %s.", f"{n_kept + len(trials):,}", kept)
    spare: SpareTrials = {}
    for target in targets:
        if target.facts:
            own = {key: trial for key, trial in trials.items() if key // MAX_TRIALS == target.position}
            spare.setdefault(target.facts.sha256, {}).update(own)
    return spare


def _rebuild(store: Store, records: Records, targets: list[Target], trials: dict[int, StoredTrial]) -> int:
    """Moves each model's unbroken prefix out of `trials` into the store, and returns how many those are."""

    def unbroken(kind: str, position: int) -> list[bytes]:
        found = records.get((kind, position), {})
        return [found[number] for number in itertools.takewhile(found.__contains__, itertools.count())]

    info = msgspec.json.decode(unbroken("run", 0)[0], type=RunInfo)
    store.begin(info, targets, afresh=True)
    for target in targets:
        cells, places = unbroken("cells", target.position), unbroken("places", target.position)
        if not (cells and places):
            # The design is drawn up again. Trials that it draws too are still of use.
            store.put_target(msgspec.structs.replace(target, facts=None))
            continue
        design = Design(
            msgspec.json.decode(cells[0], type=list[DesignCell]), *msgspec.json.decode(places[0], type=Places)
        )
        store.put_target(target, design)
        for shape in (WorkerCalibration, str, ModelSurvey):
            intact = records.get((KINDS[shape], target.position), {}).values()
            store.add(target, *(msgspec.json.decode(record, type=shape) for record in intact))
        if info.spec.uses_screens:
            # Each step depends on all the earlier ones, so they are taken again, with the trials as spares.
            continue
        kinds, prefix = store.calibrations(target), []
        for trial_id in itertools.count(first_trial_id(target)):
            if trial_id not in trials or trials[trial_id].kind not in kinds:
                break
            prefix.append(trials.pop(trial_id))
        store.append(target, prefix)
    return sum(map(store.count, targets))


def _sound_records(file: Path) -> tuple[Records, dict[int, StoredTrial]]:
    records: Records = {}
    trials: dict[int, StoredTrial] = {}
    with tempfile.TemporaryDirectory(prefix="faultscope-") as folder:
        copy = copy_database(file, folder)
        # SQLite reads nothing of a last page that is cut short.
        os.truncate(copy, copy.stat().st_size + -copy.stat().st_size % _LARGEST_PAGE_BYTES)
        with contextlib.closing(Database(copy, "ro")) as database:
            # With this it also reads a file that has fewer pages than its header says.
            database.query("PRAGMA writable_schema = ON")
            for _, kind, position, number, record, stored in _rows(database, "records", range(_ROW_IDS)):
                if isinstance(kind, bytes) and isinstance(record, bytes):
                    name = kind.decode(errors="replace")
                    if checksum(name, position, number, record) == stored:
                        records.setdefault((name, position), {})[number] = record
            for position in {position for _, position in records}:
                first = position * MAX_TRIALS
                for _, _, record, stored in _rows(database, "trials", range(first, first + MAX_TRIALS)):
                    if trial := intact_trial(record, stored):
                        trials[trial.trial_id] = trial
    return records, trials


def _rows(database: Database, table: str, ids: range) -> Iterator[list[Any]]:
    """Every row that SQLite can reach, one at a time, stepping over those that it can't."""
    query = f"SELECT rowid, * FROM {table} WHERE rowid >= ? AND rowid < ? ORDER BY rowid LIMIT 1"
    start, n_failures = ids.start, 0
    while n_failures < _LONGEST_GAP:
        with contextlib.suppress(DamagedError):
            rows = database.query(query, start, ids.stop)
            if not rows:
                return
            row_id = rows[0][0]
            # A damaged id may lie anywhere, and must not carry the search past the rows after it.
            if start <= row_id < start + _LONGEST_GAP:
                yield rows[0]
                start, n_failures = row_id + 1, 0
                continue
        start, n_failures = start + 1, n_failures + 1
