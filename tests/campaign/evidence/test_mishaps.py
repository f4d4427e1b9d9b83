"""A run to a precision whose results file is damaged, whose model is replaced, or whose disk fills."""

import contextlib
import random
import shutil
import sqlite3
import subprocess
import sys

import pytest

import faultscope
from faultscope.base.errors import FormatError
from faultscope.campaign.run.steps import WorkerPasses
from faultscope.layout.sources.base import ChangedError
from tests.support.every_flip import build_smallest_model

CLASSES = "scale_exponent,scale_mantissa,scale_sign,float_exponent,float_mantissa,float_sign"
OPTIONS = {"tokens": 8, "workers": 1, "threads": 1, "precision": 0.2, "only": CLASSES}


def answers(run):
    model = faultscope.campaign_report(run).models[0]
    rows = [(row.site, row.weight, row.outcome, row.ppl_ratio) for row in faultscope.campaign_export(run)]
    return model.complete, model.hard_rate, rows, list(faultscope.campaign_evidence(run))


@pytest.fixture(scope="module")
def smallest(tmp_path_factory):
    return build_smallest_model(tmp_path_factory.mktemp("smallest") / "m.gguf")


@pytest.fixture(scope="module")
def finished(smallest):
    path = smallest.with_name("run.db")
    faultscope.campaign_run(smallest, out=path, **OPTIONS)
    assert {"census", "pool"} <= {row.kind for row in faultscope.campaign_evidence(path)}
    return path


def test_a_flip_in_the_results_file_is_noticed_or_changes_nothing(finished, tmp_path):
    sound, expected, draws = finished.read_bytes(), answers(finished), random.Random(0)
    used = [offset for offset, byte in enumerate(sound) if byte]
    n_noticed = 0
    for offset in draws.sample(used, 60):
        damaged = bytearray(sound)
        damaged[offset] ^= 1 << draws.randrange(8)
        (tmp_path / "run.db").write_bytes(damaged)
        try:
            assert answers(tmp_path / "run.db") == expected, offset
        except FormatError:
            n_noticed += 1
    assert n_noticed > 30


def test_salvage_gives_the_same_result_whichever_kind_of_evidence_is_lost(smallest, finished, tmp_path):
    with contextlib.closing(sqlite3.connect(finished)) as database:
        query = "SELECT kind, min(number) FROM records WHERE kind LIKE 'evidence.%' GROUP BY kind"
        firsts = database.execute(query).fetchall()
    assert {"evidence.survey", "evidence.goal", "evidence.pool", "evidence.planting"} <= dict(firsts).keys()
    for kind, number in firsts:
        path = shutil.copy(finished, tmp_path / f"{kind}.db")
        with contextlib.closing(sqlite3.connect(path)) as database, database:
            database.execute("UPDATE records SET checksum = 1 WHERE kind = ? AND number = ?", (kind, number))
        with pytest.raises(FormatError, match="salvage"):
            answers(path)
        faultscope.campaign_run(smallest, out=path, salvage=True, **OPTIONS)
        assert answers(path) == answers(finished), kind


def test_a_model_that_is_replaced_meanwhile_poisons_no_evidence(smallest, finished, tmp_path, monkeypatch):
    model, path = shutil.copy(smallest, tmp_path / "m.gguf"), tmp_path / "run.db"
    other = tmp_path / "other.gguf"
    other.write_bytes(smallest.read_bytes()[:-512] + bytes(512))
    together = WorkerPasses.together

    def after_replacing(self, sites, **how):
        if other.exists():
            other.replace(model)
        return together(self, sites, **how)

    monkeypatch.setattr(WorkerPasses, "together", after_replacing)
    with pytest.raises(ChangedError):
        faultscope.campaign_run(model, out=path, **OPTIONS)
    shutil.copy(smallest, model)
    faultscope.campaign_run(model, out=path, **OPTIONS)
    assert answers(path) == answers(finished)


@pytest.mark.posix
def test_a_run_that_runs_out_of_space_says_so_and_resumes(smallest, finished, tmp_path):
    import resource

    path, room = tmp_path / "run.db", finished.stat().st_size - 4096
    flags = [f"--{name}={value}" for name, value in OPTIONS.items()]
    ran = subprocess.run(
        [sys.executable, "-m", "faultscope", "campaign", "run", smallest, "--out", path, *flags],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)),
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 2 and "run.db" in ran.stderr and "Traceback" not in ran.stderr, ran.stderr
    faultscope.campaign_run(smallest, out=path, **OPTIONS)
    assert answers(path) == answers(finished)
