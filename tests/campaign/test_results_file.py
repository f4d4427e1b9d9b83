"""Results files that a release wrote, and damaged ones."""

import contextlib
import errno
import json
import lzma
import os
import random
import shutil
import sqlite3
from pathlib import Path

import msgspec
import pytest

from faultscope import (
    FaultscopeError,
    FormatError,
    OutputError,
    campaign_export,
    campaign_plan,
    campaign_report,
    campaign_run,
    read_rows,
)
from faultscope.campaign.run.workers.worker import CampaignWorker
from faultscope.campaign.store.opening import read_store, write_store
from faultscope.campaign.store.store import Store

# Written by the last release: a run of the tiny model with these options, at 40 trials and extended to 80.
RELEASE = Path(__file__).with_name("release")
OPTIONS = {"tokens": 16, "workers": 1, "threads": 1, "generate": 4, "prompts": ["ab", "cd"], "seed": 5}


def released(name):
    return lzma.decompress((RELEASE / f"{name}.xz").read_bytes())


def released_rows(name):
    """With generation's columns where they now lie."""
    rows = [json.loads(line) for line in released(name).splitlines()]
    for row in rows:
        row.pop("version", None)
        readings = {name: row.pop(name) for name in ("diverged_at", "empty", "loops")}
        if readings["empty"] is not None and "metrics" not in row:
            row["metrics"] = {"generation": readings}
    return rows


@pytest.fixture
def old(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("run.db").write_bytes(released("40-trials.db"))
    return Path("run.db")


def released_report(name):
    """Without the folders and the keys that reports no longer have."""
    report = json.loads(released(name))
    report["spec"]["models"] = [Path(model).name for model in report["spec"]["models"]]
    for model in report["models"]:
        model["source"] = Path(model["source"]).name
        assert model.pop("range_defence", None) is None
        for worker in model["workers"]:
            assert worker["baseline"].pop("lane_pass_s", None) is None
    return report


def narrowed(new, old):
    """The new document with only the keys that the old one has."""
    if isinstance(old, dict):
        return {key: narrowed(new[key], value) for key, value in old.items()}
    if isinstance(old, list) and len(old) == len(new):
        return list(map(narrowed, new, old))
    return pytest.approx(new, rel=1e-9) if isinstance(new, float) else new


def rows_of(run):
    return msgspec.to_builtins(list(campaign_export(run)))


def test_version_1_reports_and_exports_as_its_release_did_and_stays_as_it_is(old, cli):
    report, rows = released_report("40-trials-report.json"), released_rows("40-trials.jsonl")
    assert narrowed(cli("campaign", "report", old, "--json", "--html", "page.html").json, report) == report
    assert narrowed(rows_of(old), rows) == rows
    assert old.read_bytes() == released("40-trials.db")


def test_version_1_exports_read_back_from_either_format():
    rows = read_rows(RELEASE / "40-trials.jsonl.xz")
    assert read_rows(RELEASE / "40-trials.csv.xz") == rows and len(rows) == 40
    stored = released_rows("40-trials.jsonl")
    assert narrowed(msgspec.to_builtins(rows), stored) == stored and any(row.metrics for row in rows)


def test_version_1_resumes_to_the_rows_of_its_release_and_keeps_its_floor(old, tiny):
    before = rows_of(old)
    campaign_run(tiny, out=old, trials=40, **OPTIONS)
    assert rows_of(old) == before
    report = campaign_run(tiny, out=old, trials=80, **OPTIONS)
    rows, expected = rows_of(old), released_rows("80-trials.jsonl")
    assert report.schema_version == 3
    if len(report.models[0].workers) > 1:
        # Another processor rounds differently, and has a baseline of its own.
        expected = [{key: row[key] for key in ("bits", "stratum", "weight")} for row in expected]
    for row in expected:
        if row.get("bit_class") in ("metadata", "tensor_table"):
            # `check` has since learnt to see more of a header.
            row["alarms"].pop("check")
    assert narrowed(rows, expected) == expected


def test_a_migration_that_is_stopped_leaves_version_1(old, tiny, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Store, "append", interrupt)
    with pytest.raises(KeyboardInterrupt):
        campaign_run(tiny, out=old, trials=80, **OPTIONS)
    assert old.read_bytes() == released("40-trials.db")


def test_a_plan_leaves_a_run_with_results_as_it_is(tiny, unbroken, quick):
    before = unbroken.read_bytes()
    [plan] = campaign_plan(tiny, out=unbroken, trials=900, **quick).models
    assert (plan.trials, plan.trials_done) == (900, 400) and unbroken.read_bytes() == before


@pytest.mark.parametrize(
    "column", ["status = 'melted'", "cell = 9999", "kind = 'other'", "nll = 'text'", "bits = x'00'"]
)
def test_nonsense_in_version_1_is_called_damage(old, cli, column):
    with sqlite3.connect(old) as database:
        database.execute(f"UPDATE trials SET {column} WHERE trial_id = 3")
    database.close()
    ran = cli("campaign", "export", old)
    assert ran.status == 2 and "is damaged" in ran.err


@pytest.mark.parametrize("lost", [1, 1000, 4096, 9000])
def test_a_file_that_lost_its_end_is_damaged_in_either_version(old, unbroken, lost):
    for data in (old.read_bytes(), unbroken.read_bytes()):
        old.write_bytes(data[:-lost])
        with pytest.raises(FormatError, match="is damaged"):
            campaign_report(old)


def damaged(data, rng):
    data, at = bytearray(data), rng.randrange(len(data))
    # Half go to where a page keeps its pointers, since records take up most of the file.
    at = at - at % 4096 + rng.randrange(24 if at > 4096 else 120) if rng.random() < 0.5 else at
    if rng.random() < 0.7:
        data[at] ^= 1 << rng.randrange(8)
    else:
        data[at : at + 64] = rng.choice((bytes, rng.randbytes))(64)
    return data


def test_damage_never_changes_a_report_or_an_export_silently(tiny, quick, tmp_path):
    run, rng, noticed = tmp_path / "run.db", random.Random(0), 0
    campaign_run(tiny, out=run, trials=40, role="ffn_up", defences=False, **quick)
    sound, rows, report = run.read_bytes(), rows_of(run), campaign_report(run)
    for _ in range(300):
        run.write_bytes(damaged(sound, rng))
        try:
            assert rows_of(run) == rows and campaign_report(run) == report
        except FaultscopeError:
            noticed += 1
    assert noticed > 150


@pytest.mark.parametrize("how", ["a row", "a page", "the end", "the design", "the version"])
def test_salvage_keeps_what_is_sound_and_measures_only_the_rest(
    tiny, unbroken, quick, tmp_path, monkeypatch, how
):
    run, data = Path(shutil.copy(unbroken, tmp_path)), bytearray(unbroken.read_bytes())
    at = data.index(b'{"trial_id":50,')
    if how == "a row":
        data[at + 40] ^= 1
    elif how == "a page":
        data[at - at % 4096 : at - at % 4096 + 4096] = bytes(4096)
    elif how == "the version":
        data[63] ^= 4
    elif how == "the end":
        del data[-1000:]
    else:
        data[data.index(b'"population":') + 13] ^= 1
    run.write_bytes(data)
    with pytest.raises(FormatError, match="`salvage`"):
        campaign_run(tiny, out=run, trials=400, **quick)
    measured, measure = [], CampaignWorker.measure

    def counting(worker, faults, *rest):
        measured.extend(faults)
        return measure(worker, faults, *rest)

    monkeypatch.setattr(CampaignWorker, "measure", counting)
    campaign_run(tiny, out=run, trials=400, salvage=True, **quick)
    assert rows_of(run) == rows_of(unbroken) and len(measured) < 20
    assert (tmp_path / "run.db.damaged").read_bytes() == data


def test_salvage_finds_the_records_of_a_long_run_and_lends_its_trials_to_no_other(
    tiny, unbroken, quick, tmp_path
):
    run = Path(shutil.copy(unbroken, tmp_path))
    with write_store(run, force=False, inputs=()) as store, store.writing():
        for _ in range(9000):
            store.put_target(store.targets()[0])
    run.write_bytes(run.read_bytes().replace(b'{"trial_id":0,', b'{"trial_id":8,'))
    with pytest.raises(OutputError, match="model was"):
        campaign_run(tiny, out=run, trials=400, salvage=True, fault="burst:8", **quick)


def odd(clean, faulty, bits):
    return bool(bits[0] % 2)


# The options of the run of version 2 that the last release wrote, at 30 trials and extended to 50.
PASSAGE = "The ferry left at nine, and nobody on the quay saw it go. " * 3
OPTIONS_2 = {"tokens": 16, "workers": 1, "threads": 1, "seed": 5, "passage": PASSAGE, "defences": [odd]}


@pytest.fixture
def version_2(old):
    old.write_bytes(released("v2-30-trials.db"))
    return old


def test_version_2_reports_and_exports_as_its_release_did_and_stays_as_it_is(version_2, cli):
    report, rows = released_report("v2-30-trials-report.json"), released_rows("v2-30-trials.jsonl")
    report["spec"]["probe"]["passage"] = ""
    found = cli("campaign", "report", version_2, "--json", "--html", "page.html").json
    assert narrowed(found, report) == report and "ferry" not in Path("page.html").read_text()
    assert narrowed(rows_of(version_2), rows) == rows
    for format in ("jsonl", "csv"):
        stored = read_rows(RELEASE / f"v2-30-trials.{format}.xz")
        assert [msgspec.structs.replace(row, version=3) for row in stored] == list(campaign_export(version_2))
    assert version_2.read_bytes() == released("v2-30-trials.db")


def test_version_2_resumes_with_its_own_text_and_functions_only(version_2, tiny, cli):
    def even(clean, faulty, bits):
        return not odd(clean, faulty, bits)

    even.__name__ = "odd"
    for change, reason in (({"passage": PASSAGE + "."}, "text"), ({"defences": [even]}, "defence odd")):
        with pytest.raises(OutputError, match=reason):
            campaign_run(tiny, out=version_2, trials=50, **OPTIONS_2 | change)
        assert version_2.read_bytes() == released("v2-30-trials.db")
    report = campaign_run(tiny, out=version_2, trials=50, **OPTIONS_2)
    assert report.schema_version == 3 and not version_2.stat().st_mode & 0o077
    assert "The first 30 trials were scored with an earlier `check`" in report.models[0].notes[-1]
    rows, expected = rows_of(version_2), released_rows("v2-50-trials.jsonl")
    keys = ("bits", "stratum", "weight", *(("nll", "outcome") if len(report.models[0].workers) == 1 else ()))
    expected = [
        {key: row[key] for key in keys} | {"alarms": {"odd": row["alarms"]["odd"]}} for row in expected
    ]
    assert narrowed(rows, expected) == expected
    assert cli("inject", "--from", version_2, "--trial", 49, "--json").json["outcome"] == rows[49]["outcome"]


def test_force_keeps_what_it_replaces_and_says_where(tiny, unbroken, quick, tmp_path, caplog):
    run = Path(shutil.copy(unbroken, tmp_path))
    [plan] = campaign_plan(tiny, out=run, force=True, seed=1, trials=5, **quick).models
    assert plan.trials_done == 0 and run.read_bytes() == unbroken.read_bytes()
    for seed in (1, 2):
        campaign_run(tiny, out=run, force=True, seed=seed, trials=5, **quick)
    kept = tmp_path / "run.db.replaced"
    assert kept.read_bytes() == unbroken.read_bytes() and f"campaign report {kept}`" in caplog.text
    assert [campaign_report(path).spec.seed for path in (tmp_path / "run.db.replaced1", run)] == [1, 2]
    assert campaign_run(tiny, out=kept, trials=401, **quick).models[0].trials == 401


def test_force_keeps_no_mere_plan(tiny, quick, tmp_path):
    campaign_plan(tiny, out=tmp_path / "run.db", **quick)
    campaign_run(tiny, out=tmp_path / "run.db", force=True, trials=2, **quick)
    assert list(tmp_path.iterdir()) == [tmp_path / "run.db"]


def test_a_file_in_wal_mode_is_whole_with_its_log(tiny, unbroken, quick, tmp_path):
    run, killed = tmp_path / "run.db", tmp_path / "killed"
    campaign_run(tiny, out=run, trials=10, **quick)
    killed.mkdir()
    with contextlib.closing(sqlite3.connect(run)) as viewer:
        viewer.execute("PRAGMA journal_mode = WAL")
        # While a viewer has it open, new trials stay in the log.
        viewer.execute("SELECT count(*) FROM trials").fetchall()
        with contextlib.closing(sqlite3.connect(run)) as other, other:
            other.execute("CREATE TABLE mine AS SELECT record FROM trials")
        assert Path(f"{run}-wal").stat().st_size and campaign_report(run).models[0].trials == 10
        for name in ("run.db", "run.db-wal"):
            shutil.copy(tmp_path / name, killed)
    run = killed / "run.db"
    assert campaign_plan(tiny, out=run, trials=400, **quick).models[0].trials_done == 10
    campaign_run(tiny, out=run, trials=400, **quick)
    assert rows_of(run) == rows_of(unbroken)


@pytest.mark.posix
@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS])
def test_a_file_system_without_locks_takes_one_campaign_at_a_time(
    tiny, unbroken, quick, tmp_path, monkeypatch, code
):
    import fcntl

    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", refuse)
    monkeypatch.setattr(fcntl, "lockf", refuse)
    run = tmp_path / "run.db"
    campaign_run(tiny, out=run, trials=10, **quick)
    with write_store(run, force=False, inputs=()):
        assert campaign_report(run).models[0].trials == 10
        with pytest.raises(OutputError, match=r"Another campaign.*delete .*run\.db\.lock"):
            campaign_run(tiny, out=run, trials=20, **quick)
    campaign_run(tiny, out=run, trials=20, **quick)
    assert [row["bits"] for row in rows_of(run)] == [row["bits"] for row in rows_of(unbroken)[:20]]
    assert list(tmp_path.iterdir()) == [run]


def test_a_reader_does_not_see_a_model_that_was_added_after_it_opened_the_file(tiny, quick, tmp_path):
    run, other = tmp_path / "run.db", shutil.copy(tiny, tmp_path / "other.gguf")
    campaign_run(tiny, out=run, trials=3, defences=False, **quick)
    with read_store(run) as store:
        campaign_run([tiny, other], out=run, trials=4, defences=False, **quick)
        (target,) = store.targets()
        assert store.cells(target) and store.count(target) == store.info().spec.trials == 3
