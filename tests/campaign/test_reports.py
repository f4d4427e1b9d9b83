"""Reports, exports and the results file itself."""

import csv
import gzip
import io
import json
import re
import shutil
import sqlite3
from html.parser import HTMLParser
from pathlib import Path

import pytest

from faultscope.base.errors import InputError
from faultscope.campaign.analysis.pooling import estimate_rate
from faultscope.campaign.commands import campaign_export, campaign_report, campaign_run
from faultscope.campaign.store.reading import read_rows
from faultscope.campaign.store.replay import load_trial

FIRST_SCHEMA = Path(__file__).with_name("results-v1.db")
ROW_KEYS = {"trial_id", "model", "bits", "tensor", "role", "field", "bit_class", "weight", "outcome"}


def edited(run, tmp_path, statement):
    copy = shutil.copy(run, tmp_path / "edited.db")
    with sqlite3.connect(copy) as database:
        database.execute(statement)
    database.close()
    return copy


@pytest.mark.fast
def test_the_three_export_formats_hold_the_same_rows(cli, unbroken, tmp_path):
    lines = cli("campaign", "export", unbroken, "--format", "jsonl").out
    rows = [json.loads(line) for line in lines.splitlines()]
    assert rows == cli("campaign", "export", unbroken, "--json").json
    assert rows[0].keys() >= ROW_KEYS | {"ppl_ratio", "kl_mean"}
    table = csv.DictReader(io.StringIO(cli("campaign", "export", unbroken, "--format", "CSV").out))
    assert [
        (int(r["bits"]), float(r["weight"]), r["outcome"], r["kl_mean"] and float(r["kl_mean"]))
        for r in table
    ] == [(*r["bits"], r["weight"], r["outcome"], "" if r["kl_mean"] is None else r["kl_mean"]) for r in rows]
    (tmp_path / "rows.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    assert read_rows(tmp_path / "rows.jsonl.gz") == list(campaign_export(unbroken))


def test_rows_filtered_before_estimating_are_refused(unbroken):
    with pytest.raises(InputError, match="among"):
        estimate_rate(row for row in campaign_export(unbroken) if row.layer == 0)


def test_a_report_can_apply_another_threshold(unbroken):
    rows = list(campaign_export(unbroken))
    [model] = campaign_report(unbroken, collapse_ratio=1.01).models
    over = sum(row.outcome.hard or (row.ppl_ratio or 0) >= 1.01 for row in rows)
    assert model.hard_rate.events == over > sum(row.outcome.hard for row in rows)


def test_failures_per_device_year_are_upsets_times_the_hard_rate(tiny, unbroken):
    [model] = campaign_report(unbroken, upset_rate=1000).models
    upsets_an_hour = 1000 / 1e9 * (8 * tiny.stat().st_size / 1e6)
    expected = upsets_an_hour * 24 * 365.25 * model.hard_rate.estimate
    assert model.hard_failures_per_device_year.estimate == pytest.approx(expected)


def test_a_class_that_uniform_sampling_missed_is_not_measured(cli, tiny, quick, tmp_path):
    campaign_run(tiny, out=tmp_path / "run.db", trials=20, sampling="uniform", defences=False, **quick)
    [model] = cli("campaign", "report", tmp_path / "run.db", "--json", "--html", tmp_path / "p.html").json[
        "models"
    ]
    assert model["by_class"]["padding"] == {"estimate": None, "low": 0, "high": 1, "trials": 0, "events": 0}
    assert re.search(r"padding .* not measured", cli("campaign", "report", tmp_path / "run.db").out)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.text += data


def test_text_from_a_model_stays_text_on_the_page_in_a_spreadsheet_and_on_the_terminal(
    cli, tiny, quick, tmp_path
):
    names = ["=1+1;@x <script>$a^$ \x1b[2J.gguf", '_"><img src=x>.gguf']
    run = tmp_path / "a run's.db"
    campaign_run([shutil.copy(tiny, tmp_path / name) for name in names], out=run, trials=90, **quick)
    ran = cli("campaign", "report", run, "--html", tmp_path / "page.html")
    page = Page(tmp_path / "page.html")
    assert "\x1b" not in ran.out and not page.tags & {"script", "img", "link"}
    assert "svg" in page.tags and all(link.startswith("#") for link in page.links)
    assert names[1] in page.text and "s.db' --trial" in page.text
    first = next(csv.DictReader(io.StringIO(cli("campaign", "export", run, "--format", "csv").out)))
    assert first["model"] == "'=1+1;'@x <script>$a^$ \\x1b[2J.gguf"


def test_no_output_replaces_an_input_or_a_stranger(cli, tiny, unbroken, tmp_path):
    (tmp_path / "notes").write_text("mine")
    before = [path.read_bytes() for path in (tiny, unbroken, tmp_path / "notes")]
    for command in (
        ("run", tiny, "--out", tiny, "--force"),
        ("run", tiny, "--out", tmp_path / "notes"),
        ("run", tiny, "--out", tmp_path),
        ("run", tmp_path / "typo.gguf", "--out", unbroken, "--force"),
        ("report", unbroken, "--html", unbroken, "--force"),
        ("report", unbroken, "--html", tiny, "--force"),
        ("report", unbroken, "--html", tmp_path / "notes"),
        ("report", tmp_path / "notes"),
        ("export", tmp_path / "absent"),
    ):
        assert cli("campaign", *command).status == 2
    assert [path.read_bytes() for path in (tiny, unbroken, tmp_path / "notes")] == before
    assert [path.name for path in tmp_path.iterdir()] == ["notes"]


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        ("PRAGMA user_version = 4", "Upgrade"),
        ("DELETE FROM trials WHERE trial_id = 7", "399 trials instead of 400"),
        ("UPDATE records SET record = '{' WHERE kind = 'run'", "damaged"),
        ("UPDATE trials SET record = json_set(record, '$.cell', 3) WHERE trial_id = 7", "trial 7 is lost"),
        ("DELETE FROM records WHERE kind = 'calibration'", "damaged"),
    ],
)
@pytest.mark.parametrize("command", ["report", "export"])
def test_a_newer_or_damaged_results_file_is_refused(cli, unbroken, tmp_path, command, statement, words):
    ran = cli("campaign", command, edited(unbroken, tmp_path, statement))
    assert ran.status == 2 and words in ran.err


@pytest.mark.fast
def test_a_results_file_of_the_first_schema_still_opens(tmp_path):
    [model] = campaign_report(FIRST_SCHEMA, html=tmp_path / "page.html").models
    rows = list(campaign_export(FIRST_SCHEMA))
    assert (model.name, model.trials, model.hard_rate.events, len(rows)) == ("tiny.gguf", 60, 8, 60)
    assert model.hard_rate.estimate == pytest.approx(0.153525)
    assert load_trial(FIRST_SCHEMA, 0).stored.bits == rows[0].bits == [438045, 438046]
