"""Files that llama.cpp refuses: that `check` knows them, and what it says of the cause."""

import os
import signal
import time

import numpy as np
import pytest

from faultscope import FormatError, check
from faultscope.integrity.findings import Caution
from faultscope.integrity.rules import builtin
from faultscope.integrity.rules.subject import Subject
from faultscope.layout.container import open_model
from faultscope.llamacpp import loader as loader_module
from faultscope.llamacpp.process import WorkerDiedError
from faultscope.llamacpp.runtime import LoadedModel, RefusedError
from faultscope.llamacpp.settings import Settings
from tests.support.architectures import CAUSAL, WITHOUT_PERPLEXITY, build_architecture
from tests.support.chat import TOKENS, TYPES, WIDTH
from tests.support.ggufs import Raw, flipped, gguf_bytes

KV_HEADS = "llama.attention.head_count_kv"


def told(result):
    return [finding.kind for finding in result.findings], [warning.kind for warning in result.warnings]


def rename(old, new):
    return lambda weights: weights.update({new: weights.pop(old)})


def test_sound_models_of_every_architecture_pass_strictly(tmp_path, chat):
    paths = [build_architecture(tmp_path / f"{name}.gguf", name) for name in (*CAUSAL, *WITHOUT_PERPLEXITY)]
    result = check([*paths, chat(), chat(experts=4)], strict=True)
    assert (told(result), len(result.models)) == (([], []), len(paths) + 2)


@pytest.mark.parametrize(
    ("keys", "edit", "kind", "facts"),
    [
        ({KV_HEADS: 2}, None, "shape_mismatch", ["attn_k", f"With {KV_HEADS} = 1 it loads"]),
        ({KV_HEADS: None}, None, "shape_mismatch", [f"no {KV_HEADS}", f"With {KV_HEADS} = 1"]),
        ({"llama.feed_forward_length": 128}, None, "shape_mismatch", ["feed_forward_length = 96"]),
        ({"llama.embedding_length": 128}, None, "shape_mismatch", ["token_embd", "embedding_length = 64"]),
        ({"llama.block_count": 1}, None, "stray_tensor", ["blk.1.attn_norm", "block_count = 2"]),
        ({"llama.block_count": 3}, None, "missing_layer", ["block_count", "should be 2"]),
        ({"llama.rope.dimension_count": 16}, None, "refused_by_loader", ["dimension_count = 32 it loads"]),
        ({"llama.context_length": None}, None, "missing_key", ["llama.context_length"]),
        ({"llama.context_length": "long"}, None, "refused_by_loader", ["context_length has wrong type"]),
        ({"tokenizer.ggml.merges": None}, None, "missing_key", ["tokenizer.ggml.merges"]),
        ({"general.architecture": "llamb"}, None, "wrong_architecture", ["'llamb'", "llama.block_count"]),
        ({"general.architecture": "qwen2"}, None, "wrong_architecture", ["'qwen2'", "llama.block_count"]),
        ({"general.architecture": None}, None, "wrong_architecture", ["is missing"]),
        ({"tokenizer.ggml.tokens": [*TOKENS[:-1], "the"]}, None, "duplicate_token", ["257 'the'", "263"]),
        (
            {
                "tokenizer.ggml.tokens": [*TOKENS, "<|pad|>"],
                "tokenizer.ggml.token_type": np.array([*TYPES, 3]),
            },
            None,
            "vocabulary_mismatch",
            ["265 tokens", "token_embd.weight has room for 264", "264 '<|pad|>'"],
        ),
        ({}, lambda weights: weights.pop("blk.1.ffn_up.weight"), "missing_tensor", ["blk.1.ffn_up.weight"]),
        ({}, rename("blk.1.ffn_up.weight", "blk.1.ffn_uq.weight"), "missing_tensor", ["has blk.1.ffn_uq"]),
        ({}, lambda weights: weights.update({"blk.0.inv_freq": np.ones(8)}), "stray_tensor", ["0.inv_freq"]),
        (
            {},
            lambda weights: weights.update({"blk.1.ffn_norm.weight": np.ones(WIDTH + 8)}),
            "shape_mismatch",
            ["blk.1.ffn_norm.weight is 72", "llama.embedding_length = 64"],
        ),
    ],
)
def test_a_file_that_contradicts_itself_is_a_finding_with_its_cause(chat, keys, edit, kind, facts):
    (finding,) = check(chat(keys, edit)).findings
    assert finding.kind == kind
    assert [fact for fact in facts if fact not in finding.message] == [], finding.message


@pytest.mark.parametrize(
    ("options", "kind", "fact"),
    [
        ({"arch": "llama9"}, "unknown_architecture", "'llama9'"),
        ({"keys": {"tokenizer.ggml.pre": "our own"}}, "unknown_pretokenizer", "'our own'"),
        ({"keys": {"tokenizer.ggml.model": "gpt9"}}, "unknown_tokenizer", "'gpt9'"),
        ({"keys": {"tokenizer.ggml.model": None, "tokenizer.ggml.tokens": None}}, "other_runtime", "no tok"),
        ({"keys": {"custom": [[1], [2]]}}, "nested_array", "custom"),
        (
            {"keys": {"llama.vision.block_count": 1}, "edit": lambda w: w.update({"v.norm": np.ones(8)})},
            "other_runtime",
            "Ollama",
        ),
    ],
)
def test_a_file_for_another_build_is_a_warning_that_only_strict_fails(cli, chat, options, kind, fact):
    path = chat(**options)
    ran = cli("check", path, "--json")
    assert (ran.status, ran.json["findings"]) == (0, [])
    ((warning,), (model,)) = ran.json["warnings"], ran.json["models"]
    assert (warning["kind"], warning["model"], fact in warning["message"]) == (kind, model["name"], True)
    assert cli("check", path, "--strict").status == 1
    assert cli("check", path, "--strict", "--ignore", kind).status == 0


def test_an_unknown_kind_to_ignore_is_refused_with_the_known_ones(cli, tiny):
    ran = cli("check", tiny, "--ignore", "no_stop,nostop")
    assert (ran.status, "'nostop'" in ran.err, "marker_as_text" in ran.err) == (2, True, True)


@pytest.mark.parametrize(
    ("second", "findings", "warnings"),
    [
        (Raw("b", (8,), 0, bytes(64), offset=64), ["gap"], []),
        (Raw("b", (8,), 1 << 20, bytes(32)), ["absurd_type"], []),
        (Raw("b", (8,), 140, bytes(32)), [], ["unknown_type"]),
        (Raw(b"b\xe2", (8,), 0, bytes(32)), ["garbled_name"], []),
        (Raw("b\x01", (8,), 0, bytes(32)), ["garbled_name"], []),
    ],
)
def test_the_tensor_table_is_judged_without_the_loader(saved, second, findings, warnings):
    assert told(check(saved(gguf_bytes({}, [Raw("a", (8,), 0, bytes(32)), second])))) == (findings, warnings)


def test_the_advised_copy_loads(chat, follow):
    stale = {"split.no": np.uint16(0), "split.count": np.uint16(3), "split.tensors.count": 20}
    for keys, fact in (({KV_HEADS: 2}, "head_count_kv"), (stale, "all 20 tensors")):
        path = chat(keys)
        (finding,) = check(path).findings
        assert fact in finding.message
        follow(finding.message)
        assert check(path.with_stem(f"{path.stem}-fixed"), strict=True).sound


@pytest.mark.posix
def test_a_loader_that_aborts_or_hangs_is_a_result_and_the_next_file_is_checked(chat, loader, monkeypatch):
    result = check([chat({"llama.expert_count": 1, "llama.expert_used_count": 2}), chat()])
    assert [model.verdict for model in result.models] == ["damaged", "sound"]
    os.kill(loader.run(os.getpid), signal.SIGSTOP)
    monkeypatch.setattr(loader_module, "TIMEOUT_S", 0.2)
    (finding,) = check(chat()).findings
    assert (finding.died, "no answer" in finding.message) == (True, True)


def _really_loads(path):
    try:
        LoadedModel([path], Settings(threads=1)).close()
    except RefusedError:
        return False
    return True


def passes(path, **options):
    try:
        return check(path, **options).sound
    except FormatError as error:
        assert path.name in str(error)
        return False


def test_no_header_flip_that_llama_cpp_refuses_passes_strictly(chat, saved, loader):
    model = open_model(chat())
    data, rng = model.paths[0].read_bytes(), np.random.default_rng(0)
    # Flips among the tokens would be most of them, and each repeated token costs a new worker.
    tokens = model.metadata["tokenizer.ggml.tokens"]
    places = [at for at in range(model.shards[0].table_end) if not tokens.value_start + 40 < at < tokens.end]
    n_passed = 0
    for at in rng.choice(places, 160).tolist():
        path = saved(flipped(data, 8 * at + int(rng.integers(8))))
        if passes(path, strict=True):
            n_passed += 1
            assert loader.run(_really_loads, open_model(path).files[0])
    assert n_passed > 25


def test_nine_in_ten_flips_in_the_tensor_table_are_findings(chat, saved):
    model = open_model(chat())
    table = 8 * model.tensors[0].entry_start, 8 * model.shards[0].table_end
    bits = np.random.default_rng(0).integers(*table, 100).tolist()
    assert np.mean([passes(saved(flipped(model.paths[0].read_bytes(), bit))) for bit in bits]) < 0.1


def test_a_new_rule_needs_only_its_record_and_a_line_in_a_table(cli, tiny, monkeypatch):
    class ShortContext(Caution, kw_only=True):
        """The context is short."""

        kind: str = "short_context"
        n_tokens: int

    def short_context(subject):
        yield ShortContext(n_tokens=subject.model.hyperparameter("context_length"))

    monkeypatch.setattr(builtin, "HEADER_RULES", (*builtin.HEADER_RULES, short_context))
    assert "warning short_context: The context is short. (n_tokens 512)" in cli("check", tiny).out
    assert cli("check", tiny, "--json").json["warnings"][0]["n_tokens"] == 512
    assert check(tiny, strict=True, ignore="short_context").sound


def test_an_interrupted_scan_does_not_wait_for_the_loader(chat, monkeypatch):
    with loader_module.Loader() as loader:
        loader.run(os.getpid)
        ended = []

        def hang(_):
            try:
                loader.run(time.sleep, 20)
            except WorkerDiedError:
                ended.append("killed")

        monkeypatch.setattr(loader, "ask", hang)
        with pytest.raises(KeyboardInterrupt), Subject(open_model(chat()), loader).asking_meanwhile():
            raise KeyboardInterrupt
    assert ended == ["killed"]


def test_a_scan_that_fails_leaves_the_loader_fit_for_the_next_model(chat, loader):
    subject = Subject(open_model(chat()), loader)
    assert subject.answer.refusal is None
    with pytest.raises(FormatError), subject.asking_meanwhile():
        raise FormatError("unreadable")
    assert check(chat()).sound
