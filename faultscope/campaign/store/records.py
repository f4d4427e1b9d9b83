"""What a campaign sends to its workers, gets back, and stores."""

import hashlib
import zlib
from pathlib import PurePath
from typing import Any

import msgspec
import numpy as np

from faultscope.base.functions import UserFunction
from faultscope.campaign.spec import Spec
from faultscope.engine import Baseline, Measurement, NoiseFloor, Outcome, Probe, Settings, judge
from faultscope.engine.defence import Defence
from faultscope.engine.metrics.base import Metric
from faultscope.engine.types import COLLAPSE_RATIO, Readings
from faultscope.faults import Fault, Intervention, RunningFault
from faultscope.llamacpp.builds import PACKAGE, Build
from faultscope.trials.runner import Result


class RunInfo(msgspec.Struct, frozen=True, kw_only=True):
    """The resolved spec, and the software and machine that began the run."""

    spec: Spec
    probe: Probe
    """As it is stored, a user's text is left out. Each model keeps the part that it read."""
    environment: dict[str, str]
    first_version: int = 2
    """The version of the results file when the run began."""
    text_sha256: str | None = None
    """Of the whole text, if that is left out."""
    functions_sha256: str | None = None
    """Of the user's functions with which the stored results are known to agree."""
    llama_cpp: Build | None = None
    """None in a run that an earlier release began."""

    @property
    def engine(self) -> str:
        """The build that all its trials run on."""
        return str(self.llama_cpp or f"{PACKAGE} {self.environment[PACKAGE]}")

    @property
    def text_digest(self) -> str:
        return self.text_sha256 or hashlib.sha256(self.probe.text.encode()).hexdigest()


class FileFacts(msgspec.Struct, frozen=True, kw_only=True):
    sha256: str
    n_bytes: int
    architecture: str | None
    label: str | None
    head_tied: bool | None
    type_bytes: dict[str, int]


class Target(msgspec.Struct, frozen=True, kw_only=True):
    """One model of a run, under one of its fault models."""

    name: str
    """Unique within the run."""
    source: str
    """An absolute path, an `hf:` name or `zoo:NAME/QUANT`."""
    position: int = 0
    path: str | None = None
    """Where it was last opened."""
    facts: FileFacts | None = None
    """None until its trials are planned."""
    error: str | None = None
    text_read: str | None = None
    """The start of the user's text, as far as its probe reaches."""
    fault: str | None = None
    """Its fault model, if the run has several."""

    def under(self, fault: str) -> "Target":
        return msgspec.structs.replace(self, name=f"{self.name} under {fault}", fault=fault)

    @property
    def file_name(self) -> str:
        return self.name if self.fault is None else "".join(self.name.rsplit(f" under {self.fault}", 1))

    def numbered(self) -> "Target":
        """The same model, with a name that its position makes unique, and that shows no folder."""
        return msgspec.structs.replace(self, name=f"{PurePath(self.name).name} ({self.position + 1})")

    def without_folders(self) -> "Target":
        """Numbered, if it took its whole path to tell it from another model."""
        return self.numbered() if PurePath(self.name).is_absolute() else self


class WorkerJob(msgspec.Struct, frozen=True, kw_only=True):
    """All that a worker needs to run one model's trials."""

    source: str
    path: str
    probe: Probe
    settings: Settings
    metrics: tuple[Metric, ...] = ()
    defences: tuple[Defence, ...] = ()
    in_file: bool = True
    fault_model: UserFunction | None = None
    """One that strikes the running model, whose values only a worker has."""

    def with_threads(self, threads: int) -> "WorkerJob":
        return msgspec.structs.replace(self, settings=msgspec.structs.replace(self.settings, threads=threads))


class WorkerCalibration(msgspec.Struct, frozen=True, kw_only=True):
    """What one kind of worker measures before it is trusted, and what its trials are judged against."""

    kind: str
    baseline: Baseline
    noise_floor: NoiseFloor
    ruinous_control: Outcome
    defence_bytes: dict[str, int] = {}
    """What each alarm adds to the file."""
    defence_overheads: dict[str, tuple[int, float]] = {}
    """The bytes and the share that each defence declares."""
    metrics: dict[str, Any] = {}
    """What each metric measured of the clean model, as plain data."""

    def judge(self, measured: Measurement, collapse_ratio: float = COLLAPSE_RATIO) -> Outcome:
        floor_kl = self.noise_floor.kl_at(measured.depth)
        return judge(measured, clean_nll=self.baseline.nll, floor_kl=floor_kl, collapse_ratio=collapse_ratio)


class TrialBatch(msgspec.Struct, frozen=True):
    kind: str
    results: list[Result]
    seconds: float
    calibration: WorkerCalibration | None = None


class Place(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """Where a fault was drawn. Each population fills in what applies to it."""

    site: int | None = None
    """A bit of the file."""
    tensor: str | None = None
    role: str | None = None
    layer: int | None = None
    block: int | None = None
    field: str | None = None
    field_bit: int | None = None
    position: int | None = None
    step: int | None = None
    element: int | None = None


class StoredTrial(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    trial_id: int
    cell: int
    cut: int | None = None
    """From this trial on, a new stratum starts at this cell."""
    place: Place
    packed_bits: bytes | None = None
    """None when only the site flipped."""
    running_fault: RunningFault | None = None
    kind: str
    """The kind of worker, whose calibration it is judged against."""
    measured: Measurement
    alarms: tuple[str, ...] = ()
    """The defences that raised one."""
    metrics: dict[str, Readings] = {}

    @property
    def bits(self) -> list[int]:
        if self.packed_bits is None:
            return [] if self.place.site is None else [self.place.site]
        bits: list[int] = np.frombuffer(zlib.decompress(self.packed_bits), "<i8").cumsum().tolist()
        return bits

    @property
    def fault(self) -> Intervention:
        return self.running_fault or Fault.of(self.bits)


def pack_bits(fault: Fault) -> bytes:
    return zlib.compress(np.diff(fault.bits, prepend=0).astype("<i8").tobytes(), 1)
