"""A model is replaced only on evidence that it is the damaged one, and `check` advises nothing else."""

import os
import shutil
import struct

import numpy as np
import pytest

from faultscope import FormatError, InputError, check, repair, seal
from faultscope.integrity.seal.file import open_seal
from faultscope.layout.bitmap import BitMap
from faultscope.layout.container import open_model
from tests.support.chat import chat_model, template
from tests.support.ggufs import flipped
from tests.support.models import build_model
from tests.support.seals import as_version_1, no_loader  # noqa: F401 (a fixture)
from tests.support.stores import names_in, ollama_model, sha256
from tests.support.versions import (
    overwritten,
    tuned,
    with_harmless_flip,
    with_new_rows,
    with_value,
    with_visible_flip,
    with_weights,
)

pytestmark = pytest.mark.usefixtures("no_loader")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return chat_model(tmp_path_factory.mktemp("base") / "base.gguf", {"tokenizer.ggml.add_bos_token": True})


@pytest.fixture(scope="module")
def sound(base):
    return base.read_bytes()


@pytest.fixture(params=["seal", "version 1", "proved reference"])
def baseline(request, saved):
    """`baseline(data)` gives the options with which those bytes are offered as the right ones."""

    def offer(data):
        path = saved(data, "baseline.gguf")
        if request.param == "proved reference":
            return {"against": path, "sha256": sha256(data)}
        made = seal(path, insist=True).seal
        return {"seal": as_version_1(made) if request.param == "version 1" else made}

    return offer


def assert_kept(path, cause, **options):
    """Neither the advice of `check` nor `repair` takes a byte from the file."""
    before = path.read_bytes()
    (model,) = check(path, **{name: options[name] for name in options if name != "sha256"}).models
    assert (model.ruling.cause, "--replace" in (model.advice or "")) == (cause, False)
    with pytest.raises(InputError, match="left as it is"):
        repair(path, replace=True, **options)
    assert path.read_bytes() == before
    return model


CHANGES = {
    "template": ("edited", "tokenizer.chat_template", b"{%endif  %}"),
    "flag": ("edited", "tokenizer.ggml.add_bos_token", b"\0"),
    "end token": ("edited", "tokenizer.ggml.eos_token_id", struct.pack("<I", 260)),
    "context": ("edited", "llama.context_length", struct.pack("<I", 8192)),
    "fine-tune": ("other_model", "blk.0.attn_q.weight", tuned),
    "tuned norm": ("other_model", "blk.1.ffn_norm.weight", tuned),
    "new rows": ("other_model", "token_embd.weight", with_new_rows),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("also_flipped", [False, True])
def test_what_the_user_changed_is_not_taken_back(base, sound, saved, baseline, change, also_flipped):
    cause, name, how = CHANGES[change]
    data = (with_value if cause == "edited" else with_weights)(sound, base, name, how)
    path = saved(with_visible_flip(data, base) if also_flipped else data)
    model = assert_kept(path, cause, **baseline(sound))
    assert model.verdict == ("damaged" if also_flipped else "differs")
    assert name in (*model.ruling.keys, model.ruling.tensor)


def test_a_longer_template_that_fits_into_the_padding_is_an_edit(saved, tmp_path, baseline):
    versions = [
        chat_model(tmp_path / "m", {"tokenizer.chat_template": template() + " " * n}).read_bytes()
        for n in range(3)
    ]
    old, new = versions[:2] if len(versions[0]) == len(versions[1]) else versions[1:]
    assert assert_kept(saved(new), "edited", **baseline(old)).ruling.keys == ("tokenizer.chat_template",)


def test_a_folder_keeps_its_edit_and_is_protected_again_as_advised(cli, base, sound, saved, tmp_path, follow):
    seal(path := saved(sound, "m.gguf"))
    path.write_bytes(edited := with_value(sound, base, *CHANGES["flag"][1:]))
    assert (cli("repair", tmp_path, "--replace").status, path.read_bytes()) == (2, edited)
    follow(check(tmp_path).models[0].advice)
    assert check(tmp_path).models[0].proofs
    assert open_seal(f"{path}.seal.1.old").sha256 == (sha256(sound),)


def test_an_ignored_edit_hides_no_other_finding(base, sound, saved):
    made = seal(path := saved(sound))
    edited = with_value(sound, base, *CHANGES["template"][1:])
    for data, kinds in [(edited, []), (with_visible_flip(edited, base), ["scale_outlier"])]:
        path.write_bytes(data)
        for named in (None, made.seal):
            assert [f.kind for f in check(path, seal=named, ignore="changed").findings] == kinds
    path.write_bytes(with_visible_flip(sound, base))
    assert [finding.kind for finding in check(path, ignore="changed").findings] == ["scale_outlier"]


def test_a_flip_that_looks_like_an_edit_is_mended_if_nothing_wrote_the_file(base, sound, saved):
    seal(path := saved(sound))
    written = path.stat().st_mtime_ns
    path.write_bytes(with_value(sound, base, *CHANGES["flag"][1:]))
    os.utime(path, ns=(written, written))
    repair(path, replace=True)
    assert path.read_bytes() == sound


def test_a_flip_that_looks_like_an_edit_is_mended_if_llama_cpp_refuses_it(base, sound, saved):
    seal(path := saved(sound))
    path.write_bytes(with_value(sound, base, "llama.block_count", struct.pack("<I", 3)))
    repair(path, replace=True)
    assert path.read_bytes() == sound


DAMAGE = {
    "harmless flip": with_harmless_flip,
    "visible flip": with_visible_flip,
    "many flips": lambda data, _: flipped(data, *range(5, 8 * len(data), 4099)),
    "bursts": lambda data, _: flipped(
        data, *(at + i for at in range(80_000, 8 * len(data), 9001) for i in range(5))
    ),
    "zeroed page": lambda data, _: overwritten(data, 20_480, bytes(4096)),
    "garbled page": lambda data, _: overwritten(data, 24_576, np.random.default_rng(0).bytes(4096)),
    "garbled header": lambda data, _: overwritten(data, 0, np.random.default_rng(0).bytes(4096)),
    "misplaced page": lambda data, _: overwritten(data, 12_288, data[12_288 - 18 * 100 :][:1024]),
    "zeroed token types": lambda data, base: with_value(data, base, "tokenizer.ggml.token_type", bytes(512)),
    "cut": lambda data, _: data[:-3000],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_real_damage_is_mended_under_another_name_and_can_be_undone(base, sound, saved, baseline, damage):
    path, options = saved(damaged := DAMAGE[damage](sound, base)), baseline(sound)
    result = repair(path, replace=True, **options)
    assert (path.read_bytes(), result.verified) == (sound, True)
    assert result.undo_file.stat().st_size < 1000 + len(damaged) / 4
    repair(path, undo=True)
    assert (path.read_bytes(), result.undo_file.exists()) == (damaged, False)


def test_with_no_evidence_only_a_copy_is_written_unless_the_user_insists(base, sound, saved, tmp_path):
    path = saved(ours := with_harmless_flip(sound, base))
    model = assert_kept(path, "undecided", against=base)
    assert (model.verdict, "sha256" in model.advice) == ("differs", True)
    assert repair(path, against=base, output=tmp_path / "copy").verified
    assert repair(path, against=base, replace=True, insist=True).verified
    assert path.read_bytes() == sound
    repair(path, undo=True)
    assert path.read_bytes() == ours


def test_a_reference_is_proved_by_its_own_seal(base, sound, saved):
    seal(reference := saved(sound, "backup.gguf"))
    repair(path := saved(with_harmless_flip(sound, base)), against=reference, replace=True)
    assert path.read_bytes() == sound


def test_a_baseline_of_a_damaged_file_does_not_put_the_flip_back(base, sound, saved, baseline):
    model = assert_kept(saved(sound), "baseline_damaged", **baseline(with_visible_flip(sound, base)))
    assert (model.verdict, model.ruling.tensor) == ("differs", "blk.1.ffn_down.weight")


@pytest.mark.parametrize("version", [1, 2])
def test_a_seal_of_a_damaged_file_vouches_for_nothing(cli, base, sound, saved, tmp_path, version):
    made = seal(path := saved(with_visible_flip(sound, base)), insist=True).seal
    if version == 1:
        as_version_1(made)
    for command in (("check", path, "--seal", made), ("repair", path, "--replace")):
        ran = cli(*command)
        assert (ran.status, "verified" in ran.out) == (1, False)
    assert repair(path, guess=True, output=tmp_path / "guessed").bits_changed == 1
    repair(path, against=base, replace=True)
    assert path.read_bytes() == sound


def test_damage_that_the_reference_shares_is_not_called_verified(cli, base, sound, saved):
    flawed = with_visible_flip(sound, base)
    ran = cli("repair", saved(flawed[:-100]), "--against", saved(flawed, "ref.gguf"), "--replace")
    assert (ran.status, "verified" in ran.out, "still damaged" in ran.out) == (1, False, True)


def test_other_weights_are_told_although_a_shard_is_missing(tmp_path):
    for folder in "ab":
        (tmp_path / folder).mkdir()
    ours, theirs = (
        open_model(build_model(tmp_path / folder / "m.gguf", shard_tensors=7, seed=seed)).paths
        for seed, folder in enumerate("ab")
    )
    ours[1].unlink()
    assert_kept(ours[0], "other_model", against=theirs[0])
    assert len(names_in(tmp_path / "a")) == 2


@pytest.mark.parametrize("means", ["against", "guess", "seal"])
def test_a_blob_that_matches_its_name_outranks_any_given_digest(base, sound, saved, tmp_path, means):
    ours = with_visible_flip(sound, base)
    (blob,) = ollama_model(tmp_path / "store", "m:latest", [("model", ours)])
    given = {"against": base, "guess": True, "seal": seal(saved(sound)).seal}[means]
    with pytest.raises(InputError):
        repair(blob, sha256=sha256(sound), replace=True, **{means: given})
    assert blob.read_bytes() == ours


def test_namesakes_each_get_their_own_seal_in_a_folder_of_seals(base, sound, tmp_path):
    versions = {"base": sound, "chat": with_harmless_flip(sound, base)}
    for name, data in versions.items():
        (tmp_path / "old" / "models" / name).mkdir(parents=True)
        (tmp_path / "old" / "models" / name / "model.gguf").write_bytes(data)
    seal(tmp_path / "old" / "models" / "base", output=tmp_path / "old" / "seals")
    home = (tmp_path / "old").rename(tmp_path / "moved")
    models, seals = home / "models", home / "seals"
    assert [r.model for r in repair(models, seal=seals, replace=True).refused] == [
        f"{models}/chat/model.gguf"
    ]
    assert len(seal(models, output=seals).models) == 1
    for name, data in versions.items():
        (models / name / "model.gguf").write_bytes(with_harmless_flip(data, base, block=9))
    assert not repair(models, seal=seals, replace=True).refused
    assert {name: (models / name / "model.gguf").read_bytes() for name in versions} == versions


def test_a_link_that_was_pointed_elsewhere_does_not_bring_its_seal_along(base, sound, saved, tmp_path):
    link = tmp_path / "current.gguf"
    link.symlink_to(saved(sound, "v1.gguf"))
    seal(link)
    link.unlink()
    link.symlink_to(saved(newer := with_harmless_flip(sound, base), "v2.gguf"))
    assert [warning.kind for warning in check(link).warnings] == ["foreign_seal"]
    with pytest.raises(InputError, match="left as it is"):
        repair(link, replace=True)
    assert link.read_bytes() == newer


def test_a_seal_that_was_copied_to_another_name_is_meant_for_it(base, sound, saved):
    path = saved(with_harmless_flip(sound, base))
    shutil.copy(seal(saved(sound, "m.gguf")).seal, f"{path}.seal")
    repair(path, replace=True)
    assert path.read_bytes() == sound


@pytest.mark.parametrize("damage", ["harmless flip", "visible flip", "zeroed page"])
def test_a_damaged_file_does_not_replace_its_good_seal(base, sound, saved, damage):
    made = seal(path := saved(sound)).seal
    good = made.read_bytes()
    path.write_bytes(DAMAGE[damage](sound, base))
    with pytest.raises(FormatError, match="since it was sealed"):
        seal(path, force=True)
    assert made.read_bytes() == good
    assert seal(path, force=True, insist=True).old_seal.read_bytes() == good


def test_a_damaged_file_is_sealed_only_if_the_user_insists(cli, base, sound, saved, tmp_path):
    path = saved(with_visible_flip(sound, base))
    ran = cli("seal", path)
    assert (ran.status, "blk.1.ffn_down" in ran.err, names_in(tmp_path)) == (2, True, [path.name])
    assert [f["kind"] for f in cli("seal", path, "--insist", "--json").json["findings"]] == ["scale_outlier"]


@pytest.mark.real
def test_a_run_tells_which_of_two_files_is_ruined_where_no_rule_can(real, saved):
    source = real("gpt2", "Q4_K_M")
    sound, address = source.read_bytes(), BitMap(open_model(source)).address
    head = open_model(source).head.name
    ruined = flipped(sound, *(address(head, 3 * row + 1, "d", 15) for row in range(1000, 1020)))
    path, backup = saved(sound), saved(ruined, "backup.gguf")
    assert check(backup).sound
    model = assert_kept(path, "baseline_damaged", against=backup)
    assert (model.verdict, model.ruling.decided_by_run) == ("differs", True)
    assert_kept(path, "baseline_damaged", seal=seal(backup).seal)
    repair(backup, against=path, replace=True)
    assert backup.read_bytes() == sound
