"""Flipping bits one by one in a worker's engine, which a census and a campaign are held against."""

import numpy as np

from faultscope.bitmap import BitSet, Selection, select
from faultscope.campaign.evidence.census.tally import Scope, judged_chunks
from faultscope.campaign.evidence.construction import map_bytes
from faultscope.container import open_model
from faultscope.engine import Probe, judge, probe_text
from faultscope.engine.metrics.logits import pooled
from faultscope.engine.resident import Resident
from faultscope.faults import Fault
from tests.support.models import build_model
from tests.support.oracle import SETTINGS
from tests.support.rewrite import rewrite


def load(path, *, tokens, windows=1):
    return Resident(open_model(path), Probe(text=probe_text(None), tokens=tokens, windows=windows), SETTINGS)


def hard_flips(resident, sites):
    clean_nll = resident.baseline().nll
    measured = (pooled(*resident.trial(resident.weights.hit_by(Fault.of([site])))) for site in sites)
    outcomes = (judge(each, clean_nll=clean_nll, floor_kl=0) for each in measured)
    return [site for site, outcome in zip(sites, outcomes, strict=True) if outcome.hard]


def census_and_engine(path, n_flips, windows):
    """Over every bit of some rows: how many flips, the census's verdicts, and the engine's hard failures.

    One row is that of a token in the probe. In a tied head, the census must leave it out.
    """
    resident = load(path, tokens=12, windows=windows)
    head = resident.model.head
    row_bits = 8 * head.n_bytes // head.n_rows
    token = resident.windows[0].tokens[3]
    ranges = range(token, token + 1), range(200, 201 + n_flips // row_bits)
    scope = Scope(np.ones(len(head.type.layout.bits), bool), map_bytes(resident).head_rows_read, seed=0)
    chunks = [chunk for rows in ranges for chunk in judged_chunks(resident, scope, rows)]
    counted, verdicts = zip(*chunks, strict=True)
    sites = (8 * head.byte_offset + np.concatenate(counted)[:, None] * row_bits + np.arange(row_bits)).ravel()
    hard, _, doubtful = (set(np.concatenate(each).tolist()) for each in zip(*verdicts, strict=True))
    return len(sites), hard, doubtful, set(hard_flips(resident, sites.tolist()))


def census_failures(path):
    """How many hard failures the whole census counts. It fails if there is an obstacle."""
    resident = load(path, tokens=12)
    head, byte_map = resident.model.head, map_bytes(resident)
    assert not byte_map.head_has_other_readers
    scope = Scope(np.ones(len(head.type.layout.bits), bool), byte_map.head_rows_read, seed=0)
    return sum(len(verdicts.hard) for _, verdicts in judged_chunks(resident, scope, range(head.n_rows)))


def build_smallest_model(path):
    """So small that every bit of its tensors can be flipped in seconds, with logits large enough to ruin."""
    built = build_model(
        path.with_suffix(".built"), layers=1, width=32, ffn=32, heads=1, vocabulary=264, head_quant="Q4_0"
    )

    def sharpened(tensors):
        gains, kind = tensors["output_norm.weight"]
        return tensors | {"output_norm.weight": (3 * gains, kind)}

    return rewrite(built, path, tensors=sharpened)


def rate_of_every_flip(path, tokens, classes=()):
    """The hard failures among the bits of a model's tensors, or some classes of them, and how many bits."""
    resident = load(path, tokens=tokens)
    bits = BitSet(group.run for group in select(resident.model, Selection(tensors=("*",), classes=classes)))
    sites = [bits.address(place) for place in range(bits.size)]
    return len(hard_flips(resident, sites)), len(sites)
