"""The census of a whole head: shared out among the workers, and audited by real trials."""

from collections.abc import Sequence

import numpy as np

from faultscope.base.arrays import Ints
from faultscope.campaign.run.census.logits import UnprovenError
from faultscope.campaign.run.census.tally import FAILURES_SAMPLED, Scope, Tally, tally_rows
from faultscope.campaign.run.workers.local import WorkerPool
from faultscope.campaign.run.workers.worker import CampaignWorker
from faultscope.campaign.store.evidence import Census, CensusCount
from faultscope.faults import Fault
from faultscope.layout.bitmap import BitGroup
from faultscope.layout.container import Tensor

_TASK_WEIGHTS = 1 << 22
_TASK_TRIALS = 128
_LEAST_FAILURES_SAMPLED = 16


def take_census(pool: WorkerPool, groups: Sequence[BitGroup], rows_left_out: Ints, seed: int) -> Census:
    """Count the hard failures in some of the head's groups of bits, except in some rows.

    Raises UnprovenError if this head can have no census.
    """
    tensor = groups[0].tensor
    assert tensor
    selected = np.zeros(len(tensor.type.layout.bits), np.bool_)
    for group in groups:
        selected[list(group.run.positions)] = True
    scope, step = Scope(selected, rows_left_out, seed), max(_TASK_WEIGHTS // tensor.shape[0], 1)
    rows = range(tensor.n_rows)
    tasks = [pool.submit(_count, scope, rows[first : first + step]) for first in rows[::step]]
    tally, n_doubtful = Tally(tensor, seed), 0
    for task in tasks:
        part, n_judged = task.result()
        tally.merge(part)
        n_doubtful += n_judged
    counts = [_count_of(group, tensor, tally, len(rows_left_out)) for group in groups]

    failures = _sampled_failures(tally, counts)
    harmless = [*tally.survivors.tolist(), *tally.cleared.tolist()]
    sites = failures + harmless
    batches = (sites[first : first + _TASK_TRIALS] for first in range(0, len(sites), _TASK_TRIALS))
    audits = [pool.submit(CampaignWorker.try_alone, batch) for batch in batches]
    flips = [flip for audit in audits for flip in audit.result()]
    if {flip.site for flip in flips if flip.effect.is_hard()} != set(failures):
        raise UnprovenError("audit")
    return Census(counts=counts, failures=flips[: len(failures)], n_doubtful=n_doubtful, n_audited=len(flips))


def _count(worker: CampaignWorker, scope: Scope, rows: range) -> tuple[Tally, int]:
    """The tally of some rows, and how many of their flips the engine had to judge."""
    tally, doubtful = worker.call(tally_rows, scope, rows)
    hard = [site for site in doubtful if worker.effect_of(Fault.of([site])).is_hard()]
    tally.add_failures(np.array(hard, np.int64))
    return tally, len(doubtful)


def _count_of(group: BitGroup, tensor: Tensor, tally: Tally, n_rows_left_out: int) -> CensusCount:
    return CensusCount(
        bit_class=group.bit_class,
        field=group.field,
        rank=group.rank,
        bits=group.run.size // tensor.n_rows * (tensor.n_rows - n_rows_left_out),
        hard=int(tally.hard[list(group.run.positions)].sum()),
    )


def _sampled_failures(tally: Tally, counts: Sequence[CensusCount]) -> list[int]:
    """Sample the head's hard failures.

    Each class has its share of the sample, and a small one has enough for a rate of its own.
    """
    sites: list[int] = []
    for bit_class, sample in tally.failures.items():
        share = sum(count.hard for count in counts if count.bit_class is bit_class) / max(tally.hard.sum(), 1)
        sites += sample[: max(round(share * FAILURES_SAMPLED), _LEAST_FAILURES_SAMPLED)].tolist()
    return sites
