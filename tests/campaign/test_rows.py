"""Exported rows: reading them back, data frames, and estimates from several runs."""

import csv
import gzip
import io

import msgspec
import numpy as np
import pandas as pd
import pytest

from faultscope import InputError, campaign_export, campaign_run, data_frame, estimate_rate, read_rows
from faultscope.campaign.store.rows import flattened


@pytest.fixture(scope="module")
def rows(unbroken):
    return list(campaign_export(unbroken))


@pytest.fixture(scope="module")
def other_seed(tiny, quick, tmp_path_factory):
    run = tmp_path_factory.mktemp("seed") / "run.db"
    campaign_run(tiny, out=run, trials=100, seed=1, defences=False, **quick)
    return list(campaign_export(run))


@pytest.fixture(scope="module")
def with_metrics(tiny, quick, tmp_path_factory):
    run = tmp_path_factory.mktemp("metrics") / "run.db"
    campaign_run(tiny, out=run, trials=30, metrics="worst_token", generate=2, defences=[], **quick)
    return run


def numbers(rate):
    return pytest.approx(msgspec.structs.astuple(rate))


@pytest.mark.parametrize("format", ["jsonl", "json", "csv"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_every_format_reads_back_also_as_windows_saves_it(cli, unbroken, rows, tmp_path, format, encoding):
    (tmp_path / "rows").write_text(
        cli("campaign", "export", unbroken, "--format", format).out, encoding, newline="\r\n"
    )
    assert read_rows(tmp_path / "rows") == rows


def test_a_spreadsheets_csv_reads_back_or_names_its_line(cli, unbroken, rows, tmp_path):
    text = cli("campaign", "export", unbroken, "--format", "csv").out
    saved = text.replace(",", ";").replace("false", "FALSE").replace("true", "TRUE") + ";;;\n"
    (tmp_path / "rows.csv").write_text(saved)
    assert read_rows(tmp_path / "rows.csv") == rows
    (tmp_path / "rows.csv").write_text(saved.replace(str(rows[0].weight), "1,5"))
    with pytest.raises(InputError, match=r"line 2.*weight"):
        read_rows(tmp_path / "rows.csv")


def as_a_spreadsheet_saves(cell, mark, words):
    """Numbers get 15 digits, a capital E and the local decimal mark, and truth values the local words."""
    try:
        return f"{float(cell):.15G}".replace(".", mark)
    except ValueError:
        return {"true": words[0], "false": words[1]}.get(cell, cell)


@pytest.mark.parametrize(
    ("delimiter", "mark", "words"),
    [
        (",", ".", ("TRUE", "FALSE")),
        (";", ",", ("WAHR", "FALSCH")),
        (",", ",", ("VRAI", "FAUX")),
        ("\t", ".", ("True", "False")),
    ],
)
def test_an_export_reads_back_from_a_spreadsheet_of_any_locale(
    cli, tmp_path, delimiter, mark, words, with_metrics
):
    rows, limit = list(campaign_export(with_metrics)), csv.field_size_limit()
    cells = csv.reader(io.StringIO(cli("campaign", "export", with_metrics, "--format", "csv").out))
    saved = [[as_a_spreadsheet_saves(cell, mark, words) for cell in line] for line in cells]

    def read():
        with (tmp_path / "rows.csv").open("w", encoding="utf-8-sig", newline="") as file:
            csv.writer(file, delimiter=delimiter).writerows(saved)
        return read_rows(tmp_path / "rows.csv")

    for found, row in zip(read(), rows, strict=True):
        assert flattened(found) == {
            name: pytest.approx(value, rel=1e-13) if isinstance(value, float) else value
            for name, value in flattened(row).items()
        }
    assert csv.field_size_limit() == limit
    saved[2][saved[0].index("site")] = f"1{mark}23457E+11"
    with pytest.raises(InputError, match="line 3: a spreadsheet has rounded the site"):
        read()


def test_an_empty_list_of_defences_turns_them_off(with_metrics):
    assert [row.alarms for row in campaign_export(with_metrics)] == [{}] * 30


@pytest.mark.parametrize("data", [gzip.compress(b"x", mtime=0)[:10] + bytes(range(40)), b"", b"no gzip"])
def test_a_damaged_archive_is_bad_input(tmp_path, data):
    (tmp_path / "rows.jsonl.gz").write_bytes(data or gzip.compress(b"[" * 99_999))
    with pytest.raises(InputError, match="can't be read"):
        read_rows(tmp_path / "rows.jsonl.gz")


def test_a_row_has_the_struck_number_before_and_after(rows):
    signs = [row for row in rows if row.bit_class in ("scale_sign", "float_sign")]
    assert len(signs) > 20 and [row.value_after for row in signs] == [-row.value_before for row in signs]
    codes = [row for row in rows if row.bit_class == "payload"]
    assert [row.value_after ^ row.value_before for row in codes] == [1 << row.rank for row in codes] != []


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_a_data_frame_gives_the_estimates_of_its_rows(unbroken, rows, library):
    frame = data_frame(unbroken, library)
    assert frame["kl_mean"][0] == rows[0].kl_mean and sum(frame["hard"]) == estimate_rate(rows).events > 0
    expected = estimate_rate(rows, lambda row: row.alarms["check"], lambda row: row.role == "ffn_up")
    assert msgspec.structs.astuple(
        estimate_rate(frame, "alarms.check", frame["role"] == "ffn_up")
    ) == numbers(expected)
    assert msgspec.structs.astuple(estimate_rate(frame)) == numbers(estimate_rate(rows))


def test_a_frame_that_pandas_read_from_an_export_will_do(cli, unbroken, rows):
    as_csv = pd.read_csv(io.StringIO(cli("campaign", "export", unbroken, "--format", "csv").out))
    as_json = pd.read_json(io.StringIO(cli("campaign", "export", unbroken).out), lines=True)
    for frame in (as_csv, as_json):
        assert msgspec.structs.astuple(estimate_rate(frame)) == numbers(estimate_rate(rows))


@pytest.mark.parametrize("version", [1, 2])
def test_runs_with_different_seeds_are_averaged_by_their_trials(rows, other_seed, version):
    if version == 1:
        rows, other_seed = (
            [msgspec.structs.replace(row, seed=None, sha256=None, drawn_from=None) for row in each]
            for each in (rows, other_seed)
        )
    first, second, both = (estimate_rate(each) for each in (rows, other_seed, rows + other_seed))
    assert both.estimate == pytest.approx(np.average([first.estimate, second.estimate], weights=[4, 1]))
    assert both.trials == 500 and both.high - both.low < second.high - second.low
    with pytest.raises(InputError, match="twice with one seed"):
        estimate_rate(rows + rows)


def test_other_faults_in_one_model_must_not_overlap_and_a_column_must_be_true_or_false(rows, other_seed):
    with pytest.raises(InputError, match="some of the same bits"):
        estimate_rate(rows + [msgspec.structs.replace(row, drawn_from="bursts") for row in other_seed])
    elsewhere = [msgspec.structs.replace(row, drawn_from="others", tensor="other") for row in other_seed]
    with pytest.warns(UserWarning, match="separate parts"):
        estimate_rate(rows + elsewhere)
    with pytest.warns(UserWarning, match="differ in their probes"):
        estimate_rate(rows + [msgspec.structs.replace(row, worker_kind="other") for row in other_seed])
    with pytest.raises(InputError, match="True and False"):
        estimate_rate(rows, "outcome")


def test_different_models_are_pooled_by_their_bits_with_a_warning(rows, other_seed):
    larger = [
        msgspec.structs.replace(r, model="b", sha256="b", population=3 * r.population, weight=3 * r.weight)
        for r in other_seed
    ]
    with pytest.warns(UserWarning, match="2 different models"):
        both = estimate_rate(rows + larger)
    estimates = [estimate_rate(rows).estimate, estimate_rate(larger).estimate]
    assert both.estimate == pytest.approx(np.average(estimates, weights=[1, 3]))


def test_models_that_fail_alike_on_shared_draws_give_no_narrower_interval_than_one(rows):
    twins = [msgspec.structs.replace(row, model=name, sha256=name) for name in "abc" for row in rows]
    with pytest.warns(UserWarning, match="3 different models"):
        pooled = estimate_rate(twins)
    alone = estimate_rate(rows)
    assert (pooled.estimate, pooled.low, pooled.high) == pytest.approx(
        (alone.estimate, alone.low, alone.high)
    )
