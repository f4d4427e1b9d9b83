"""What results files, pages and exports give away of a user's text and folders."""

import shutil

import pytest

from faultscope import OutputError, campaign_export, campaign_report, campaign_run
from faultscope.campaign.store.replay import run_models
from tests.support.models import build_model

TEXT = "Quoth the raven over the moor. " * 9 + "The combination is swordfish."


@pytest.mark.parametrize("given", ["text", "passage"])
def test_a_results_file_keeps_only_the_text_that_was_read_and_keeps_it_private(
    tiny, quick, cli, tmp_path, given
):
    run, file = tmp_path / "run.db", tmp_path / "diary.txt"
    file.write_text(TEXT)
    options = {given: file if given == "text" else TEXT, "windows": 2, "layer": 0, **quick}
    campaign_run(tiny, out=run, trials=4, **options)
    [model] = run_models(run)
    assert TEXT.startswith(model.probe.text) and 16 < len(model.probe.text) < 100
    assert TEXT[: len(model.probe.text) + 1].encode() not in run.read_bytes()
    assert b"swordfish" not in run.read_bytes() and not run.stat().st_mode & 0o077

    run.chmod(0o640)
    campaign_run(tiny, out=run, trials=8, **options)
    assert b"swordfish" not in run.read_bytes() and run.stat().st_mode & 0o077 == 0o040
    with pytest.raises(OutputError, match="text has changed"):
        campaign_run(tiny, out=run, trials=9, **quick | {"windows": 2, "layer": 0, "passage": f"So. {TEXT}"})
    file.unlink()
    row = max(campaign_export(run), key=lambda row: row.kl_mean or 0)
    assert cli("inject", "--from", run, "--trial", row.trial_id, "--json").json["kl_mean"] == row.kl_mean > 0


def test_a_run_on_the_built_in_passage_is_as_readable_as_any_file(unbroken, tmp_path):
    (tmp_path / "other").touch()
    assert unbroken.stat().st_mode == (tmp_path / "other").stat().st_mode


@pytest.mark.parametrize("given", ["text", "passage"])
def test_pages_reports_and_exports_show_no_folder_and_no_passage(
    tiny, quick, cli, tmp_path, monkeypatch, given
):
    home = tmp_path / "my hideout"
    for folder in ("a", "b"):
        (home / folder).mkdir(parents=True)
    first, second = shutil.copy(tiny, home / "a"), build_model(home / "b" / "tiny.gguf", arch="gpt2")
    (home / "cut.gguf").write_bytes(tiny.read_bytes()[:-999])
    (home / "diary.txt").write_text(TEXT)
    run = home / "run.db"
    options = {given: home / "diary.txt" if given == "text" else TEXT, "only": "scale_exponent", **quick}
    campaign_run(first, out=run, trials=9, defences=False, **options)
    moved = shutil.move(first, home / "moved.gguf")
    campaign_run([moved, second, home / "cut.gguf"], out=run, trials=9, defences=False, **options)
    report = campaign_report(run, html=home / "page.html")
    assert len(report.models) == 2 and report.failed and any(model.worst for model in report.models)
    shared = [(home / "page.html").read_text()]
    shared += [cli("campaign", "export", run, "--format", format).out for format in ("csv", "jsonl")]
    monkeypatch.chdir(home)
    shared.append(cli("campaign", "report", "run.db", "--json").out)
    for text in shared:
        assert "tiny.gguf (2)" in text
        assert not [word for word in ("hideout", tmp_path.name, "raven") if word in text]
    assert "built-in passage" not in shared[0]
