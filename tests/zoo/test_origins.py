"""Models that no manifest lists: repositories, folders and unquantized GGUFs."""

import hashlib
import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest

from faultscope.base.errors import SourceError
from faultscope.engine import Settings
from faultscope.layout.container import open_model
from faultscope.llamacpp.runtime import Context, LoadedModel
from faultscope.zoo import build, build_file
from faultscope.zoo.commands import zoo_build
from tests.layout.sources.conftest import hub  # noqa: F401
from tests.support.architectures import build_architecture
from tests.support.checkpoints import write_checkpoint
from tests.support.server import COMMIT

pytestmark = pytest.mark.usefixtures("folder")


@pytest.fixture
def publish(hub):  # noqa: F811
    """Serve a folder's files as the repository Owner/Tiny-LM, and return the server."""

    def serve(folder):
        tree = []
        for path in folder.iterdir():
            for revision in ("main", COMMIT):
                hub.files[f"/Owner/Tiny-LM/resolve/{revision}/{path.name}"] = path.read_bytes()
            tree.append({"type": "file", "path": path.name, "size": path.stat().st_size, "oid": "0" * 40})
        hub.files[f"/api/models/Owner/Tiny-LM/tree/{COMMIT}"] = json.dumps(tree).encode()
        return hub

    return serve


def logits(path):
    with LoadedModel([path], Settings(threads=1)) as model, Context(model, 32) as context:
        return context.decode(model.tokenize("a river")).copy()


def test_a_repository_is_pinned_recorded_listed_and_served_offline(cli, folder, publish, monkeypatch):
    write_checkpoint(folder)
    publish(folder)
    built = cli("zoo", "build", "Owner/Tiny-LM", "--quant", "F16", "--json").json
    assert Path(built["files"][0]).name == "tiny-lm-F16.gguf"
    assert built["records"][0]["checkpoint"] == {"repo": "Owner/Tiny-LM", "revision": COMMIT}
    assert np.array_equal(logits(built["files"][0]), logits(build_file(folder, "F16")))
    listed = {model["name"]: model["files"] for model in cli("zoo", "list", "--json").json["models"]}
    assert listed[f"Owner/Tiny-LM@{COMMIT}"] == built["files"]
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for name in ("Owner/Tiny-LM", "hf:Owner/Tiny-LM@main", f"Owner/Tiny-LM@{COMMIT}"):
        assert str(build_file(name, "F16")) == built["files"][0]


def test_a_repositorys_files_of_version_1_serve_offline_without_the_checkpoint(
    folder, publish, tmp_path, monkeypatch
):
    write_checkpoint(folder)
    (folder / "README.md").write_text("---\nlicense: mit\n---\n")
    publish(folder)
    built = build_file("Owner/Tiny-LM", "F16")
    assert open_model(built).get("general.license") == "mit"
    (built.parent / "origin.json").unlink()
    shutil.rmtree(tmp_path / "hub")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert build_file(f"Owner/Tiny-LM@{COMMIT}", "F16") == built


@pytest.mark.parametrize(
    "options",
    [
        {"config": {"architectures": ["Qwen3ForCausalLM"]}},
        {"config": {"rope_scaling": {"rope_type": "yarn"}}},
        {"tokenizer": {"pre_tokenizer": {"type": "Metaspace"}}},
    ],
)
def test_an_unsupported_model_is_refused_before_its_weights_with_the_way_in(cli, folder, publish, options):
    write_checkpoint(folder, **options)
    server = publish(folder)
    ran = cli("zoo", "build", "Owner/Tiny-LM")
    assert ran.status == 2
    assert [path for path, _ in server.requests if not path.endswith(".json")] == []
    fetch, *_, convert, resume = (shlex.split(line) for line in ran.err.splitlines() if line.startswith("  "))
    assert fetch[:5] == ["hf", "download", "Owner/Tiny-LM", "--revision", COMMIT]
    assert convert[1:3] == ["llama.cpp/convert_hf_to_gguf.py", fetch[-1]]
    assert resume == ["faultscope", "zoo", "build", f"./{convert[-1]}"]


@pytest.mark.parametrize(("status", "words"), [(401, "HF_TOKEN"), (403, "gated"), (None, "/FILE.gguf")])
def test_a_gated_or_missing_repository_says_what_to_do(cli, hub, status, words):  # noqa: F811
    hub.status = status
    ran = cli("zoo", "build", "Owner/Tiny-LM")
    assert ran.status == 2
    assert words in ran.err


def test_a_half_downloaded_repository_is_refused_offline_and_finished_online(folder, publish, monkeypatch):
    write_checkpoint(folder)
    server = publish(folder)
    for revision in ("main", COMMIT):
        del server.files[f"/Owner/Tiny-LM/resolve/{revision}/model.safetensors"]
    with pytest.raises(SourceError):
        build_file("Owner/Tiny-LM", "F16")
    with monkeypatch.context() as offline:
        offline.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        with pytest.raises(SourceError, match=r"online|HF_HUB_OFFLINE"):
            build_file("Owner/Tiny-LM", "F16")
    publish(folder)
    assert build_file("Owner/Tiny-LM", "F16").is_file()


def test_a_gguf_on_the_hub_is_pinned_and_a_quantized_one_is_not_downloaded(cli, folder, publish, tmp_path):
    folder.mkdir()
    source = build_architecture(folder / "Lfm-BF16.gguf", "lfm2", quant="BF16")
    build_architecture(folder / "Lfm-Q4_0.gguf", "lfm2")
    publish(folder)
    ran = cli("zoo", "build", "hf:Owner/Tiny-LM/Lfm-Q4_0.gguf")
    assert (ran.status, list(tmp_path.glob("hub/**/*.gguf"))) == (2, [])
    assert "already quantized" in ran.err
    built = zoo_build("hf:Owner/Tiny-LM/Lfm-BF16.gguf", quant="Q8_0")
    assert Path(built.files[0]).name == "lfm-Q8_0.gguf"
    assert built.records[0].checkpoint.source == f"hf:Owner/Tiny-LM@{COMMIT}/Lfm-BF16.gguf"
    assert built.records[0].made_from == {source.name: hashlib.sha256(source.read_bytes()).hexdigest()}


def test_a_gguf_gets_every_variant(tmp_path):
    source = build_architecture(tmp_path / "hybrid.gguf", "granitehybrid", quant="F32")
    built = zoo_build(source, quant="Q5_0", variant="untied+pure+overrides+imatrix+requantized", threads=1)
    made = open_model(built.files[0])
    head, embedding = made.by_name["output.weight"], made.by_name["token_embd.weight"]
    assert head.type.name == "Q5_0"
    assert np.array_equal(made.read_blocks(head), made.read_blocks(embedding))
    assert made.by_name["blk.0.ffn_up_exps.weight"].type.name == "Q8_0"
    assert np.corrcoef(logits(built.files[0]).ravel(), logits(source).ravel())[0, 1] > 0.9


@pytest.mark.parametrize(("tensors_per_shard", "alignment"), [(12, 32), (0, 4096)])
def test_a_source_in_shards_or_aligned_otherwise_gives_one_file_that_loads(
    tmp_path, tensors_per_shard, alignment
):
    whole = build_architecture(tmp_path / "whole.gguf", "lfm2", quant="F16")
    reader = gguf.GGUFReader(whole)
    writer = gguf.GGUFWriter(tmp_path / "parts.gguf", "lfm2", split_max_tensors=tensors_per_shard)
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, field.contents(), *field.types[:2])
    writer.add_custom_alignment(alignment)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    last = max(tmp_path.glob("parts*.gguf"))
    for variant in ("plain", "untied"):
        built = build_file(last, "F16", variant=variant)
        assert np.array_equal(logits(built), logits(whole))


def test_experts_that_were_released_quantized_are_kept_as_they_are(tmp_path):
    source = open_model(build_architecture(tmp_path / "oss.gguf", "gpt-oss", quant="BF16"))
    made, name = open_model(build_file(source.paths[0], "Q8_0")), "blk.0.ffn_up_exps.weight"
    assert made.by_name["blk.0.attn_q.weight"].type.name == "Q8_0"
    assert np.array_equal(made.read_blocks(made.by_name[name]), source.read_blocks(source.by_name[name]))


def test_the_source_is_never_written_to(cli, tmp_path):
    source = build_architecture(tmp_path / "m-F16.gguf", "llama", quant="F16")
    before = source.read_bytes()
    ran = cli("zoo", "build", source, "--quant", "F16", "--out", tmp_path, "--force")
    assert (ran.status, source.read_bytes()) == (2, before)
    assert "is the input" in ran.err


def test_a_source_that_is_replaced_meanwhile_leaves_nothing_in_the_cache(tmp_path, monkeypatch):
    source = build_architecture(tmp_path / "m.gguf", "llama", quant="F16")
    monkeypatch.setattr(build, "confirm_types", lambda *_: build_architecture(source, "lfm2", quant="F16"))
    with pytest.raises(SourceError, match="changed during the build"):
        build_file(source, "Q8_0")
    assert not list(tmp_path.glob("cache/**/*.gguf"))


def test_a_full_disk_is_named_and_leaves_no_draft(tmp_path):
    source = build_architecture(tmp_path / "m.gguf", "llama", quant="F16")
    command = [
        "sh",
        "-c",
        'ulimit -f 40; exec "$@"',
        "sh",
        sys.executable,
        "-m",
        "faultscope",
        "zoo",
        "build",
    ]
    ran = subprocess.run([*command, source], capture_output=True, text=True, check=False)
    assert (ran.returncode, list(tmp_path.glob("cache/**/*.part"))) == (2, [])
    assert "may be full" in ran.stderr


def test_a_gguf_that_is_cut_short_or_does_not_load_is_refused(cli, tmp_path):
    source = build_architecture(tmp_path / "m.gguf", "llama", quant="F16", keys={"block_count": 3})
    assert "blk.2" in cli("zoo", "build", source).err
    source.write_bytes(source.read_bytes()[:-999])
    assert "truncated" in cli("zoo", "build", source).err
