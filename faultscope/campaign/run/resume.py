"""Whether a results file can go on under a spec, and which of its models is which."""

import importlib.metadata
import platform
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import psutil

from faultscope.base.errors import FaultscopeError, OutputError, option
from faultscope.campaign.run.targets import digest_of, open_target
from faultscope.campaign.spec import Spec
from faultscope.campaign.store.database import SCHEMA_VERSION
from faultscope.campaign.store.migrations import Version1Store
from faultscope.campaign.store.records import RunInfo, Target
from faultscope.campaign.store.store import Store
from faultscope.engine import Probe, Settings
from faultscope.llamacpp.builds import chosen, proved
from faultscope.llamacpp.machine import usable_cores

_LIBRARIES = ("faultscope-gguf", "numpy", "scipy")
# None of these can change a trial that has been run, or which one comes next.
_FREE_KEYS = {"models", "zoo", "trials", "precision", "upset_rate", "workers", "risk"}
_FREE_KEYS |= {
    "screens",
    "coefficients",
    "engine.threads",
    "engine.lanes",
    "probe.text",
    "probe.passage",
    "probe.tasks",
    "probe.allow_short",
}
_OLDER_CHECK = "The first {:,} trials were scored with an earlier `check`, which found less."
_PURPOSES = {
    "functions.fault_model": ("fault model", "fault"),
    "functions.fault_models": ("fault models", "fault"),
    "functions.metrics": ("metrics", "metrics"),
    "functions.defences": ("defences", "defences"),
}


def environment() -> dict[str, str]:
    return {
        **{name: importlib.metadata.version(name) for name in _LIBRARIES},
        **proved().as_versions(),
        "python": platform.python_version(),
        "platform": platform.platform(),
        "cores": str(usable_cores()),
        "memory_bytes": str(psutil.virtual_memory().total),
    }


def begin(
    store: Store, spec: Spec, probe: Probe, named: Sequence[Target], functions_sha256: str | None = None
) -> tuple[Store, RunInfo]:
    """Start a run, or take up the one that the store holds. A mere plan that doesn't fit is replaced."""
    spec = spec.without_passage()
    info = RunInfo(
        spec=spec,
        probe=probe,
        environment=environment(),
        llama_cpp=proved(),
        first_version=SCHEMA_VERSION,
        functions_sha256=functions_sha256,
    )
    if not store.is_blank():
        old = store.info()
        reasons = [*_changes(old, info), *_other_width(store, old.spec, spec, len(named))]
        if not store.has_results() and _aim(old.spec) != _aim(spec):
            reasons.append("its strata were drawn up for another aim")
        if not store.has_results() and old.functions_sha256 != functions_sha256:
            reasons.append("it was drawn up with other functions")
        targets = [] if reasons else _matched(store.targets(), named, reasons)
        if not reasons:
            # These chose the strata, which are stored.
            kept = msgspec.structs.replace(
                spec,
                risk=old.spec.uses_risk,
                screens=old.spec.uses_screens,
                coefficients=old.spec.coefficients,
                engine=msgspec.structs.replace(spec.engine, lanes=spec.engine.lanes or old.spec.engine.lanes),
            )
            probe = msgspec.structs.replace(probe, reads_markers=old.probe.reads_markers)
            info = msgspec.structs.replace(old, spec=kept, probe=probe, functions_sha256=functions_sha256)
            return _recorded(store, info, targets, afresh=False), info
        if store.has_results():
            raise OutputError(
                f"{store.path} can't be resumed: {'; '.join(reasons)}. "
                f"Name a new results file, or pass {option('force')} to start this one again."
            )
    info = msgspec.structs.replace(info, spec=msgspec.structs.replace(spec, screens=spec.uses_screens))
    if spec.has_own_probe:
        info = msgspec.structs.replace(info, text_sha256=info.text_digest)
    targets = [msgspec.structs.replace(target, position=i) for i, target in enumerate(named)]
    return _recorded(store, info, targets, afresh=True), info


def _recorded(store: Store, info: RunInfo, targets: Sequence[Target], *, afresh: bool) -> Store:
    """Write what the run consists of. A file that its owner has since opened to others stays so."""
    is_older = store.database.version < SCHEMA_VERSION
    if info.spec.holds_users_text and (afresh or is_older):
        store.database.make_private()
    if info.text_sha256:
        info = msgspec.structs.replace(info, probe=msgspec.structs.replace(info.probe, text=""))
    # Version 2 has the present tables, and lacks only fields that have defaults.
    if isinstance(store, Version1Store):
        store = store.migrated()
    store.begin(info, targets, afresh=afresh)
    if is_older and info.spec.defences and info.spec.faults.in_file:
        for target in filter(store.count, targets):
            store.add(target, _OLDER_CHECK.format(store.count(target)))
    return store


def settings_for(store: Store, spec: Spec, target: Target) -> Settings:
    """The engine's settings for a model. One that has been run keeps the width that it was run at."""
    lanes = _stored_width(store, target) or spec.engine.lanes
    return msgspec.structs.replace(spec.engine, lanes=lanes, llama_cpp=chosen())


def _stored_width(store: Store, target: Target) -> int | None:
    return max((clean.baseline.lanes for clean in store.calibrations(target).values()), default=None)


def _other_width(store: Store, old: Spec, spec: Spec, n_named: int) -> Iterator[str]:
    """Object to a new width of lanes if every model has begun.

    A new width is for the models that have yet to run, such as one that the first width didn't fit.
    """
    widths = [_stored_width(store, target) for target in store.targets()]
    all_begun = None not in widths and n_named <= len(widths)
    if all_begun and spec.engine.lanes not in (None, old.engine.lanes, *widths):
        yield f"it was begun with {option('lanes')} at {' and '.join(map(str, dict.fromkeys(widths)))}"


def _aim(spec: Spec) -> tuple[object, ...]:
    return spec.uses_risk, spec.uses_screens, spec.precision, spec.coefficients


def _flat(spec: Spec) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in msgspec.to_builtins(spec).items():
        flat |= {f"{key}.{k}": v for k, v in value.items()} if isinstance(value, dict) else {key: value}
    return flat


def _changes(old: RunInfo, new: RunInfo) -> Iterator[str]:
    before, after = _flat(old.spec), _flat(new.spec)
    for key in {**before, **after}:
        if key not in _FREE_KEYS and before.get(key) != after.get(key):
            was, now = (msgspec.json.encode(spec.get(key)).decode() for spec in (before, after))
            if key in _PURPOSES and before[key]:
                purpose, argument = _PURPOSES[key]
                yield (
                    f"it was run with the {purpose} {was}, whose code is not stored, so pass the same again "
                    f"as `{argument}` to `campaign_run` in Python"
                )
            else:
                yield f"{key} was {was} and is now {now}"
    if new.spec.screens not in (None, old.spec.uses_screens):
        yield f"it was begun {'with' if old.spec.uses_screens else 'without'} screens"
    elif old.spec.uses_screens and not new.spec.precision:
        yield f"it was begun with screens, which need a {option('precision')}"
    if new.spec.risk not in (None, old.spec.uses_risk):
        yield f"its strata were made {'with' if old.spec.uses_risk else 'without'} risk scores"
    if new.spec.coefficients not in (None, old.spec.coefficients):
        yield f"its strata were made with {old.spec.coefficients or 'the built-in coefficients'}"
    if old.text_digest != new.text_digest:
        yield "the probe's text has changed"
    if (old.probe.tasks and old.probe.tasks.questions) != (new.probe.tasks and new.probe.tasks.questions):
        yield "the tasks have changed"
    if old.engine != new.engine:
        yield f"the engine was {old.engine} and is now {new.engine}, which {option('llama_cpp')} chooses"


def _digest(source: str) -> str | None:
    try:
        return digest_of(open_target(source))
    except FaultscopeError:
        return None


def _matched(held: Sequence[Target], named: Sequence[Target], reasons: list[str]) -> list[Target]:
    """The run's models, known by digest if they moved, and then the new ones. Misfits go into `reasons`."""
    held_sources = {target.source for target in held}
    new = [target for target in named if target.source not in held_sources]
    digests: dict[str, str | None] = {}
    targets = []
    for target in held:
        if any(target.source == other.source for other in named):
            digest = _digest(target.source) if target.facts else None
            if target.facts and digest not in (None, target.facts.sha256):
                reasons.append(
                    f"the model {target.name} has changed (SHA-256 {digest}, was {target.facts.sha256})"
                )
            targets.append(target)
        elif target.facts:
            digests = digests or {other.source: _digest(other.source) for other in new}
            alike = (other for other in new if other.fault == target.fault)
            moved = next((other for other in alike if digests[other.source] == target.facts.sha256), None)
            if moved:
                new.remove(moved)
                targets.append(msgspec.structs.replace(target, source=moved.source))
            else:
                reasons.append(
                    f"it holds the model {target.name}, and none named now has that SHA-256 digest"
                )
    names = {target.name for target in targets}
    for position, target in enumerate(new, max((target.position + 1 for target in targets), default=0)):
        placed = msgspec.structs.replace(target, position=position)
        targets.append(placed.numbered() if target.name in names else placed)
    return targets
