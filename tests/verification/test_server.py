import hashlib
import json
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest

from faultscope import FaultscopeError, open_model, verify
from faultscope.verification.server import connection
from faultscope.verification.server.predictions import MAX_DRIFT, distance, drift
from tests.support.model_server import MockLlamaServer, MockOllama
from tests.support.models import build_model

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}] {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
both_servers = pytest.mark.parametrize("serving", [MockLlamaServer, MockOllama])


def built(path, **changes):
    options = {"quant": "F16", "head_quant": "F16", "vocabulary": 1000} | changes
    return build_model(path, metadata={"tokenizer.chat_template": TEMPLATE}, **options)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return built(tmp_path_factory.mktemp("served") / "model.gguf")


@pytest.fixture(scope="module")
def baselines(model):
    paths = {serving: model.parent / f"{serving.__name__}.json" for serving in (MockLlamaServer, MockOllama)}
    for serving, path in paths.items():
        with serving(model) as server:
            assert verify(model, server=server.url, record=path, threads=1).agrees
    return paths


def damaged(model, path, tensor="blk.0.ffn_down.weight", value=np.float16(300)):  # noqa: B008
    with Path(shutil.copyfile(model, path)).open("r+b") as file:
        file.seek(open_model(model).tensor(tensor).byte_offset)
        file.write(value.tobytes())
    return path


def kinds(discrepancies):
    return [(each.stage, each.kind) for each in discrepancies]


@both_servers
@pytest.mark.fast
def test_a_sound_server_agrees_with_a_quantized_file(cli, tmp_path, serving):
    model = built(tmp_path / "model.gguf", quant="Q4_0", head_quant="Q8_0")
    with serving(model, kv_type="q8_0", repack=False) as server:
        ran = cli("verify", model, "--server", f"{server.url}/v1/", "--threads", 1, "--json")
    assert (ran.status, ran.json["findings"], ran.json["warnings"]) == (0, [], [])
    assert 0 < ran.json["drift"]["error"] < ran.json["drift"]["tolerance"]
    assert ran.json["llama_cpp"]["build"]


@both_servers
def test_a_server_that_loaded_a_file_before_it_was_mended_is_told_to_restart(cli, tmp_path, model, serving):
    with serving(damaged(model, tmp_path / "flipped.gguf")) as server:
        server.sha256 = hashlib.sha256(model.read_bytes()).hexdigest()
        ran = cli("verify", model, "--server", server.url, "--record", tmp_path / "b.json", "--json")
    (finding,) = ran.json["findings"]
    assert (ran.status, finding["stage"]) == (1, "memory")
    assert "The file shows no damage" in finding["message"] and finding["advice"].startswith("Restart")
    assert not (tmp_path / "b.json").exists()


def test_a_server_that_multiplies_in_floats_agrees_where_our_kernels_lose_much(tmp_path):
    """The head ignores its first input. Where that is an outlier, only its neighbours' rounding changes."""
    paths = [built(tmp_path / name, head_quant="Q8_0", tied=False) for name in ("outlier.gguf", "calm.gguf")]
    for path, gain in zip(paths, (100, 1), strict=True):
        tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(path, "r+").tensors}
        tensors["output.weight"][:, 2], tensors["output_norm.weight"][0] = 0, gain
    with MockLlamaServer(paths[1]) as server:
        result = verify(paths[0], server=server.url, threads=1)
    assert result.findings == [] and result.drift.tolerance < 0.005


@pytest.mark.parametrize("served_too", [False, True])
def test_a_damaged_file_is_not_laid_on_the_server(tmp_path, model, served_too):
    flipped = damaged(model, tmp_path / "flipped.gguf", value=np.float16(6e4))
    with MockLlamaServer(flipped if served_too else model) as server:
        result = verify(flipped, server=server.url, threads=1)
    assert kinds(result.findings) == [("file", "damaged")] + ([] if served_too else [("logits", "drift")])


@both_servers
def test_another_file_is_named_as_such(tmp_path, model, serving):
    with serving(built(tmp_path / "other.gguf", quant="Q4_0")) as server:
        result = verify(model, server=server.url, threads=1)
    assert kinds(result.findings) == [("file", "other_file"), ("logits", "drift")]


@pytest.mark.parametrize(
    ("serving", "template", "findings", "warnings"),
    [
        (MockLlamaServer, TEMPLATE.replace("m.role", "m['role']"), 0, 0),
        (MockLlamaServer, TEMPLATE.replace("] {{", "]{{"), 1, 0),
        (MockOllama, TEMPLATE.replace("] {{", "]{{"), 0, 1),
        (MockOllama, TEMPLATE.replace("</s>", "\n"), 1, 0),
    ],
)
def test_templates_are_held_together_by_their_prompts(model, serving, template, findings, warnings):
    with serving(model, template=template) as server:
        result = verify(model, server=server.url, threads=1)
    assert kinds(result.findings) == [("template", "prompt")] * findings
    assert kinds(result.warnings) == [("template", "prompt")] * warnings


def test_a_server_that_tokenizes_otherwise_is_found(model):
    with MockLlamaServer(model) as server:
        plain = server.on_tokenize
        server.on_tokenize = lambda body: plain({"content": body["content"].replace("é", "e")})
        (finding,) = verify(model, server=server.url, threads=1).findings
    assert (finding.stage, finding.text) == ("tokens", "é")


def test_an_ollama_that_tokenizes_otherwise_is_not_told_to_restart(model):
    with MockOllama(model) as server:
        plain = server.on_api_generate
        server.on_api_generate = lambda body: plain(body | {"prompt": body["prompt"] + " "})
        result = verify(model, server=server.url, threads=1)
    assert kinds(result.findings) == [("tokens", "count"), ("logits", "drift")]


@both_servers
@pytest.mark.parametrize(
    "fault", [None, {}, {"tensor": "output_norm.weight", "value": np.float32("nan")}], ids=str
)
def test_a_baseline_catches_a_fault_and_starts_no_worker(
    tmp_path, monkeypatch, model, baselines, serving, fault
):
    with serving(model if fault is None else damaged(model, tmp_path / "flipped.gguf", **fault)) as server:
        server.sha256 = hashlib.sha256(model.read_bytes()).hexdigest()
        monkeypatch.delattr("faultscope.llamacpp.process.Worker.__init__")
        monkeypatch.delattr("faultscope.llamacpp.process.Worker.call")
        result = verify(model, server=server.url, baseline=baselines[serving])
    assert kinds(result.findings) == ([] if fault is None else [("memory", "drift")])


def test_a_baseline_allows_other_rounding_and_notices_another_template(model, baselines):
    with MockLlamaServer(model, template="x", flash_attention=False) as server:
        result = verify(model, server=server.url, baseline=baselines[MockLlamaServer])
    assert kinds(result.findings) == [("template", "changed")]
    assert result.drift.error > 0 and result.drift.n_identical == 0


def shifted(server, size):
    """Move every other log-probability by what `size` returns, afresh for each request."""
    plain = server.likeliest

    def likeliest(*arguments):
        found = plain(*arguments)
        for candidate in found[::2]:
            candidate["logprob"] += size()
        return found

    server.likeliest = likeliest


@both_servers
def test_a_small_change_is_a_fault_only_if_it_is_steady(tmp_path, model, baselines, serving):
    rng = np.random.default_rng(0)
    for size, expected in (lambda: 0.03, [("memory", "steady_change")]), (lambda: rng.normal(0, 0.03), []):
        with serving(model) as server:
            shifted(server, size)
            result = verify(model, server=server.url, baseline=baselines[serving])
        assert kinds(result.findings) == expected and not result.drift.parts


def test_a_steady_change_is_no_fault_beside_other_requests_or_of_a_server_that_wavers(
    tmp_path, model, baselines
):
    with MockLlamaServer(model) as server:
        shifted(server, lambda: 0.03)
        server.canned["/slots"] = 200, [{"is_processing": False}, {"is_processing": True}]
        assert verify(model, server=server.url, baseline=baselines[MockLlamaServer]).agrees
    with MockOllama(model) as server:
        rng = np.random.default_rng(0)
        shifted(server, lambda: rng.normal(0, 0.03))
        assert verify(model, server=server.url, record=tmp_path / "b.json", threads=1).agrees
    with MockOllama(model) as server:
        assert verify(model, server=server.url, baseline=tmp_path / "b.json").agrees


def test_a_baseline_may_be_saved_again_by_an_editor(tmp_path, model, baselines):
    text = json.dumps(json.loads(baselines[MockOllama].read_text("utf-8")), indent=4)
    (tmp_path / "b.json").write_text(text, "utf-16", newline="\r\n")
    with MockOllama(model) as server:
        assert verify(model, server=server.url, baseline=tmp_path / "b.json").agrees


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"tolerance": 1.0}, "damaged or edited"),
        ({"version": 2}, "Upgrade faultscope"),
        ({"format": "other"}, "is no baseline"),
    ],
)
def test_a_baseline_that_cannot_be_trusted_is_refused(tmp_path, model, baselines, change, cause):
    stored = json.loads(baselines[MockOllama].read_text("utf-8"))
    (tmp_path / "b.json").write_text(json.dumps(stored | change))
    with MockOllama(model) as server, pytest.raises(FaultscopeError, match=cause):
        verify(model, server=server.url, baseline=tmp_path / "b.json")


def test_a_baseline_belongs_to_one_model_and_one_kind_of_server(tiny, model, baselines):
    with MockOllama(model) as server:
        with pytest.raises(FaultscopeError, match="another model"):
            verify(tiny, server=server.url, baseline=baselines[MockOllama])
        with pytest.raises(FaultscopeError, match="is of llama-server"):
            verify(model, server=server.url, baseline=baselines[MockLlamaServer])


def test_a_record_overwrites_nothing(model, baselines):
    with MockOllama(model) as server:
        with pytest.raises(FaultscopeError, match="exists"):
            verify(model, server=server.url, record=baselines[MockOllama])
        with pytest.raises(FaultscopeError, match="never written to"):
            verify(model, server=server.url, record=model, force=True)
        assert not server.requests


def test_ollama_is_asked_so_that_it_keeps_what_it_has_loaded(model, baselines):
    with MockOllama(model) as server:
        verify(model, server=server.url, threads=1)
        running = [body for path, body, _ in server.requests if path in ("/api/generate", "/api/chat")]
        assert {(body["options"]["num_ctx"], "keep_alive" in body) for body in running} == {(777, False)}
        server.loaded, server.requests = ("fish:latest",), []
        with pytest.raises(FaultscopeError, match="busy with fish:latest"):
            verify(model, server=server.url, baseline=baselines[MockOllama])
        assert "/api/generate" not in [path for path, *_ in server.requests]
        server.loaded = ()
        assert verify(model, server=server.url, server_model="Bird", baseline=baselines[MockOllama]).agrees
        with pytest.raises(FaultscopeError, match=r"no model named cat.*fish:latest, bird:latest"):
            verify(model, server=server.url, server_model="cat")


def test_the_key_is_sent_and_never_shown_or_stored(cli, tmp_path, monkeypatch, model):
    with MockLlamaServer(model, key="s3cret") as server:
        arguments = "verify", model, "--server", server.url, "--threads", 1
        assert "wants an API key" in cli(*arguments).err
        monkeypatch.setenv("FAULTSCOPE_API_KEY", "wrong")
        assert "refuses the key" in cli(*arguments).err
        monkeypatch.setenv("FAULTSCOPE_API_KEY", "s3cret\r\n")
        good = cli(*arguments, "--record", tmp_path / "b.json", "--html", tmp_path / "page.html", "--json")
        server.canned["/props"] = 500, {"error": "no room for s3cret"}
        echoed = cli(*arguments)
        typed = cli("verify", model, "--server", server.url.replace("//", "//me:s3cret@"))
    assert (good.status, echoed.status, typed.status) == (0, 2, 2)
    stored = [path.read_text("utf-8") for path in (tmp_path / "b.json", tmp_path / "page.html")]
    assert "s3cret" not in "".join([*good[1:], *echoed[1:], *typed[1:], *stored])


def test_nothing_but_the_address_given_is_asked(monkeypatch, model, baselines):
    with MockLlamaServer(model) as server, MockLlamaServer(model) as elsewhere:
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("http_proxy", elsewhere.url)
        assert verify(model, server=server.url, baseline=baselines[MockLlamaServer]).agrees
        server.canned["/props"] = 307, f"{elsewhere.url}/props"
        with pytest.raises(FaultscopeError, match="redirects"):
            verify(model, server=server.url)
        assert not elsewhere.requests


@pytest.mark.parametrize(
    ("serving", "path", "answer", "cause"),
    [
        (
            MockLlamaServer,
            "/props",
            (503, {"error": {"message": "Loading model"}}),
            "is busy (HTTP 503: Loading",
        ),
        (MockLlamaServer, "/completion", (None, None), "is busy or hangs"),
        (MockLlamaServer, "/completion", (200, {"content": "e"}), "gives no probabilities"),
        (MockLlamaServer, "/props", (404, ""), "is neither llama-server nor Ollama"),
        (MockLlamaServer, "/props", (200, "<html>"), "as neither llama-server nor Ollama"),
        (MockOllama, "/api/generate", (200, {"response": "e"}), "gives no probabilities"),
        (MockOllama, "/api/generate", (503, {"error": "server busy"}), "is busy"),
        (MockOllama, "/api/generate", (500, {"error": "out of memory"}), "out of memory"),
    ],
)
def test_a_server_that_cannot_be_asked_is_no_verdict(
    cli, monkeypatch, model, baselines, serving, path, answer, cause
):
    if answer[0] is None:
        monkeypatch.setattr(connection, "TIMEOUT_S", 1.0)
    with serving(model) as server:
        server.canned[path] = answer
        ran = cli("verify", model, "--server", server.url, "--baseline", baselines[serving])
    assert ran.status == 2 and cause in " ".join(ran.err.split())


def test_a_server_that_is_down_is_no_verdict(cli, model):
    with MockOllama(model) as server:
        pass
    ran = cli("verify", model, "--server", server.url)
    assert ran.status == 2 and "is down" in ran.err


@pytest.mark.parametrize(
    "arguments",
    [
        ("--server", "ftp://127.0.0.1"),
        ("--server", ""),
        ("--server", "127.0.0.1:port"),
        ("--record", "b.json"),
    ],
)
def test_options_that_name_no_server_are_refused(cli, model, arguments):
    ran = cli("verify", model, *arguments)
    assert ran.status == 2 and "--server" in ran.err


def test_distance_is_that_of_the_whole_distributions_where_the_lists_are_whole():
    first, second = {"a": 0.64, "b": 0.36}, {"b": 0.64, "a": 0.36}
    assert distance(first, second) == pytest.approx(2 * 0.2**2)
    # A token that just misses one list is no difference.
    assert distance({"a": 0.9, "b": 0.01}, {"a": 0.9, "c": 0.01}) == 0
    assert drift([first] * 8, [first] * 6 + [{}] * 2) == 0
    assert drift([first] * 8, [first] * 5 + [{}] * 3) == MAX_DRIFT
