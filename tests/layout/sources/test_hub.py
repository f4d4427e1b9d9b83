import errno
import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import faultscope.compare.diff
from faultscope.base.errors import SourceError
from faultscope.layout.container import load_model, open_model
from faultscope.layout.inspect import inspect
from faultscope.layout.sources import open_source, refetch_command
from faultscope.layout.sources.hub import download_snapshot
from tests.support.models import build_model
from tests.support.stores import COMMIT, hub_file

NAME, ROUTE, TOKEN = "hf:owner/repo/m.gguf", "/owner/repo/resolve/main/m.gguf", "Bearer hf_made_up"


def test_with_no_home_folder_a_download_says_what_to_set(hub, tiny, monkeypatch):
    hub.files[ROUTE] = tiny.read_bytes()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", "~nobody-at-all/.cache/huggingface/hub")
    with pytest.raises(SourceError, match=r"no home folder.*Set HF_HOME"):
        open_model(NAME)


def test_so_it_does_with_one_that_can_not_be_written_to(hub, tiny, monkeypatch):
    def refuse(path, *_, **__):
        raise PermissionError(errno.EACCES, "Permission denied", path)

    hub.files[ROUTE] = tiny.read_bytes()
    monkeypatch.setattr("os.mkdir", refuse)
    with pytest.raises(SourceError, match=r"Permission denied. Set HF_HOME"):
        open_model(NAME)


def test_a_header_is_read_without_a_download(hub, tiny, tmp_path):
    hub.files[ROUTE] = hub.files[ROUTE.replace("main", "v2")] = tiny.read_bytes()
    for name in (NAME, "hf:owner/repo@v2/m.gguf", hub.url + ROUTE.replace("resolve", "blob")):
        assert inspect(name).bits == inspect(tiny).bits
    assert not (tmp_path / "hub").exists()


@pytest.mark.parametrize(
    ("name", "revision"),
    [
        ("hf://models/owner/repo/m.gguf", "main"),
        ("hf:owner/repo@refs/pr/3/m.gguf", "refs/pr/3"),
        ("hf://owner/repo@my%2Fbranch/m.gguf", "my/branch"),
    ],
)
def test_the_hubs_own_forms_of_a_name_open(hub, tiny, name, revision):
    hub.files[ROUTE.replace("main", revision)] = tiny.read_bytes()
    model = open_model(name)
    assert model.sha256() == open_model(model.name).sha256() == open_model(tiny).sha256()
    assert inspect(name).bits == inspect(tiny).bits


def test_a_quant_names_its_file_online_and_from_the_cache(hub, tiny, monkeypatch):
    files = [
        "mmproj-F16.gguf",
        "m-BF16.gguf",
        "m.f16.gguf",
        "m-Q4_K_M.gguf",
        "m-UD-Q4_K_M.gguf",
        "m-IQ4_0.gguf",
    ]
    files += ["Q4_0/m-00001-of-00002.gguf", "Q4_0/m-00002-of-00002.gguf"]
    listing = [{"type": "file", "path": file, "size": 1, "oid": "0"} for file in files]
    hub.files = {ROUTE.replace("m.gguf", file): tiny.read_bytes() for file in files}
    hub.files["/api/models/owner/repo/tree/main"] = json.dumps(listing).encode()
    assert open_model("hf:owner/repo:F16").name == "hf:owner/repo/m.f16.gguf"
    assert inspect("hf:owner/repo:q4_0").name == "hf:owner/repo/Q4_0/m-00001-of-00002.gguf"
    for quant, words in (("Q4_K_M", "2 models"), ("Q4_K", "no model")):
        with pytest.raises(SourceError, match=f"{words}.*hf:owner/repo/m-Q4_K_M.gguf"):
            open_model(f"hf:owner/repo:{quant}")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert open_model("hf:owner/repo:F16").name == "hf:owner/repo/m.f16.gguf"


@pytest.mark.posix
def test_the_advice_for_a_cached_file_fetches_it_anew(hub, tiny, tmp_path):
    hub.files[ROUTE.replace("main", COMMIT)] = tiny.read_bytes()
    link = hub_file(tmp_path / "my cache", "m.gguf", tiny.read_bytes())
    link.write_bytes(b"spoiled")
    environment = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    environment |= {"HF_HUB_DISABLE_TELEMETRY": "1", "PATH": str(Path(sys.executable).parent)}
    subprocess.run(refetch_command(open_source(link)), shell=True, check=True, env=environment)
    assert link.read_bytes() == tiny.read_bytes()


@pytest.mark.parametrize("header_only", [False, True])
def test_all_shards_come_from_the_first_ones_commit_although_the_branch_moves(hub, tmp_path, header_only):
    first = build_model(tmp_path / "set.gguf", shard_tensors=8)
    for path in tmp_path.glob("*.gguf"):
        for revision in ("main", COMMIT):
            hub.files[f"/owner/repo/resolve/{revision}/{path.name}"] = path.read_bytes()
    source = open_source(f"hf:owner/repo/{first.name}", header_only=header_only)
    hub.files |= {route: b"another upload" for route in hub.files if "/main/" in route}
    model = load_model(source)
    assert (model.problems, model.sha256()) == ((), open_model(first).sha256())


def publish(hub, files, data):
    listing = [{"type": "file", "path": file, "size": 1, "oid": "0"} for file in files]
    hub.files = {ROUTE.replace("m.gguf", file): data for file in files}
    hub.files["/api/models/owner/repo/tree/main"] = json.dumps(listing).encode()


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("hf:owner/repo", ["m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m-Q8_0.gguf", "m-F16.gguf"]),
        ("hf:owner/repo", ["m-q8_0.gguf", "m-F16.gguf", "mmproj-Q4_K_M.gguf"]),
        ("hf:owner/repo", ["model.gguf", "imatrix.gguf", "mmproj.gguf", "README.md"]),
        ("hf.co/owner/repo", ["m-Q4_K_M.gguf", "m-F16.gguf"]),
        ("hf.co/owner/repo:latest", ["m-Q4_K_M.gguf", "m-F16.gguf"]),
        ("hf.co/owner/repo:F16", ["m-F16.gguf", "m-F16-imatrix.gguf", "m-Q4_K_M.gguf"]),
        ("hf:hf.co/owner/repo:F16", ["m-F16.gguf"]),
        ("huggingface.co/owner/repo:m-F16.gguf", ["m-F16.gguf", "m-Q4_K_M.gguf"]),
        ("huggingface.co/owner/repo/resolve/main/m-F16.gguf?download=true", ["m-F16.gguf"]),
        ("hf:owner/repo:IQ4_XS", ["m-IQ4_XS-imatrix.gguf", "m-imatrix.gguf"]),
        ("hf:owner/repo:Q4_0", ["m-Q4_0.gguf", "m-Q4_0-imatrix.gguf"]),
    ],
)
def test_the_names_that_llama_cpp_and_ollama_take_give_the_first_of_these_files(hub, tiny, name, files):
    publish(hub, files, tiny.read_bytes())
    assert open_model(name).paths[0].name == open_source(name, header_only=True).file_name == files[0]


def test_a_path_that_exists_is_not_taken_for_a_repository(hub, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("hf.co/owner").mkdir(parents=True)
    Path("hf.co/owner/repo").symlink_to(tiny)
    assert (open_model("hf.co/owner/repo").sha256(), hub.requests) == (open_model(tiny).sha256(), [])


@pytest.mark.parametrize("offline", [False, True])
def test_what_llama_cpp_downloaded_into_its_own_cache_is_used(hub, tmp_path, monkeypatch, offline):
    shards, cache = open_model(build_model(tmp_path / "m-Q4_0.gguf", shard_tensors=8)).paths, tmp_path / "own"
    links = [hub_file(cache, shard.name, shard.read_bytes(), shared=False) for shard in shards]
    (cache / "models--owner--repo/refs").mkdir()
    (cache / "models--owner--repo/refs/main").write_text(COMMIT)
    publish(hub, [shard.name for shard in shards], b"not to be fetched")
    monkeypatch.setenv("LLAMA_CACHE", str(cache))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", offline)
    assert list(open_model("hf:owner/repo:Q4_0").paths) == links


def test_diff_runs_the_files_that_it_compared_although_new_ones_are_uploaded(hub, tmp_path, monkeypatch):
    source = build_model(tmp_path / "f16.gguf", quant="F16", head_quant="F16")
    files = {"a": build_model(tmp_path / "a.gguf"), "b": source, "source": source}
    hub.files = {ROUTE.replace("m.gguf", name): path.read_bytes() for name, path in files.items()}
    compare = faultscope.compare.diff.compare

    def upload_then_compare(*arguments, **options):
        hub.files = dict.fromkeys(hub.files, b"no model")
        hub.headers = {"X-Repo-Commit": "d" * 40}
        return compare(*arguments, **options)

    monkeypatch.setattr(faultscope.compare.diff, "compare", upload_then_compare)
    monkeypatch.setattr("faultscope.speed.bench.measure_speeds", lambda models, *_, **__: models)
    names = {name: f"hf:owner/repo/{name}" for name in files}
    result = faultscope.diff(**names, evaluate=True, bench=True, tokens=16)
    assert (result.notes, result.evaluation.better, result.evaluation.model) == ([], "b", names["b"])
    assert [timed.sha256() for timed in result.benchmark] == [
        open_model(files[side]).sha256() for side in "ab"
    ]


def test_a_token_goes_only_to_its_own_host(hub, site, tiny):
    site.files["/cdn"] = tiny.read_bytes()
    hub.redirects[ROUTE] = f"{site.url}/cdn"
    inspect(NAME)
    inspect(f"{site.url}/cdn")
    hub.headers = {"X-Repo-Commit": COMMIT, "X-Linked-Etag": "e" * 64, "X-Linked-Size": tiny.stat().st_size}
    assert open_model(NAME).sha256() == open_model(tiny).sha256()
    assert (hub.tokens_seen(), site.tokens_seen()) == ({TOKEN}, {None})


def test_any_shard_downloads_its_whole_set(hub, tmp_path):
    first = build_model(tmp_path / "set.gguf", shard_tensors=8)
    hub.files = {f"/owner/repo/resolve/main/q4/{p.name}": p.read_bytes() for p in tmp_path.glob("*.gguf")}
    model = pickle.loads(pickle.dumps(open_model("hf:owner/repo/q4/set-00002-of-00003.gguf")))
    assert (len(model.paths), model.problems) == (3, ())
    assert model.sha256() == open_model(first).sha256()


def test_a_shard_that_the_hub_lacks_is_a_problem(hub, tmp_path):
    first = build_model(tmp_path / "set.gguf", shard_tensors=12)
    hub.files = {f"/owner/repo/resolve/main/{first.name}": first.read_bytes()}
    assert [p.kind for p in open_model(f"hf:owner/repo/{first.name}").problems] == ["missing_shard"]


def test_a_downloaded_file_serves_when_the_hub_is_down_or_offline(hub, tiny, monkeypatch):
    hub.files[ROUTE] = tiny.read_bytes()
    digest = open_model(NAME).sha256()
    hub.status = 503
    assert inspect(NAME).bits == inspect(tiny).bits
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    hub.requests.clear()
    assert open_model(NAME).sha256() == open_model(NAME, header_only=True).sha256() == digest
    with pytest.raises(SourceError, match="not cached"):
        inspect("hf:owner/repo/other.gguf")
    assert hub.requests == []


@pytest.mark.parametrize("header_only", [False, True])
@pytest.mark.parametrize(("status", "words"), [(401, "HF_TOKEN"), (403, "HF_TOKEN"), (None, "not found")])
def test_a_refusal_says_what_to_do(hub, status, words, header_only):
    hub.status = status
    with pytest.raises(SourceError, match=words):
        open_model(NAME, header_only=header_only)


@pytest.mark.parametrize(
    "name", ["hf:", "hf:owner", "hf.co/owner", "hf:owner/repo/", "hf:a/b/../c.gguf", "hf:a b/c/d.gguf"]
)
def test_a_malformed_name_is_refused_unasked(hub, name):
    with pytest.raises(SourceError, match="hf:owner/repo/file"):
        open_model(name)
    assert hub.requests == []


def test_offline_a_partial_snapshot_is_refused_unless_its_listing_shows_it_whole(hub, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    folder = tmp_path / "hub" / "models--owner--repo" / "snapshots" / COMMIT
    folder.mkdir(parents=True)
    (folder / "config.json").write_text("{}")
    with pytest.raises(SourceError, match=r"lacks tokenizer_config\.json"):
        download_snapshot("owner/repo", COMMIT, ["*.json"], "tokenizer_config.json")
    assert download_snapshot("owner/repo", COMMIT, ["*.json"], "config.json") == folder
    monkeypatch.setattr("huggingface_hub.get_cached_repo_tree", lambda *_, **__: ["config.json"])
    assert download_snapshot("owner/repo", COMMIT, ["*.json"], "tokenizer_config.json") == folder
    assert not hub.requests
