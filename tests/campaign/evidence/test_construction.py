"""Bits that are harmless by construction are so in a real load."""

import struct

import numpy as np

from faultscope.base.errors import FormatError
from faultscope.campaign.design.construction import Spans, map_bytes
from faultscope.campaign.design.header_walk import unsettled_lengths
from faultscope.engine import Probe, probe_text
from faultscope.engine.client import Engine
from faultscope.engine.methods.vocabulary import changes_only_vocabulary, length_offsets
from faultscope.faults import Fault
from faultscope.layout.bitmap import BitRun, BitSet, bit_groups
from faultscope.layout.container import load_model, open_model, read_array
from faultscope.layout.container.overlay import Changes, View
from faultscope.llamacpp.process import Worker
from tests.support import oracle
from tests.support.models import build_model
from tests.support.rewrite import rewrite

TOKENS = "tokenizer.ggml.tokens"


def test_no_bit_that_is_harmless_by_construction_changes_a_logit_in_a_fresh_load(tmp_path):
    model = open_model(
        build_model(tmp_path / "m.gguf", arch="gpt2", tied=False, metadata={"general.name": "m"})
    )
    with Engine(model, Probe(text=probe_text(None), tokens=12), oracle.SETTINGS) as engine:
        harmless, texts = engine.call(map_bytes).harmless, engine.call(oracle.windows_of)
        by_role = {}
        for group in bit_groups(model):
            by_role.setdefault(group.role, []).extend(harmless.split(group.run)[0])
        by_role = {role: BitSet(runs) for role, runs in by_role.items() if runs}
        assert set(by_role) == {"metadata", "padding", "token_embd", "position_embd"}
        table = model.by_name["token_embd.weight"]
        assert by_role["token_embd"].size == 8 * table.n_bytes // 320 * (320 - len(set(texts[0])))

        def fresh(fault):
            with Worker() as worker:
                return oracle.fresh_logits(model, fault, texts, oracle.SETTINGS, tmp_path, worker)[0]

        rng = np.random.default_rng(0)
        drawn = [
            bit for role in ("token_embd", "position_embd") for bit in by_role[role].draw(n=3000, rng=rng)
        ]
        drawn += by_role["padding"].draw(n=8, rng=rng)
        word = int(length_offsets(model, model.metadata[TOKENS])[300]) + 8
        drawn += [8 * word + 30, 8 * model.metadata["tokenizer.ggml.scores"].end - 2]
        np.testing.assert_array_equal(fresh(Fault.of(drawn)), fresh(Fault.of([])))


def test_a_flip_in_the_vocabularys_text_loads_no_weights_and_ends_as_a_full_load_does(tiny):
    model = open_model(tiny)
    lengths = length_offsets(model, model.metadata[TOKENS]).tolist()
    unused, space, twin = 8 * (lengths[300] + 8) + 31, 8 * (lengths[259] + 8), 8 * (lengths[262] - 1)
    label = 8 * model.metadata["general.file_type"].value_start
    assert not any(
        changes_only_vocabulary(model, Fault.of(bits)) for bits in ([8 * lengths[9]], [unused, label])
    )
    with Engine(model, Probe(text=probe_text(None), tokens=12), oracle.SETTINGS) as engine:
        seen = []
        for bit in (unused, space, twin):
            quick, full = engine.measure(Fault.of([bit])), engine.measure(Fault.of([bit, label]))
            assert (quick.status, quick.nll, quick.retokenized) == (full.status, full.nll, full.retokenized)
            seen.append((quick.method == "vocabulary", quick.retokenized, quick.status == "ran"))
    assert seen[:2] == [(True, False, True), (True, True, True)]


def header_with(model, bit):
    """What a reader finds besides the tokens' text, or None if it refuses the file."""
    view = View.of(model.sources).changed(Changes.of_bits(np.array([bit], np.int64)))
    try:
        faulty = load_model(view.files[0])
    except FormatError:
        return None
    return faulty.shards[0].entries, faulty.tensors


def test_a_settled_length_is_refused_or_leaves_the_rest_of_the_header_alone(tiny):
    model = open_model(tiny)
    entry = model.metadata[TOKENS]
    unsettled, lengths = set(unsettled_lengths(model, entry).tolist()), length_offsets(model, entry).tolist()
    assert len(unsettled) < len(lengths)
    bits = [8 * start + bit for start in lengths[::16] + lengths[-8:] for bit in range(18)]
    outcomes = [header_with(model, bit) for bit in bits if bit // 8 not in unsettled]
    assert len(outcomes) > 200
    assert all(outcome in (None, (model.shards[0].entries, model.tensors)) for outcome in outcomes)


def test_a_length_that_uncovers_a_key_hidden_in_a_token_is_not_settled(tiny, tmp_path):
    clean = open_model(tiny)
    tokens = [token.decode() for token in read_array(clean, clean.metadata[TOKENS])]
    hidden = struct.pack("<Q", 16) + b"llama.rope.scale" + struct.pack("<II", 4, 2)
    for name, tail in (("plain", b"x" * len(hidden)), ("trap", hidden)):
        keys = {TOKENS: [*tokens[:-1], (b"ww" + tail).decode()]}
        model = open_model(rewrite(tiny, tmp_path / f"{name}.gguf", keys=keys))
        entry = model.metadata[TOKENS]
        assert (length_offsets(model, entry)[-1] in unsettled_lengths(model, entry)) == (name == "trap")


def test_spans_split_a_run_at_their_edges():
    inside, outside = Spans([(2, 3), (3, 4), (9, 20)]).split(BitRun(20, 80))
    assert [(run.start, run.end) for run in inside] == [(20, 24), (24, 32), (72, 80)]
    assert [(run.start, run.end) for run in outside] == [(32, 72)]
