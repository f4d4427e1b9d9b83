"""Results files of version 1. They are read as they are, and rewritten only when a run goes on."""

import itertools
import zlib
from functools import cache
from typing import TypeVar

import msgspec

from faultscope.campaign.design.strata import CellPart, Design, DesignCell
from faultscope.campaign.spec import MAX_TRIALS
from faultscope.campaign.store.database import Database
from faultscope.campaign.store.records import Place, RunInfo, StoredTrial, Target, WorkerCalibration
from faultscope.campaign.store.store import PAGE_ROWS, Store
from faultscope.engine import Continuation, Measurement
from faultscope.engine.metrics import generation
from faultscope.engine.types import Method, Readings, Status

T = TypeVar("T")

_TABLES = ("run", "models", "designs", "calibrations", "trials")


class _Row(msgspec.Struct, array_like=True, gc=False):
    """The columns of a trial. The database gives text as bytes."""

    trial_id: int
    cell: int
    cut: int | None
    bits: bytes | None
    kind: bytes
    alarms: int | None
    generated: bytes | None
    site: int | None
    tensor: bytes | None
    role: bytes | None
    layer: int | None
    block: int | None
    field: bytes | None
    field_bit: int | None
    status: bytes
    method: bytes | None
    nll: float | None
    kl_mean: float | None
    top1_changed: int | None
    detail: bytes | None
    seconds: float
    identical: int | None
    flat: int | None
    retokenized: int | None


class _Calibration(WorkerCalibration, frozen=True):
    continuations: list[Continuation] = msgspec.field(default_factory=list)


class _Generated(msgspec.Struct):
    diverged_at: int | None
    empty: bool
    loops: bool
    texts: list[str]
    """Empty when they were the clean ones."""


class Version1Store(Store):
    """A results file of version 1, whose tables have a column for each field, and no checksums."""

    def __init__(self, database: Database) -> None:
        super().__init__(database)
        self._trials_table = "trials"
        self._clean: dict[int, dict[str, _Calibration]] = {}

    def verify(self) -> None:
        query = "SELECT position, calibration FROM calibrations ORDER BY rowid"
        for position, record in self.database.query(query):
            found = self.database.decoded(record, _Calibration)
            self._clean.setdefault(position, {})[found.kind] = found
        query = f"SELECT trial_id / {MAX_TRIALS}, max(trial_id % {MAX_TRIALS}) + 1 FROM trials GROUP BY 1"
        self._contents = {"trial": dict(self.database.query(query))}
        planned = {target.position for target in self.targets() if target.facts}
        if not self._contents["trial"].keys() <= planned:
            raise self.database.damaged("it has trials of a model that it doesn't list")

    def _decoded(self, shape: type[T], query: str, *arguments: object) -> list[T]:
        return [self.database.decoded(text, shape) for (text,) in self.database.query(query, *arguments)]

    def is_blank(self) -> bool:
        return False

    def has_results(self) -> bool:
        return bool(self._contents["trial"])

    def info(self) -> RunInfo:
        info = self._decoded(RunInfo, "SELECT info FROM run")[0]
        spec = msgspec.structs.replace(info.spec, screens=False)
        return msgspec.structs.replace(info, spec=spec, first_version=1)

    def targets(self) -> list[Target]:
        targets = self._decoded(Target, "SELECT target FROM models ORDER BY position")
        return [target.without_folders() for target in targets]

    def cells(self, target: Target) -> list[DesignCell]:
        return self._decoded(
            list[DesignCell], "SELECT cells FROM designs WHERE position = ?", target.position
        )[0]

    def design(self, target: Target) -> Design:
        (parts,) = self.database.query("SELECT parts FROM designs WHERE position = ?", target.position)[0]
        try:
            return Design(self.cells(target), msgspec.msgpack.decode(parts, type=list[CellPart]))
        except (msgspec.DecodeError, TypeError) as error:
            raise self.database.damaged(f"a design can't be read ({error})") from error

    def calibrations(self, target: Target) -> dict[str, WorkerCalibration]:
        calibrations = {}
        for kind, old in self._clean.get(target.position, {}).items():
            fields = msgspec.structs.asdict(old)
            if texts := fields.pop("continuations"):
                fields["metrics"] = {generation.NAME: msgspec.to_builtins(generation.CleanText(texts))}
            calibrations[kind] = WorkerCalibration(**fields)
        return calibrations

    def _page(self, start: int, end: int) -> list[StoredTrial]:
        rows = self.database.query(
            f"SELECT {', '.join(_Row.__struct_fields__)} FROM {self._trials_table} "
            "WHERE trial_id >= ? AND trial_id < ? ORDER BY trial_id",
            *(start, end),
        )
        if len(rows) != end - start:
            raise self.database.damaged(f"it lacks some trials from {start} on")
        try:
            return [self._converted(row) for row in msgspec.convert(rows, list[_Row])]
        except (msgspec.DecodeError, UnicodeDecodeError, TypeError, KeyError, zlib.error) as error:
            raise self.database.damaged(f"a trial from {start} on can't be read ({error})") from error

    def _converted(self, row: _Row) -> StoredTrial:
        kind = row.kind.decode()
        clean = self._clean[row.trial_id // MAX_TRIALS][kind]
        if row.bits is not None:
            zlib.decompress(row.bits)
        status, method = _status_and_method(row.status, row.method)
        return StoredTrial(
            trial_id=row.trial_id,
            cell=row.cell,
            cut=row.cut,
            kind=kind,
            packed_bits=row.bits,
            place=Place(
                site=row.site,
                tensor=_text(row.tensor),
                role=_text(row.role),
                layer=row.layer,
                block=row.block,
                field=_text(row.field),
                field_bit=row.field_bit,
            ),
            measured=Measurement(
                status=status,
                method=method,
                nll=row.nll,
                kl_mean=row.kl_mean,
                top1_changed=row.top1_changed,
                detail=_text(row.detail),
                seconds=row.seconds,
                identical=bool(row.identical),
                flat=bool(row.flat),
                retokenized=bool(row.retokenized),
            ),
            alarms=_fired(row.alarms or 0, tuple(clean.defence_bytes)),
            metrics={generation.NAME: _readings(row.generated, clean)} if row.generated else {},
        )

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
                new.add(target, *self.calibrations(target).values())
                trials = self.trials(target)
                while page := list(itertools.islice(trials, PAGE_ROWS)):
                    new.append(target, page)
            for table in (*_TABLES[:-1], self._trials_table):
                database.query(f"DROP TABLE {table}")
        return new


def _text(stored: bytes | None) -> str | None:
    return None if stored is None else stored.decode()


@cache
def _status_and_method(status: bytes, method: bytes | None) -> tuple[Status, Method | None]:
    return msgspec.convert((status.decode(), _text(method)), tuple[Status, Method | None])


@cache
def _fired(mask: int, defences: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name for bit, name in enumerate(defences) if mask >> bit & 1)


def _readings(record: bytes, clean: _Calibration) -> Readings:
    old = msgspec.json.decode(record, type=_Generated)
    return {
        "diverged": old.diverged_at is not None,
        "diverged_at": old.diverged_at,
        "beyond_floor": None,
        "empty": old.empty,
        "loops": old.loops,
        "texts": old.texts or [continuation.text for continuation in clean.continuations],
    }
