"""What it takes to run a campaign's models, or one of its trials, again."""

from pathlib import Path

import msgspec

from faultscope.base.errors import InputError, option
from faultscope.base.files import StrPath
from faultscope.base.progress import log
from faultscope.campaign.spec import MAX_TRIALS
from faultscope.campaign.store.opening import read_store
from faultscope.campaign.store.records import RunInfo, StoredTrial, Target
from faultscope.engine import NoiseFloor, Probe, Settings
from faultscope.layout.container import Model, open_model
from faultscope.llamacpp.builds import chosen, proved


class RunModel(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    path: str
    """Where the campaign last opened it."""
    sha256: str
    probe: Probe
    settings: Settings


class LoadedTrial(msgspec.Struct, frozen=True, kw_only=True):
    stored: StoredTrial
    model: RunModel
    noise_floor: NoiseFloor
    """The run's own, by which it was judged."""
    engine: str
    """The build of llama.cpp that ran it."""

    def open_model(self, name: StrPath | None) -> Model:
        """Open the very file that it was run on: where that was, or under another name."""
        ran_on = f"Trial {self.stored.trial_id} was run on {self.model.name}"
        remedy = f"Name that file as {option('model')}."
        if name is None and not Path(self.model.path).exists():
            raise InputError(f"{ran_on}, which is no longer at {self.model.path}. {remedy}")
        model = open_model(self.model.path if name is None else name)
        if model.sha256() != self.model.sha256:
            raise InputError(
                f"{ran_on}, whose SHA-256 is {self.model.sha256}. {model.name} has other bytes. {remedy}"
            )
        return model

    def floor_on_this_build(self) -> NoiseFloor | None:
        """The run's noise floor, or None and a warning if another build is chosen now."""
        if self.engine == str(proved()):
            return self.noise_floor
        log.warning("Trial %s ran on %s, and may differ on %s.", self.stored.trial_id, self.engine, proved())
        return None


def _run_model(info: RunInfo, target: Target, lanes: int | None) -> RunModel:
    assert target.facts and target.path
    return RunModel(
        name=target.name,
        path=target.path,
        sha256=target.facts.sha256,
        probe=msgspec.structs.replace(info.probe, text=target.text_read or info.probe.text),
        settings=msgspec.structs.replace(info.spec.engine, lanes=lanes, llama_cpp=chosen()),
    )


def run_models(run: StrPath) -> list[RunModel]:
    """A run's models. A row's `model` is one of their names."""
    with read_store(run) as store:
        info, targets = store.info(), store.targets()
    return [_run_model(info, target, info.spec.engine.lanes) for target in targets if target.facts]


def load_trial(run: StrPath, trial_id: int) -> LoadedTrial:
    with read_store(run) as store:
        trial = store.trial(trial_id) if trial_id >= 0 else None
        if trial is None:
            raise InputError(f"{run} has no trial {trial_id}. `campaign export` lists its trials.")
        target = {each.position: each for each in store.targets()}[trial_id // MAX_TRIALS]
        info, clean = store.info(), store.calibrations(target)[trial.kind]
    model = _run_model(info, target, clean.baseline.lanes)
    return LoadedTrial(stored=trial, model=model, noise_floor=clean.noise_floor, engine=info.engine)
