"""The tasks that a worker runs for evidence other than single trials."""

from collections.abc import Sequence

from faultscope.campaign.run.workers.worker import CampaignWorker
from faultscope.campaign.store.evidence import QUIET_NATS, Effect, LoneFlip
from faultscope.faults import Fault
from faultscope.layout.bitmap import BitMap


def effect_of(worker: CampaignWorker, fault: Fault) -> Effect:
    """Measure a fault against the worker's own clean pass, since a cluster's workers may round
    differently."""
    return Effect.of(worker.engine.measure(fault), worker.engine.baseline.nll)


def planted_effect(worker: CampaignWorker, fault: Fault) -> Effect:
    """Run a pool that holds a known failure only until it can't be quiet."""
    drift = worker.engine.drift_past(fault, QUIET_NATS)
    return effect_of(worker, fault) if drift is None else Effect(None, drift)


def try_alone(worker: CampaignWorker, sites: Sequence[int]) -> list[LoneFlip]:
    bitmap, flips = BitMap(worker.model), []
    for site in sites:
        effect = effect_of(worker, Fault.of([site]))
        alarms = worker.alarms([Fault.of([site])])[0] if effect.is_hard() else {}
        flips.append(LoneFlip(site, bitmap.locate(site).bit_class, effect, alarms))
    return flips
