"""The study's data: each campaign's report, trials and other evidence, as the package exports them.

The results files themselves are not kept, since each holds a few megabytes that list the bits of its strata.
"""

import lzma
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import msgspec

import faultscope
from campaigns.study.design import File
from faultscope.campaign.analysis.results import ModelReport
from faultscope.campaign.store.rows import EvidenceRow, TrialRow
from faultscope.quality.ranking import Ranking

DATA = Path(__file__).parent / "data"


def store_campaign(name: str, results: Path) -> None:
    (model,) = faultscope.campaign_report(results).models
    # These two fields hold paths on the machine that measured.
    _write("reports", name, [msgspec.structs.replace(model, source=model.name, worst=[])])
    _write("trials", name, faultscope.campaign_export(results))
    if model.evidence:
        _write("evidence", name, faultscope.campaign_evidence(results))


def store_quality(plain: File, ranking: Ranking) -> None:
    _write("quality", plain.name, [ranking])


@cache
def report(name: str) -> ModelReport:
    return _read("reports", name, ModelReport)[0]


@cache
def trials(name: str) -> list[TrialRow]:
    return faultscope.read_rows(_path("trials", name))


def evidence(name: str) -> list[EvidenceRow]:
    return _read("evidence", name, EvidenceRow)


def quality(plain: File) -> Ranking:
    return _read("quality", plain.name, Ranking)[0]


def _path(kind: str, name: str) -> Path:
    return DATA / kind / f"{name}.jsonl.xz"


def _write(kind: str, name: str, records: Iterable[object]) -> None:
    path = _path(kind, name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(lzma.compress(msgspec.json.Encoder().encode_lines(records)))


def _read(kind: str, name: str, shape: type) -> list:
    return msgspec.json.Decoder(shape).decode_lines(lzma.decompress(_path(kind, name).read_bytes()))
