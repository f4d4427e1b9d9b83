"""A results file's trials as self-contained rows, and one of them for replay."""

import itertools
from collections.abc import Iterator

import msgspec

from faultscope.base.errors import InputError, SourceError
from faultscope.base.files import StrPath
from faultscope.campaign.design.populations import population_of
from faultscope.campaign.design.strata import describe
from faultscope.campaign.spec import MAX_TRIALS
from faultscope.campaign.store.opening import read_store
from faultscope.campaign.store.records import Target
from faultscope.campaign.store.rows import ROWS_VERSION, TrialRow
from faultscope.campaign.store.store import Store
from faultscope.campaign.store.table import OUTCOMES, TrialTable
from faultscope.engine import Measurement, NoiseFloor, Outcome, Probe, Settings, saturating_exp
from faultscope.engine.types import log_ppl_ratio
from faultscope.faults import Fault, Intervention, RunningFault
from faultscope.llamacpp.builds import chosen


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
    engine: str
    """The build of llama.cpp that ran it."""


class LoadedTrial(msgspec.Struct, frozen=True, kw_only=True):
    trial_id: int
    model: RunModel
    bits: list[int]
    measured: Measurement
    outcome: Outcome
    noise_floor: NoiseFloor
    """The run's own, by which it was judged."""
    running_fault: RunningFault | None = None

    @property
    def fault(self) -> Intervention:
        return self.running_fault or Fault.of(self.bits)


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
                probe=msgspec.structs.replace(info.probe, text=target.text_read or info.probe.text),
                settings=msgspec.structs.replace(info.spec.engine, llama_cpp=chosen()),
                engine=info.engine,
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
        trial = store.trial(trial_id) if trial_id >= 0 else None
        if trial is None:
            raise InputError(f"{run} has no trial {trial_id}. `campaign export` lists its trials.")
        target, model = _run_models(store)[trial_id // MAX_TRIALS]
        clean = store.calibrations(target)[trial.kind]
    settings = msgspec.structs.replace(model.settings, lanes=clean.baseline.lanes)
    return LoadedTrial(
        trial_id=trial_id,
        model=msgspec.structs.replace(model, settings=settings),
        bits=trial.bits,
        measured=trial.measured,
        outcome=clean.judge(trial.measured),
        noise_floor=clean.noise_floor,
        running_fault=trial.running_fault,
    )


def model_rows(store: Store, target: Target, table: TrialTable) -> Iterator[TrialRow]:
    """The trials of a table that was read from this store, with all that is stored of each."""
    assert target.facts
    spec, cells, calibrations, sample = table.spec, table.cells, table.calibrations, table.sample
    population = population_of(spec)
    drawn_from = population.description
    # A run's rows keep the words of the version that began it.
    older_names: dict[str | None, str] = {"vocabulary": "reload"} if store.info().first_version == 1 else {}
    names = [describe(cells[first:last]) for first, last in itertools.pairwise([*table.starts, len(cells)])]
    trials = store.trials(target)
    for index, stratum in enumerate(sample.stratum.tolist()):
        trial = next(trials, None)
        # No two runs of a trial take the very same time.
        if trial is None or trial.measured.seconds != table.seconds[index]:
            raise SourceError(f"{store.path} holds another run than when it was opened. Open it again.")
        cell, clean = cells[trial.cell], calibrations[trial.kind]
        place, measured = trial.place, trial.measured
        rise = log_ppl_ratio(measured, clean.baseline.nll)
        yield TrialRow(
            trial_id=trial.trial_id,
            model=target.name,
            bits=trial.bits,
            site=place.site,
            tensor=place.tensor,
            role=place.role,
            type=cell.type,
            layer=place.layer,
            block=place.block,
            field=place.field,
            field_bit=place.field_bit,
            bit_class=cell.bit_class,
            rank=cell.rank,
            in_head=cell.in_head,
            fault=population.fault_name(cell),
            stratum=names[stratum],
            population=int(sample.populations[stratum]),
            weight=float(sample.weights[stratum]),
            outcome=OUTCOMES[table.outcome[index]],
            ppl_ratio=None if rise is None else saturating_exp(rise),
            kl_mean=measured.kl_mean,
            top1_changed=measured.top1_changed,
            nll=measured.nll,
            identical=measured.identical,
            flat=measured.flat,
            retokenized=measured.retokenized,
            method=older_names.get(measured.method, measured.method),
            worker_kind=trial.kind,
            clean_nll=clean.baseline.nll if measured.clean_nll is None else measured.clean_nll,
            floor_kl=clean.noise_floor.kl_at(measured.depth),
            alarms={name: name in trial.alarms for name in clean.defence_bytes},
            version=ROWS_VERSION,
            sha256=target.facts.sha256,
            seed=spec.seed,
            drawn_from=drawn_from,
            group=cell.group,
            value_before=measured.value_before,
            value_after=measured.value_after,
            position=place.position,
            step=place.step,
            element=place.element,
            running_fault=trial.running_fault,
            metrics=trial.metrics,
            lanes=clean.baseline.lanes,
        )
