"""What a campaign sends to its workers, gets back, and stores."""

import zlib

import msgspec
import numpy as np

from faultscope.campaign.spec import GenerationSpec, Spec
from faultscope.engine import Baseline, Continuation, Measurement, NoiseFloor, Outcome, Probe, Settings
from faultscope.faults import Fault


class RunInfo(msgspec.Struct, frozen=True, kw_only=True):
    """The resolved spec, and the software and machine that began the run."""

    spec: Spec
    probe: Probe
    environment: dict[str, str]


class FileFacts(msgspec.Struct, frozen=True, kw_only=True):
    sha256: str
    n_bytes: int
    architecture: str | None
    label: str | None
    head_tied: bool | None
    type_bytes: dict[str, int]


class Target(msgspec.Struct, frozen=True, kw_only=True):
    """One model of a run."""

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


class Job(msgspec.Struct, frozen=True, kw_only=True):
    """All that a worker needs to run one model's trials."""

    source: str
    path: str
    sha256: str
    n_bytes: int
    probe: Probe
    settings: Settings
    defences: bool
    generation: GenerationSpec | None


class Calibration(msgspec.Struct, frozen=True, kw_only=True):
    """What one kind of worker measures before it is trusted, and what its trials are judged against."""

    kind: str
    baseline: Baseline
    noise_floor: NoiseFloor
    ruinous_control: Outcome
    defence_bytes: dict[str, int] = {}
    continuations: list[Continuation] = []


class Generated(msgspec.Struct, frozen=True, kw_only=True):
    """Greedy continuations with a fault, set against the clean ones."""

    diverged_at: int | None
    """The index of the first token that differs, in the prompt where that is earliest."""
    empty: bool
    loops: bool
    """Like `empty`, true if it holds for a prompt whose clean continuation is free of it."""
    texts: list[str]
    """Kept only when one diverged."""


class Result(msgspec.Struct, frozen=True):
    measured: Measurement
    alarms: dict[str, bool] = {}
    generated: Generated | None = None


class Batch(msgspec.Struct, frozen=True):
    kind: str
    results: list[Result]
    seconds: float
    calibration: Calibration | None = None


def pack_bits(fault: Fault) -> bytes:
    return zlib.compress(np.diff(fault.bits, prepend=0).astype("<i8").tobytes(), 1)


def unpack_bits(site: int | None, packed: bytes | None) -> list[int]:
    """A fault that is just its site is stored without bits."""
    if packed is None:
        return [] if site is None else [site]
    bits: list[int] = np.frombuffer(zlib.decompress(packed), "<i8").cumsum().tolist()
    return bits
