"""Messages name an option by its keyword, and the command line shows its flag."""

import shutil

import pytest

import faultscope
from faultscope.base.errors import InputError


def test_python_hears_of_the_keyword_and_the_command_line_of_the_flag(cli, tiny):
    assert "error: --gpu-layers takes" in cli("eval", tiny, "--gpu-layers", -5).err
    with pytest.raises(InputError, match=r"^`gpu_layers` takes"):
        faultscope.evaluate(tiny, gpu_layers=-5)


def test_a_flag_need_not_be_spelled_as_its_keyword(cli, tiny):
    assert "both --from and --trial." in cli("inject", "--trial", 3).err
    assert "--overhead takes" in cli("seal", tiny, "--overhead", -1).err
    assert "--layer takes numbers" in cli("campaign", "plan", tiny, "--layer", "x").err


def test_what_the_user_typed_stays_as_it_is(cli, tiny, tmp_path):
    assert "not 'a `layer` b'" in cli("inject", tiny, "--random", 1, "--layer", "a `layer` b").err
    copy = tmp_path / "`force`"
    copy.touch()
    ran = cli("inject", tiny, "--random", 1, "--no-eval", "-o", copy)
    assert f"{copy} exists. Pass --force to" in ran.err


def test_a_message_within_a_result_shows_the_flag_and_a_name_beside_it_does_not(cli, tiny, tmp_path):
    model = shutil.copy(tiny, tmp_path / "a `force` b.gguf")
    digest = faultscope.seal(model, output=tmp_path / "elsewhere.seal").sha256[0]
    for form in ([], ["--json"]):
        out = cli("check", model, "--sha256", digest, *form).out
        assert "the SHA-256 from --sha256" in out
        assert "a `force` b.gguf" in out
