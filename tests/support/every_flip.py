"""Flipping bits one by one in a worker's engine, which a census and a campaign are held against."""

import contextlib
from unittest.mock import patch

import numpy as np

from faultscope.campaign.design.construction import map_bytes
from faultscope.campaign.run.census import device, tally
from faultscope.campaign.run.census.logits import UnprovenError
from faultscope.campaign.run.census.tally import Scope, judged_chunks
from faultscope.engine import Probe, judge, probe_text
from faultscope.engine.methods.head import Slab
from faultscope.engine.metrics.logits import pooled
from faultscope.engine.resident import Resident
from faultscope.faults import Fault
from faultscope.layout.bitmap import BitSet, Selection, select
from faultscope.layout.container import open_model
from faultscope.llamacpp.bindings import ggml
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


def census_and_engine(path, n_flips, windows, input_error=0.0):
    """Over every bit of some rows: how many flips, the engine's hard failures, and the census's hard and
    doubtful flips, in numpy and then in ggml's operations.

    One row is that of a token in the probe. In a tied head, the census must leave it out. `input_error`
    makes the census's inputs differ from the kernel's, as if that rounded coarsely.
    """
    resident = load(path, tokens=12, windows=windows)
    head = resident.model.head
    row_bits = 8 * head.n_bytes // head.n_rows
    tally._head(resident).inputs *= np.float32(1 + input_error)
    token = resident.windows[0].tokens[3]
    ranges = range(token, token + 1), range(200, 201 + n_flips // row_bits)
    scope = Scope(np.ones(len(head.type.layout.bits), bool), map_bytes(resident).head_rows_read, seed=0)
    found = []
    for on_device in (False, True):
        chunks = [chunk for rows in ranges for chunk in judged_chunks(resident, scope, rows, on_device)]
        counted, verdicts = zip(*chunks, strict=True)
        hard, _, doubtful = (set(np.concatenate(each).tolist()) for each in zip(*verdicts, strict=True))
        found.append((hard, doubtful))
    sites = (8 * head.byte_offset + np.concatenate(counted)[:, None] * row_bits + np.arange(row_bits)).ravel()
    return len(sites), set(hard_flips(resident, sites.tolist())), found


def whole_census_both_ways(path, chunk_values, piece_values):
    """A whole head's hard, surviving and doubtful flips, in numpy and then in ggml's operations."""
    resident = load(path, tokens=12, windows=2)
    head = resident.model.head
    scope = Scope(np.ones(len(head.type.layout.bits), bool), map_bytes(resident).head_rows_read, seed=0)
    found = []
    with (
        patch.object(tally, "_CHUNK_VALUES", chunk_values),
        patch.object(device, "_PIECE_VALUES", piece_values),
    ):
        for on_device in (False, True):
            verdicts = [each for _, each in judged_chunks(resident, scope, range(head.n_rows), on_device)]
            found.append([set(np.concatenate(each).tolist()) for each in zip(*verdicts, strict=True)])
    return found


def obstacle_of(path, tokens, *, input_error=0.0, sums_in_half=False):
    """Why some rows have no census, or None."""
    resident, outputs = load(path, tokens=tokens), Slab.outputs
    scope = Scope(np.ones(len(resident.model.head.type.layout.bits), bool), np.empty(0, np.int64), seed=0)

    def in_half(*arguments):
        with np.errstate(over="ignore"):
            return outputs(*arguments).astype(np.float16).astype(np.float32)

    if input_error:
        tally._head(resident).inputs *= np.float32(1 + input_error)
    with patch.object(Slab, "outputs", in_half if sums_in_half else outputs):
        try:
            tally.tally_rows(resident, scope, range(200, 210))
        except UnprovenError as error:
            return error.obstacle
    return None


def arithmetic_by_default(path, memory_left):
    """The name of the arithmetic that a census takes on a GPU. Without one, the CPU stands in for it."""
    resident = load(path, tokens=12)
    tally._head(resident)
    resident.backend.on_host = False
    with contextlib.ExitStack() as stack:
        if not memory_left:
            stack.enter_context(
                patch.object(ggml(), "backend_alloc_ctx_tensors_from_buft", return_value=None)
            )
        return type(stack.enter_context(contextlib.closing(tally._arithmetic(resident, 8, None)))).__name__


def census_failures(path):
    """How many hard failures the whole census counts. It fails if there is an obstacle.

    None if a GPU leaves an operation in the layers to the CPU, as CUDA does with tiny recurrent states.
    """
    resident = load(path, tokens=12)
    if not resident.backend.on_host and any(
        node.computed and node.device is None and node.op != "GET_ROWS" for node in resident.nodes
    ):
        return None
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
