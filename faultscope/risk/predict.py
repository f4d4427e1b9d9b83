"""Predicted risk, and refitting the prediction to measured campaigns."""

import os
from collections import defaultdict
from collections.abc import Sequence
from typing import Unpack

import msgspec

from faultscope.base.arguments import as_list, checked
from faultscope.base.errors import InputError
from faultscope.base.files import StrPath, check_output, read_text, write_text
from faultscope.campaign.results import open_run
from faultscope.campaign.store.replay import run_models
from faultscope.engine.client import Engine
from faultscope.engine.options import RunOptions, probe_of
from faultscope.layout.bitmap import BitMap, parse_address
from faultscope.layout.bitmap.addresses import listed_address
from faultscope.layout.container import Model, open_model
from faultscope.llamacpp.builds import on_build
from faultscope.llamacpp.settings import settings_of
from faultscope.risk import Coefficients, fit, load_coefficients, score_bits
from faultscope.risk.summary import Risk, summarize_risk


@checked
@on_build
def predict_risk(
    model: StrPath,
    *,
    bits: StrPath | int | Sequence[int | str] | None = None,
    html: StrPath | None = None,
    coefficients: StrPath | None = None,
    force: bool = False,
    **options: Unpack[RunOptions],
) -> Risk:
    """Predict, from one clean pass, how likely a flip of each bit is to be a hard failure.

    `bits` is an address, a list of them, or a file with one a line, whose own probabilities are wanted.
    """
    opened, fitted = open_model(model), load_coefficients(coefficients)
    inputs = [
        *opened.paths,
        *(path for path in (options.get("text"), coefficients, bits) if isinstance(path, str | os.PathLike)),
    ]
    if html is not None:
        check_output(html, force=force, inputs=inputs)
    addresses = None if bits is None else _addresses(opened, bits)
    with Engine(opened, probe_of(options), settings_of(options), few_faults=True) as engine:
        risks = score_bits(engine, coefficients=fitted)
    result = summarize_risk(risks, engine.baseline, addresses)
    if html is not None:
        from faultscope.report.risk import risk_page

        write_text(html, risk_page(result), force=force, inputs=inputs)
    return result


def _addresses(model: Model, bits: StrPath | int | Sequence[int | str]) -> list[int]:
    bitmap, addresses = BitMap(model), []
    from_file = isinstance(bits, str | os.PathLike)
    listed = [bits] if isinstance(bits, int) else bits
    entries = read_text(listed).split("\n") if isinstance(listed, str | os.PathLike) else listed
    for number, entry in enumerate(entries, 1):
        # A spreadsheet quotes a number that has commas in it.
        cell = entry.partition("#")[0].strip() if isinstance(entry, str) else entry
        if cell in ("", '""'):
            continue
        try:
            if isinstance(cell, str) and cell.startswith('"'):
                addresses.append(parse_address(cell.strip('"')))
            else:
                addresses.append(listed_address(cell, "the addresses"))
            bitmap.region_at(addresses[-1])
        except InputError as error:
            raise InputError(f"{bits}, line {number}: {error}" if from_file else str(error)) from None
    return addresses


@checked
@on_build
def fit_risk(
    runs: StrPath | Sequence[StrPath],
    *,
    output: StrPath,
    force: bool = False,
    llama_cpp: StrPath | None = None,
) -> Coefficients:
    """Refit the prediction to the single flips of campaigns, for use as `predict_risk`'s `coefficients`."""
    paths: list[StrPath] = as_list(runs)
    models = {run: run_models(run) for run in paths}
    inputs = [*paths, *(model.path for found in models.values() for model in found)]
    check_output(output, force=force, inputs=inputs)
    examples = []
    for run in models:
        flips: dict[str, dict[int, bool]] = defaultdict(dict)
        for row in open_run(run).rows():
            if len(row.bits) == 1 and not row.outcome.loud:
                flips[row.model][row.bits[0]] = row.outcome.hard
        for model in (model for model in models[run] if flips[model.name]):
            opened = open_model(model.path)
            if opened.sha256() != model.sha256:
                raise InputError(
                    f"{model.path} has changed since {run} measured it. Put the same file there."
                )
            with Engine(opened, model.probe, model.settings, few_faults=True) as engine:
                examples.append(score_bits(engine).examples(model.name, flips[model.name]))
    fitted = fit(examples)
    text = msgspec.json.format(msgspec.json.encode(fitted)).decode()
    write_text(output, f"{text}\n", force=force, inputs=inputs)
    return fitted
