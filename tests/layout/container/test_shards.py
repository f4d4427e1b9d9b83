import hashlib

import pytest

from faultscope.layout.container import open_model
from tests.support.models import build_model

pytestmark = pytest.mark.fast


@pytest.fixture
def shards(tmp_path):
    (tmp_path / "set").mkdir()
    build_model(tmp_path / "set" / "model.gguf", shard_tensors=8)
    return sorted((tmp_path / "set").iterdir())


def kinds(path):
    return [problem.kind for problem in open_model(path).problems]


def test_any_shard_names_the_whole_set_and_bytes_count_through_it(shards, tiny):
    joined, whole = b"".join(path.read_bytes() for path in shards), open_model(tiny)
    for entry in shards:
        model = open_model(entry)
        assert (list(model.paths), model.problems) == (shards, ())
        assert model.sha256() == hashlib.sha256(joined).hexdigest()
        seam = model.shards[1].start
        assert model.read(seam - 5, len(joined)) == joined[seam - 5 :]
        for ours, theirs in zip(model.tensors, whole.tensors, strict=True):
            assert joined[ours.byte_offset : ours.end] == whole.read(theirs.byte_offset, theirs.n_bytes)


@pytest.mark.parametrize("name", ["current.gguf", "sha256-0123", "model-00002-of-00003.gguf"])
def test_a_link_to_one_shard_names_its_set(name, shards, tmp_path):
    (tmp_path / "hop").symlink_to(shards[1].relative_to(tmp_path))
    (tmp_path / name).symlink_to("hop")
    model = open_model(tmp_path / name)
    assert (model.name, list(model.paths), model.problems) == (str(tmp_path / name), shards, ())


def test_a_set_in_hugging_faces_cache_opens_by_its_link_or_its_blob(shards, tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "0abc" / "Q4_0"
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    for index, shard in enumerate(shards):
        shard.rename(blobs / f"{index:064}")
        (snapshot / shard.name).symlink_to(f"../../../blobs/{index:064}")
    for entry in (*blobs.iterdir(), *snapshot.iterdir()):
        model = open_model(entry)
        assert (list(model.paths), model.problems) == (sorted(snapshot.iterdir()), ())


def test_a_renamed_shard_says_how_to_name_its_set(shards):
    (problem,) = open_model(shards[0].rename(shards[0].with_name("model.gguf"))).problems
    assert "NAME-00001-of-00003.gguf" in problem.message


def test_a_missing_shard_is_named_and_the_rest_is_read(shards):
    shards[1].unlink()
    model = open_model(shards[2])
    assert len(model.shards) == 2
    assert [(p.kind, shards[1].name in p.message) for p in model.problems] == [("missing_shard", True)]


def test_a_shard_that_is_something_else_is_named_for_what_it_is(shards):
    shards[2].write_text("<html>Sign in</html>")
    (problem,) = open_model(shards[0]).problems
    assert shards[2].name in problem.message and "web page" in problem.message


def test_one_shard_saved_under_two_names_is_found(shards):
    shards[2].write_bytes(shards[1].read_bytes())
    assert set(kinds(shards[0])) == {"wrong_shard", "duplicate_tensor"}


def test_shards_of_two_sets_are_found(shards, tmp_path):
    build_model(tmp_path / "model.gguf", shard_tensors=8, tied=False)
    (tmp_path / shards[2].name).replace(shards[2])
    assert "wrong_shard" in kinds(shards[0])


def test_a_whole_file_under_a_shards_name_stands_alone(shards, tiny):
    shards[0].write_bytes(tiny.read_bytes())
    model = open_model(shards[0])
    assert (model.paths, model.problems) == ((shards[0],), ())
