"""Results files of version 1. They are read as they are, and rewritten only when a run goes on."""

import itertools
import zlib
from typing import Any, TypeVar

import msgspec

from faultscope.campaign.records import Calibration, Place, RunInfo, StoredTrial, Target
from faultscope.campaign.spec import MAX_TRIALS
from faultscope.campaign.stats.strata import Cell, Design, Part
from faultscope.campaign.store.database import SCHEMA_VERSION, Database
from faultscope.campaign.store.store import PAGE_ROWS, Store
from faultscope.engine import Continuation, Measurement
from faultscope.engine.metrics import generation
from faultscope.engine.types import Readings

T = TypeVar("T")

_TABLES = ("run", "models", "designs", "calibrations", "trials")
_PLACE = ("site", "tensor", "role", "layer", "block", "field", "field_bit")
_MEASURED = ("status", "method", "nll", "kl_mean", "top1_changed", "detail", "seconds")
_FLAGS = ("identical", "flat", "retokenized")
_COLUMNS = ("trial_id", "cell", "cut", "bits", "kind", "alarms", "generated", *_PLACE, *_MEASURED, *_FLAGS)
_OLDER_CHECK = "The first {:,} trials were scored with an earlier `check`, which found less in a header."


class _Calibration(Calibration, frozen=True):
    continuations: list[Continuation] = msgspec.field(default_factory=list)


class _Generated(msgspec.Struct):
    diverged_at: int | None
    empty: bool
    loops: bool
    texts: list[str]
    """Empty when they were the clean ones."""


class Version1Store(Store):
    """Its tables have a column for each field, and no checksums."""

    def __init__(self, database: Database) -> None:
        super().__init__(database)
        self._trials_table = "trials"
        self._counts: dict[int, int] = {}
        self._clean: dict[int, dict[str, _Calibration]] = {}

    def verify(self) -> None:
        query = "SELECT position, calibration FROM calibrations ORDER BY rowid"
        for position, record in self.database.query(query):
            found = self.database.decoded(record, _Calibration)
            self._clean.setdefault(position, {})[found.kind] = found
        query = f"SELECT trial_id / {MAX_TRIALS}, max(trial_id % {MAX_TRIALS}) + 1 FROM trials GROUP BY 1"
        self._counts = dict(self.database.query(query))
        planned = {target.position for target in self.targets() if target.facts}
        if not self._counts.keys() <= planned:
            raise self.database.damaged("it has trials of a model that it doesn't list")

    def _decoded(self, shape: type[T], query: str, *arguments: object) -> list[T]:
        return [self.database.decoded(text, shape) for (text,) in self.database.query(query, *arguments)]

    def is_blank(self) -> bool:
        return False

    def has_results(self) -> bool:
        return bool(self._counts)

    def info(self) -> RunInfo:
        info = self._decoded(RunInfo, "SELECT info FROM run")[0]
        spec = msgspec.structs.replace(info.spec, screens=False)
        return msgspec.structs.replace(info, spec=spec, first_version=1)

    def targets(self) -> list[Target]:
        return self._decoded(Target, "SELECT target FROM models ORDER BY position")

    def cells(self, target: Target) -> list[Cell]:
        return self._decoded(list[Cell], "SELECT cells FROM designs WHERE position = ?", target.position)[0]

    def design(self, target: Target) -> Design:
        (parts,) = self.database.query("SELECT parts FROM designs WHERE position = ?", target.position)[0]
        try:
            return Design(self.cells(target), msgspec.msgpack.decode(parts, type=list[Part]))
        except (msgspec.DecodeError, TypeError) as error:
            raise self.database.damaged(f"a design can't be read ({error})") from error

    def calibrations(self, target: Target) -> dict[str, Calibration]:
        calibrations = {}
        for kind, old in self._clean.get(target.position, {}).items():
            fields = msgspec.structs.asdict(old)
            if texts := fields.pop("continuations"):
                fields["metrics"] = {generation.NAME: msgspec.to_builtins(generation.CleanText(texts))}
            calibrations[kind] = Calibration(**fields)
        return calibrations

    def count(self, target: Target) -> int:
        return self._counts.get(target.position, 0)

    def trial(self, trial_id: int) -> StoredTrial | None:
        position, number = divmod(trial_id, MAX_TRIALS)
        return self._page(trial_id, trial_id + 1)[0] if number < self._counts.get(position, 0) else None

    def _page(self, start: int, end: int) -> list[StoredTrial]:
        rows = self.database.query(
            f"SELECT {', '.join(_COLUMNS)} FROM {self._trials_table} "
            "WHERE trial_id >= ? AND trial_id < ? ORDER BY trial_id",
            *(start, end),
        )
        if len(rows) != end - start:
            raise self.database.damaged(f"it lacks some trials from {start} on")
        try:
            return [self._converted(dict(zip(_COLUMNS, row, strict=True))) for row in rows]
        except (msgspec.DecodeError, UnicodeDecodeError, TypeError, KeyError, zlib.error) as error:
            raise self.database.damaged(f"a trial from {start} on can't be read ({error})") from error

    def _converted(self, stored: dict[str, Any]) -> StoredTrial:
        packed_bits = stored.pop("bits")
        row: dict[str, Any] = {
            name: value.decode() if isinstance(value, bytes) else value for name, value in stored.items()
        }
        clean = self._clean[row["trial_id"] // MAX_TRIALS][row["kind"]]
        measured = {name: row[name] for name in _MEASURED} | {name: bool(row[name]) for name in _FLAGS}
        fields = {
            **{name: row[name] for name in ("trial_id", "cell", "cut", "kind")},
            "packed_bits": packed_bits,
            "place": msgspec.convert({name: row[name] for name in _PLACE}, Place),
            "measured": msgspec.convert(measured, Measurement),
            "alarms": [
                name for bit, name in enumerate(clean.defence_bytes) if (row["alarms"] or 0) >> bit & 1
            ],
            "metrics": {generation.NAME: _readings(row["generated"], clean)} if row["generated"] else {},
        }
        trial = msgspec.convert(fields, StoredTrial)
        if packed_bits is not None:
            zlib.decompress(packed_bits)
        return trial

    def migrated(self) -> Store:
        """Rewrite the file in place, in one transaction: whatever stops it leaves version 1."""
        database, new = self.database, Store(self.database)
        info, targets = self.info(), self.targets()
        with new.writing():
            database.query("ALTER TABLE trials RENAME TO trials_of_version_1")
            self._trials_table = "trials_of_version_1"
            new.begin(info, targets, afresh=True)
            for target in (target for target in targets if target.facts):
                new.put_target(target, self.design(target))
                for calibration in self.calibrations(target).values():
                    new.put_calibration(target, calibration)
                if info.spec.defences and self.count(target):
                    new.add_note(target, _OLDER_CHECK.format(self.count(target)))
                trials = self.trials(target)
                while page := list(itertools.islice(trials, PAGE_ROWS)):
                    new.append(target, page)
            for table in (*_TABLES[:-1], self._trials_table):
                database.query(f"DROP TABLE {table}")
        database.version = SCHEMA_VERSION
        return new


def _readings(record: str, clean: _Calibration) -> Readings:
    old = msgspec.json.decode(record, type=_Generated)
    return {
        "diverged": old.diverged_at is not None,
        "diverged_at": old.diverged_at,
        "beyond_floor": None,
        "empty": old.empty,
        "loops": old.loops,
        "texts": old.texts or [continuation.text for continuation in clean.continuations],
    }


def writable(store: Store) -> Store:
    """The store in the present version."""
    return store.migrated() if isinstance(store, Version1Store) else store
