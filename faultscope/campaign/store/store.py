"""What a results file holds, and reading and writing it. See docs/reference/formats.md."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar, get_args

import msgspec
from zlib_ng.zlib_ng import crc32

from faultscope.campaign.design.strata import CellPart, Design, DesignCell
from faultscope.campaign.spec import MAX_TRIALS
from faultscope.campaign.store.database import SCHEMA, SCHEMA_VERSION, Database
from faultscope.campaign.store.evidence import (
    Abandonment,
    EvidenceRecord,
    Goal,
    ModelSurvey,
    Planting,
    PoolPass,
    Scouting,
)
from faultscope.campaign.store.records import RunInfo, StoredTrial, Target, WorkerCalibration

T = TypeVar("T")

# Rows are read a page at a time, so that a slow reader never keeps the writer waiting.
PAGE_ROWS = 5_000

Contents = dict[str, dict[int, int]]
"""How many records there are of each kind, for the model at each position."""

SpareTrials = dict[str, dict[int, StoredTrial]]
"""Intact trials from beyond a gap in a damaged file, by their model's digest and then by id."""

KINDS: dict[type, str] = {
    WorkerCalibration: "calibration",
    str: "note",
    ModelSurvey: "evidence.survey",
    Goal: "evidence.goal",
    Scouting: "evidence.scouting",
    PoolPass: "evidence.pool",
    Planting: "evidence.planting",
    Abandonment: "evidence.abandonment",
}
"""The records that are added to a model, with their names in the file. Every later report says its notes."""

_TRIAL_DECODER = msgspec.json.Decoder(StoredTrial)


class Places(NamedTuple):
    """A design but for its cells, which reports read alone."""

    parts: list[CellPart]
    facts: bytes


def first_trial_id(target: Target) -> int:
    return target.position * MAX_TRIALS


class Store:
    """The contents of an open results file.

    A model's trials are always a prefix of its order of draws, so pending just means absent.

    A reader sees the run as it was when the file was opened, however far a campaign has gone on since.
    """

    def __init__(self, database: Database) -> None:
        self.path, self.database = database.name, database
        self.spare_trials: SpareTrials = {}
        self._contents: Contents = {}
        self._as_opened: dict[str, list[bytes]] = {}
        """The records that a running campaign rewrites in place."""

    def verify(self) -> None:
        """Read the contents, and check all but the trials, which are checked as they are read."""
        database = self.database
        self._contents = database.decoded(database.get("contents", 0, 1)[0], Contents)
        for kind, counts in self._contents.items():
            if kind != "trial":
                for position, count in counts.items():
                    records = database.get(kind, position, count)
                    if kind in ("run", "models"):
                        self._as_opened[kind] = records
        # Trials beyond the contents would mean that these are older ones, brought back by the damage.
        [(n_trials,)] = database.query("SELECT count(*) FROM trials")
        if n_trials != (expected := sum(self._contents.get("trial", {}).values())):
            raise database.damaged(f"it has {n_trials:,} trials instead of {expected:,}")

    def _count(self, kind: str, position: int) -> int:
        return self._contents.get(kind, {}).get(position, 0)

    def _records(self, kind: str, position: int, shape: type[T]) -> list[T]:
        count = self._count(kind, position)
        found = self._as_opened.get(kind) or (self.database.get(kind, position, count) if count else [])
        return [self.database.decoded(record, shape) for record in found]

    def is_blank(self) -> bool:
        return not self._contents

    def has_results(self) -> bool:
        """Whether it holds more than a plan, which has a survey too."""
        kinds = self._contents.keys() - {KINDS[ModelSurvey]}
        return any(self.spare_trials.values()) or any(
            kind.startswith(("trial", "evidence.")) for kind in kinds
        )

    def info(self) -> RunInfo:
        return self._records("run", 0, RunInfo)[0]

    def targets(self) -> list[Target]:
        return [target.without_folders() for target in self._records("models", 0, list[Target])[0]]

    def cells(self, target: Target) -> list[DesignCell]:
        return self._records("cells", target.position, list[DesignCell])[0]

    def design(self, target: Target) -> Design:
        [(parts, facts)] = self._records("places", target.position, Places)
        return Design(self.cells(target), parts, facts)

    def read(self, target: Target, shape: type[T]) -> list[T]:
        """The model's records of one of the `KINDS`, in the order in which they were added."""
        return self._records(KINDS[shape], target.position, shape)

    def calibrations(self, target: Target) -> dict[str, WorkerCalibration]:
        return {found.kind: found for found in self.read(target, WorkerCalibration)}

    def survey(self, target: Target) -> ModelSurvey | None:
        """The model's survey. A run that was killed before its design was stored makes a later one."""
        surveys = self.read(target, ModelSurvey)
        return surveys[-1] if surveys else None

    def steps(self, target: Target) -> list[EvidenceRecord]:
        """What followed the survey besides single trials. Those of one kind are in the order of making."""
        return [record for shape in get_args(EvidenceRecord) for record in self.read(target, shape)]

    def count(self, target: Target) -> int:
        return self._count("trial", target.position)

    def trials(self, target: Target) -> Iterator[StoredTrial]:
        first = first_trial_id(target)
        end = first + self.count(target)
        for start in range(first, end, PAGE_ROWS):
            yield from self._page(start, min(start + PAGE_ROWS, end))

    def trial(self, trial_id: int) -> StoredTrial | None:
        position, number = divmod(trial_id, MAX_TRIALS)
        return self._page(trial_id, trial_id + 1)[0] if number < self._count("trial", position) else None

    def _page(self, start: int, end: int) -> list[StoredTrial]:
        query = "SELECT record, checksum FROM trials WHERE trial_id >= ? AND trial_id < ? ORDER BY trial_id"
        found = itertools.starmap(intact_trial, self.database.query(query, start, end))
        trials = []
        for trial_id, trial in itertools.zip_longest(range(start, end), found):
            if trial is None or trial.trial_id != trial_id:
                raise self.database.damaged(f"trial {trial_id} is lost or fails its checksum")
            trials.append(trial)
        return trials

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Store all that is written within it together, or none of it."""
        before = {kind: dict(counts) for kind, counts in self._contents.items()}
        try:
            with self.database.transaction(writing=True):
                yield
                self.database.put("contents", 0, 0, [self._contents])
        except Exception:
            self._contents = before
            raise

    def _put(self, kind: str, position: int, records: Sequence[object], *, append: bool = False) -> None:
        first = self._count(kind, position) if append else 0
        self._as_opened.pop(kind, None)
        self.database.put(kind, position, first, records)
        self._contents.setdefault(kind, {})[position] = first + len(records)

    def begin(self, info: RunInfo, targets: Sequence[Target], *, afresh: bool) -> None:
        """Record what the run now consists of. `afresh` drops all that it held."""
        with self.writing():
            if self.is_blank():
                for statement in SCHEMA:
                    self.database.query(statement)
            elif afresh:
                self.database.query("DELETE FROM records")
                self.database.query("DELETE FROM trials")
                self._contents = {}
            self.database.query(f"PRAGMA user_version = {SCHEMA_VERSION}")
            self._put("version", 0, [SCHEMA_VERSION])
            self._put("run", 0, [info])
            self._put("models", 0, [sorted(targets, key=lambda target: target.position)])
        self.database.version = SCHEMA_VERSION

    def put_target(self, target: Target, design: Design | None = None) -> None:
        with self.writing():
            targets = [target if known.position == target.position else known for known in self.targets()]
            self._put("models", 0, [targets])
            if design:
                self._put("cells", target.position, [design.cells])
                self._put("places", target.position, [(design.parts, design.facts)])

    def add(self, target: Target, *records: object) -> None:
        """Add records of one of the `KINDS` to a model's."""
        if records:
            with self.writing():
                self._put(KINDS[type(records[0])], target.position, records, append=True)

    def append(self, target: Target, trials: Sequence[StoredTrial]) -> None:
        """The model's next trials. After Ctrl-C, some may be sent again."""
        if not trials:
            return
        records = [msgspec.json.encode(trial) for trial in trials]
        rows = [
            (trial.trial_id, record, crc32(record)) for trial, record in zip(trials, records, strict=True)
        ]
        with self.writing():
            self.database.insert("REPLACE INTO trials VALUES (?, CAST(? AS TEXT), ?)", rows)
            count = trials[-1].trial_id - first_trial_id(target) + 1
            self._contents.setdefault("trial", {})[target.position] = count


def intact_trial(record: object, checksum: object) -> StoredTrial | None:
    """Decode a trial, unless it is damaged. It holds its own id, so its checksum covers its key."""
    if not isinstance(record, bytes) or crc32(record) != checksum:
        return None
    try:
        return _TRIAL_DECODER.decode(record)
    except msgspec.DecodeError:
        return None
