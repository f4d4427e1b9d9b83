"""Trials as self-contained rows: for export, for replay, and for estimates made without the results file."""

import gzip
import lzma
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import msgspec
import numpy as np

from faultscope.campaign.records import Target, unpack_bits
from faultscope.campaign.spec import MAX_TRIALS
from faultscope.campaign.stats.estimate import NOT_MEASURED, Rate, Sample
from faultscope.campaign.stats.sampler import sample_of, stratum_starts
from faultscope.campaign.stats.strata import describe
from faultscope.campaign.store.database import Store, read_store
from faultscope.campaign.store.table import generated_of, measurement_of, outcome_of
from faultscope.engine import Measurement, Outcome, Probe, Settings, saturating_exp
from faultscope.engine.types import COLLAPSE_RATIO
from faultscope.errors import InputError
from faultscope.faults import Fault
from faultscope.files import StrPath
from faultscope.quants import BitClass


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
    diverged_at: int | None
    empty: bool | None
    loops: bool | None


class RunModel(msgspec.Struct, frozen=True, kw_only=True):
    """What it takes to run one model of a campaign again."""

    name: str
    source: str
    """An absolute path, an `hf:` name or `zoo:NAME/QUANT`."""
    path: str
    """Where the campaign last opened it."""
    sha256: str
    probe: Probe
    settings: Settings


class LoadedTrial(msgspec.Struct, frozen=True, kw_only=True):
    trial_id: int
    model: RunModel
    bits: list[int]
    measured: Measurement
    outcome: Outcome

    @property
    def fault(self) -> Fault:
        return Fault.of(self.bits)


def _run_models(store: Store) -> dict[int, tuple[Target, RunModel]]:
    info = store.info()
    return {
        target.position: (
            target,
            RunModel(
                name=target.name,
                source=target.source,
                path=target.path,
                sha256=target.facts.sha256,
                probe=info.probe,
                settings=info.spec.engine,
            ),
        )
        for target in store.targets()
        if target.facts and target.path
    }


def run_models(run: StrPath) -> list[RunModel]:
    """A run's models. A row's `model` is one of their names."""
    with read_store(run) as store:
        return [model for _, model in _run_models(store).values()]


def load_trial(run: StrPath, trial_id: int) -> LoadedTrial:
    with read_store(run) as store:
        trial = store.trial(trial_id) if 0 <= trial_id < 1 << 63 else None
        if trial is None:
            raise InputError(f"{run} has no trial {trial_id}. `campaign export` lists its trials.")
        target, model = _run_models(store)[trial_id // MAX_TRIALS]
        measured = measurement_of(trial)
        outcome = outcome_of(measured, store.calibrations(target)[trial.kind])
    bits = unpack_bits(trial.site, trial.bits)
    return LoadedTrial(trial_id=trial_id, model=model, bits=bits, measured=measured, outcome=outcome)


def run_rows(run: StrPath, *, collapse_ratio: float = COLLAPSE_RATIO) -> Iterator[TrialRow]:
    """Every trial of a results file, by model and in the order of draws."""
    with read_store(run) as store:
        for target, _ in _run_models(store).values():
            yield from _model_rows(store, target, collapse_ratio)


def _model_rows(store: Store, target: Target, collapse_ratio: float) -> Iterator[TrialRow]:
    count, cells = store.count(target), store.cells(target)
    calibrations, fault_model = store.calibrations(target), store.info().spec.faults.model
    places = [place for page in store.pages(target, count, ("cell", "cut")) for place in page]
    starts = stratum_starts(cut for _, cut in places)
    sample = sample_of(cells, starts, [cell for cell, _ in places])
    names = [
        describe(cells[first:last]) for first, last in zip(starts, [*starts[1:], len(cells)], strict=True)
    ]
    for trial, stratum in zip(store.trials(target, count), sample.stratum.tolist(), strict=True):
        cell, clean, generated = cells[trial.cell], calibrations[trial.kind], generated_of(trial.generated)
        measured = measurement_of(trial)
        yield TrialRow(
            trial_id=trial.trial_id,
            model=target.name,
            bits=unpack_bits(trial.site, trial.bits),
            site=trial.site,
            tensor=trial.tensor,
            role=trial.role,
            type=cell.type,
            layer=trial.layer,
            block=trial.block,
            field=trial.field,
            field_bit=trial.field_bit,
            bit_class=cell.bit_class,
            rank=cell.rank,
            in_head=cell.in_head,
            fault=f"ber:{cell.error_rate}" if cell.error_rate else fault_model,
            stratum=names[stratum],
            population=int(sample.populations[stratum]),
            weight=float(sample.weights[stratum]),
            outcome=outcome_of(measured, clean, collapse_ratio),
            ppl_ratio=None if trial.nll is None else saturating_exp(trial.nll - clean.baseline.nll),
            kl_mean=trial.kl_mean,
            top1_changed=trial.top1_changed,
            nll=trial.nll,
            identical=measured.identical,
            flat=measured.flat,
            retokenized=measured.retokenized,
            method=trial.method,
            worker_kind=trial.kind,
            clean_nll=clean.baseline.nll,
            floor_kl=clean.noise_floor.kl_mean,
            alarms={
                name: bool((trial.alarms or 0) >> bit & 1) for bit, name in enumerate(clean.defence_bytes)
            },
            diverged_at=generated.diverged_at if generated else None,
            empty=generated.empty if generated else None,
            loops=generated.loops if generated else None,
        )


def read_rows(path: StrPath) -> list[TrialRow]:
    """The rows of a JSON Lines export, which may be compressed as `.gz` or `.xz`."""
    unpack: dict[str, Callable[[bytes], bytes]] = {".gz": gzip.decompress, ".xz": lzma.decompress}
    try:
        data = unpack.get(Path(path).suffix.lower(), bytes)(Path(path).read_bytes())
        return msgspec.json.Decoder(TrialRow).decode_lines(data)
    except (OSError, EOFError, lzma.LZMAError, msgspec.DecodeError) as error:
        raise InputError(f"{path} can't be read as the output of `campaign export`: {error}.") from error


def estimate_rate(
    rows: Iterable[TrialRow],
    event: Callable[[TrialRow], bool] = lambda row: row.outcome.hard,
    among: Callable[[TrialRow], bool] = lambda row: True,
    within: Callable[[TrialRow], bool] = lambda row: False,
) -> Rate:
    """The population's rate of `event` among the faults that `among` picks, as reports compute it.

    Pass all the rows of a model and narrow them with `among`, since the interval needs each stratum's full
    count. When `among` goes by outcome, let `within` pick the rows whose strata could hold such outcomes, so
    that the interval allows for those that went unseen.

    Rows of several models are pooled by their bits, as if independent. Files of one layout that were run
    with one seed get the same draws, so pool those only if their seeds differ.
    """
    rows = list(rows)
    if not rows:
        return NOT_MEASURED
    keys = [(row.model, row.stratum, row.population) for row in rows]
    strata = {key: index for index, key in enumerate(dict.fromkeys(keys))}
    sample = Sample(np.array([strata[key] for key in keys]), np.array([key[2] for key in strata], np.float64))
    if not np.allclose(sample.weights[sample.stratum], [row.weight for row in rows]):
        raise InputError(
            "These are not all the rows of their strata. Pass whole models, and narrow with `among`."
        )
    picked = [bool(among(row)) for row in rows]
    events = [counts and bool(event(row)) for row, counts in zip(rows, picked, strict=True)]
    return sample.rate(
        np.array(events), np.array(picked), within=np.array([bool(within(row)) for row in rows])
    )
