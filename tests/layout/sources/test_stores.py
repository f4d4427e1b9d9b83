"""Ollama's store and Hugging Face's cache: names, searches, digests and advice."""

import json
import subprocess
from pathlib import Path

import pytest

from faultscope.base.errors import FaultscopeError, FormatError, InputError, SourceError
from faultscope.layout.container import open_model
from faultscope.layout.container.discover import find_models
from faultscope.layout.sources import (
    as_argument,
    expected_digest,
    given_digests,
    open_source,
    refetch_command,
)
from tests.support.models import build_model
from tests.support.stores import add_blob, hub_file, manifest_of, ollama_model, sha256


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "my store"))
    return tmp_path / "my store"


@pytest.fixture
def blobs(store, tiny):
    return ollama_model(store, "tiny:latest", [("model", tiny.read_bytes()), ("params", b"{}")])


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return open_model(build_model(tmp_path_factory.mktemp("set") / "m.gguf", shard_tensors=8)).paths


def names(*given):
    return [found.name for found in find_models(given).models]


@pytest.mark.parametrize(
    "name", ["tiny", "tiny:latest", "Tiny:LATEST", "library/tiny", "registry.ollama.ai/library/tiny:latest"]
)
def test_a_model_opens_by_each_of_its_ollama_names(cli, blobs, tiny, name):
    shown = cli("inspect", f"ollama:{name}", "--json").json
    assert (shown["name"], shown["bits"]) == (
        "ollama:tiny:latest",
        cli("inspect", tiny, "--json").json["bits"],
    )


@pytest.mark.parametrize(
    ("under", "name"),
    [
        ("manifests/registry.ollama.ai/me", "ollama:me/m:Q4"),
        ("manifests/hf.co/owner", "ollama:hf.co/owner/m:Q4"),
        ("manifests-v2/ollama.com/library", "ollama:m:Q4"),
        ("manifests-v2/host%3A5000/me", "ollama:host:5000/me/m:Q4"),
    ],
)
def test_every_listed_name_opens(store, under, name):
    layers = [("model", b"weights"), ("license", b"one"), ("license", b"two")]
    ollama_model(store, "m:Q4", layers, under)
    assert names("ollama:") == [name, f"{name}#license", f"{name}#license2"]
    assert [open_source(each).read(0, 9) for each in names(store)] == [data for _, data in layers]


def test_a_list_of_manifests_is_followed_to_those_that_were_pulled(store, blobs):
    child = add_blob(store, json.dumps(manifest_of(store, [("model", b"weights")])).encode())
    listing = {"manifests": [{"digest": f"sha256:{'0' * 64}"}, {"digest": child.name.replace("-", ":")}]}
    (store / "manifests/registry.ollama.ai/library/tiny/list").write_text(json.dumps(listing))
    assert open_source("ollama:tiny:list").read(0, 9) == b"weights"


@pytest.mark.parametrize(
    ("runners", "chosen"), [(("mlx", "ggml", "llamacpp"), "llamacpp"), (("other", "GGML", "mlx"), "GGML")]
)
def test_of_a_list_the_weights_are_those_that_ollama_runs_and_the_others_are_checked_too(
    store, blobs, runners, chosen
):
    children = []
    for runner in runners:
        child = add_blob(store, json.dumps(manifest_of(store, [("model", runner.encode())])).encode())
        children.append({"digest": child.name.replace("-", ":"), "runner": runner})
    (store / "manifests/registry.ollama.ai/library/tiny/list").write_text(json.dumps({"manifests": children}))
    assert open_source("ollama:tiny:list").read(0, 9) == chosen.encode()
    assert {"ollama:tiny:list#model2", "ollama:tiny:list#model3"} < set(names("ollama:"))


def test_a_store_in_the_users_home_does_not_hide_the_services(tmp_path, monkeypatch):
    own, service = tmp_path / ".ollama/models", tmp_path / "service"
    monkeypatch.delenv("OLLAMA_MODELS", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("faultscope.layout.sources.ollama._SERVICE_STORE", service)
    ollama_model(service, "served:latest", [("model", b"served")])
    for folder in ("blobs", "manifests/registry.ollama.ai/library/removed"):
        (own / folder).mkdir(parents=True)
    assert names("ollama:") == ["ollama:served:latest"]
    ollama_model(own, "own:latest", [("model", b"own")])
    assert [open_source(f"ollama:{name}").read(0, 9) for name in ("own", "served")] == [b"own", b"served"]


def test_several_blobs_of_weights_are_one_set(store, shards):
    paths = ollama_model(store, "big:1b", [("model", shard.read_bytes()) for shard in shards])
    assert names(store) == ["ollama:big:1b"]
    for name in ("ollama:big:1b", paths[1]):
        model = open_model(name)
        assert (list(model.paths), model.problems) == (paths, ())
    paths[2].unlink()
    assert [problem.kind for problem in open_model("ollama:big:1b").problems] == ["missing_shard"]


def test_a_store_is_searched_by_its_manifests_and_each_blob_is_found_once(store, blobs, tiny):
    ollama_model(store, "twin:latest", [("model", tiny.read_bytes())])
    (zeroed,) = ollama_model(store, "zeroed:1b", [("model", b"GGUF")])
    (gone,) = ollama_model(store, "gone:1b", [("model", b"GGUF gone")])
    zeroed.write_bytes(bytes(4))
    gone.rename(f"{gone}-partial")
    orphan = add_blob(store, b"GGUF orphan")
    for place in (store, store.parent, store / "blobs"):
        search = find_models([place])
        assert [(found.name, found.is_model, found.missing) for found in search.models] == [
            (str(orphan), True, False),
            ("ollama:gone:1b", True, True),
            ("ollama:tiny:latest", True, False),
            ("ollama:tiny:latest#params", False, False),
            ("ollama:zeroed:1b", True, False),
        ]
        assert [(each.name, each.reason) for each in search.skipped] == [
            (f"{gone}-partial", "a partial download"),
            ("ollama:twin:latest", "the same file as ollama:tiny:latest"),
        ]


def test_a_store_that_is_not_in_use_is_named_by_path_in_commands(store, blobs, monkeypatch):
    source = find_models([store]).models[0].open()
    assert as_argument(source) == "ollama:tiny:latest"
    monkeypatch.setenv("OLLAMA_MODELS", str(store / "elsewhere"))
    assert (source.name, as_argument(source)) == ("ollama:tiny:latest", str(blobs[0]))


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("tinny", "It has tiny:latest"),
        ("../../../blobs", "has no model"),
        ("tiny#x", "no part"),
        ("", "no model"),
    ],
)
def test_an_unknown_name_says_what_there_is(blobs, name, words):
    with pytest.raises(SourceError, match=words):
        open_source(f"ollama:{name}")


@pytest.mark.parametrize(
    "text",
    [
        "",
        "{}",
        "[" * 100_000,
        '{"layers": 3}',
        '{"layers": [{"mediaType": "x.model", "digest": "../../outside.gguf"}]}',
        '{"layers": [{"mediaType": "x.model", "digest": "sha256:/../../../outside.gguf"}]}',
        None,
    ],
    ids=lambda text: str(text)[:20],
)
def test_a_bad_manifest_is_told_and_leads_nowhere(store, blobs, text):
    good = store / "manifests/registry.ollama.ai/library/tiny/latest"
    if text is None:
        (store.parent / "outside").write_text(good.read_text())
        good.with_name("bad").symlink_to(store.parent / "outside")
    else:
        good.with_name("bad").write_text(text)
    bad, *rest = find_models([store]).models
    assert (bad.name, len(rest)) == ("ollama:tiny:bad", 2)
    with pytest.raises(FormatError, match="manifest of ollama:tiny:bad"):
        bad.open()


def test_any_flip_in_a_manifest_gives_an_answer(store, blobs):
    path = store / "manifests/registry.ollama.ai/library/tiny/latest"
    text, opened = path.read_bytes(), set()
    for at in range(len(text)):
        path.write_bytes(text[:at] + bytes([text[at] ^ 1 << at % 8]) + text[at + 1 :])
        try:
            opened.add(open_source("ollama:tiny").path)
        except FaultscopeError:
            opened.add(None)
    assert opened == {blobs[0], None}


@pytest.mark.posix
def test_the_advice_for_a_blob_clears_the_way_for_a_pull_and_loses_nothing(store, blobs, tmp_path, tiny):
    blobs[0].write_bytes(tiny.read_bytes()[:50_000])
    with pytest.raises(FormatError, match=r"truncated.*ollama pull tiny:latest"):
        open_model("ollama:tiny").require_sound()
    command = refetch_command(open_source(blobs[0]))
    failed = subprocess.run("ollama() { false; }; " + command, shell=True, capture_output=True)
    assert (failed.returncode, blobs[0].exists()) == (1, True)
    ran = subprocess.run('ollama() { echo "$@"; }; ' + command, shell=True, capture_output=True)
    assert (ran.stdout, blobs[0].exists()) == (b"pull tiny:latest\n", False)
    search = find_models([store])
    assert (search.models[0].refetch, len(search.models)) == ("ollama pull tiny:latest", 2)
    assert Path(search.skipped[0].name).stat().st_size == 50_000


@pytest.mark.parametrize("shared", [False, True])
def test_a_set_in_the_hubs_cache_is_found_once_and_opens_from_any_of_its_names(tmp_path, shards, shared):
    cache = tmp_path / "hub"
    links = [hub_file(cache, f"Q4/{shard.name}", shard.read_bytes(), shared=shared) for shard in shards]
    for shard in shards:
        hub_file(cache, f"Q4/{shard.name}", shard.read_bytes(), commit="d" * 40, shared=shared)
    repo = cache / "models--owner--repo"
    (repo / "blobs" / f"{'e' * 64}.incomplete").write_bytes(shards[0].read_bytes())
    for place in (cache, repo, repo / "blobs", *([cache / "blobs"] if shared else [])):
        (found,) = find_models([place]).models
        assert list(open_model(found.argument).paths) == links
    for entry in (links[1], repo / "blobs" / sha256(shards[1].read_bytes()), links[1].resolve()):
        assert list(open_model(entry).paths) == links
        assert expected_digest(open_source(entry)).sha256 == sha256(shards[1].read_bytes())


def test_a_link_of_the_cache_that_lost_its_blob_is_missing(tmp_path):
    link = hub_file(tmp_path, "m.gguf", b"GGUF")
    link.resolve().unlink()
    (found,) = find_models([tmp_path]).models
    assert (found.name, found.missing, "--force-download" in found.refetch) == (str(link), True, True)


@pytest.mark.parametrize(
    ("name", "trusted"), [("sha256-{}", True), ("sha256-{}.gguf", True), ("{}", False), ("blobs/{}", False)]
)
def test_only_a_name_that_says_so_is_taken_for_a_sha256(tmp_path, name, trusted):
    path = tmp_path / name.format("a" * 64)
    path.parent.mkdir(exist_ok=True)
    path.touch()
    (tmp_path / "link.gguf").symlink_to(path)
    for entry in (path, tmp_path / "link.gguf"):
        assert bool(expected_digest(open_source(entry))) == trusted


@pytest.mark.parametrize(("age_s", "trusted"), [(0.5, True), (-5, False), (9000, False)])
def test_the_note_of_a_download_holds_only_for_the_file_that_was_downloaded(tmp_path, age_s, trusted):
    model, note = tmp_path / "Q4" / "m.gguf", tmp_path / ".cache/huggingface/download/Q4/m.gguf.metadata"
    for path in (model, note):
        path.parent.mkdir(parents=True)
    model.touch()
    note.write_text(f"{'c' * 40}\n{'a' * 64}\n{model.stat().st_mtime + age_s}\n")
    assert bool(expected_digest(open_source(model))) == trusted


def test_a_typed_digest_may_be_spelled_as_tools_print_it():
    typed = ["A" * 64, f"sha256:{'a' * 64}", f" {'a' * 64}\n"]
    assert [digest.sha256 for digest in given_digests(typed, 3)] == ["a" * 64] * 3
    for wrong in (["a" * 63], ["g" * 64], typed):
        with pytest.raises(InputError, match="sha256"):
            given_digests(wrong, 1)


def test_a_folder_gives_each_model_once_and_names_the_rest(tmp_path, shards):
    folder = tmp_path / "models"
    (folder / ".git").mkdir(parents=True)
    for name in ("a.gguf", "no-suffix", "b.gguf.part", ".git/c.gguf"):
        (folder / name).write_bytes(b"GGUF")
    for name in ("notes.txt", "spoiled", "spoiled.seal"):
        (folder / name).write_bytes(b"text")
    (folder / "0-current.gguf").symlink_to("a.gguf")
    (folder / "loop").symlink_to(".")
    for shard in shards:
        (folder / shard.name).write_bytes(shard.read_bytes())
    search = find_models([folder, folder / shards[1].name])
    assert [found.path.name for found in search.models] == ["a.gguf", shards[0].name, "no-suffix", "spoiled"]
    assert [(Path(each.name).name, each.reason) for each in search.skipped] == [
        (".git", "hidden"),
        ("b.gguf.part", "a partial download"),
        ("loop", "a link to a folder that was searched"),
        ("notes.txt", "not a GGUF"),
        ("spoiled.seal", "not a GGUF"),
    ]
