"""How two files differ, why, and which is better."""

import os
from collections.abc import Sequence
from typing import Unpack

import msgspec

from faultscope.attribution.origin import changed_tensors, is_quantized
from faultscope.base.arguments import as_names, checked, given_among
from faultscope.base.errors import EngineError, FormatError, InputError, option
from faultscope.base.files import StrPath, check_output, write_text
from faultscope.compare.comparison import compare, may_run_differently
from faultscope.compare.gate import failed_kinds, gated_kinds
from faultscope.compare.pair import Pair, pair_up
from faultscope.compare.records import Comparison, Consequence, PairEvaluation
from faultscope.integrity.examine import header_findings
from faultscope.layout.container import Model, open_model
from faultscope.layout.sources import LocalFile, open_local
from faultscope.llamacpp.builds import on_build
from faultscope.llamacpp.settings import EngineOptions, settings_of
from faultscope.quality.evaluate import evaluate as run_evaluation
from faultscope.quality.protocol import Protocol, ScoringOptions
from faultscope.report.check.findings import worded
from faultscope.report.diff.causes import worded_comparison
from faultscope.report.diff.page import diff_page
from faultscope.speed.bench import bench as run_bench


@checked
@on_build
def diff(
    a: StrPath,
    b: StrPath,
    *,
    layout_only: bool = False,
    source: StrPath | None = None,
    evaluate: bool = False,
    bench: bool = False,
    fail_on: str | Sequence[str] | None = None,
    html: StrPath | None = None,
    force: bool = False,
    **options: Unpack[ScoringOptions],
) -> Comparison:
    """Compare two models and name the causes of their differences.

    `layout_only` reads just the headers, so URLs will do. `source` is the unquantized model, from which the
    routes to both files are tried. `evaluate` and `bench` run both; if they can't be run, `notes` says why.
    With `source` and `evaluate`, `evaluation.better` names the file that drifts less from the source.
    `failed` lists the causes that are of a kind in `fail_on`.
    """
    if layout_only and (source is not None or evaluate or bench):
        raise InputError(
            f"{option('layout_only')} reads only headers, so it can't go with {option('source')}, "
            f"{option('evaluate')} or {option('bench')}."
        )
    scoring = _checked_scoring(options, evaluating=evaluate)
    gate = None if fail_on is None else gated_kinds(as_names(fail_on), layout_only=layout_only)
    inputs = [name for name in (a, b, source, options.get("text")) if name is not None]
    if html is not None:
        check_output(html, force=force, inputs=inputs)

    if layout_only:
        pair = Pair(open_model(a, header_only=True), open_model(b, header_only=True))
    else:
        # A name is looked up once. By the time the files are run, it may lead to a newer upload.
        a, b = open_local(a), open_local(b)
        source = None if source is None else open_local(source)
        pair = pair_up(a, b)
    original = None if source is None else open_model(source)
    # An `hf:` name has a path only now.
    models = filter(None, (pair.a, pair.b, original))
    files = [file for model in models for file in model.sources if isinstance(file, LocalFile)]
    inputs += files
    notes = _source_notes(pair, original) if evaluate and original else []
    found = compare(pair, layout_only=layout_only, source=original)

    evaluation = benchmark = None
    if evaluate:
        evaluation, unmeasured = _evaluate_pair(a, b, source, scoring)
        notes += unmeasured
    if bench:
        try:
            benchmark = run_bench([a, b], **given_among(options, EngineOptions))
        except (EngineError, FormatError, InputError) as error:
            notes.append(f"Speed was not measured: {error}")
    if layout_only and gate and "different_weights" in gate:
        notes.append(
            "Only headers were read, so the gate saw the tensors' names and shapes, not their weights."
        )
    # Evaluating and timing find a set's other shards anew.
    for file in files:
        file.require_unchanged()
    result = msgspec.structs.replace(
        worded_comparison(found),
        consequences=_consequences(pair, found),
        evaluation=evaluation,
        benchmark=benchmark,
        notes=notes,
        failed=None if gate is None else failed_kinds(found.causes, gate),
    )
    if html is not None:
        paths = [os.fspath(name) for name in inputs] + [file.name for file in files]
        write_text(html, diff_page(result, paths), force=force, inputs=inputs)
    return result


def _consequences(pair: Pair, found: Comparison) -> list[Consequence]:
    """What `check` says of one header and not of the other, such as that llama.cpp refuses it."""
    if not may_run_differently(pair, found):
        return []
    try:
        # The same finding may lie at another byte in each.
        ours, theirs = (
            [msgspec.structs.replace(finding, byte_offset=None) for finding in header_findings(model)]
            for model in (pair.a, pair.b)
        )
    except EngineError:
        return []
    only_a = worded(finding for finding in ours if finding not in theirs)
    only_b = worded(finding for finding in theirs if finding not in ours)
    return [
        *(Consequence("a", finding.kind, finding.message) for finding in only_a),
        *(Consequence("b", finding.kind, finding.message) for finding in only_b),
    ]


def _checked_scoring(options: ScoringOptions, *, evaluating: bool) -> ScoringOptions:
    """With the text read once, since it may be a pipe or change between the runs.

    A mistake should stop the command now, and not turn into a note at its end.
    """
    given = [
        name for name in given_among(options, ScoringOptions) if name not in EngineOptions.__annotations__
    ]
    if given and not evaluating:
        raise InputError(f"{option(given[0])} says what to score, so give {option('evaluate')} too.")
    settings_of(options)
    text = Protocol.of(options).text
    return options | {"text": None, "passage": f"{text}\n"} if "text" in given else options


def _source_notes(pair: Pair, source: Model) -> list[str]:
    """What to say about the source. That of neither file is refused, since `better` would mean nothing."""
    source.require_sound()
    refusals = []
    for model in (pair.a, pair.b):
        try:
            changed_tensors(model, source)
        except InputError as refusal:
            refusals.append(refusal)
    if len(refusals) == 2:
        raise refusals[0]
    notes = list(map(str, refusals))
    if is_quantized(source):
        notes.append(f"{source.name} is itself quantized, so the drift from the unquantized model is larger.")
    return notes


def _evaluate_pair(
    a: StrPath, b: StrPath, source: StrPath | None, options: ScoringOptions
) -> tuple[PairEvaluation | None, list[str]]:
    """Score both files, with a note on what could not be measured."""
    own = options.copy()
    if source is not None and all(options.get(name) is None for name in ("passage", "tokens", "ctx")):
        # These count the windows of the longer text, on which the two are held against the source.
        own["windows"] = None
    try:
        against_a = run_evaluation(b, against=a, long=options.get("ctx") is not None, **own)
        evaluation = PairEvaluation(**msgspec.structs.asdict(against_a))
    except (EngineError, FormatError, InputError) as error:
        return None, [f"Perplexity was not measured: {error}"]
    if source is None:
        return evaluation, []
    try:
        ranking = run_evaluation([a, b], against=source, long=options.get("tokens") is None, **options)
    except (EngineError, FormatError, InputError) as error:
        return evaluation, [f"Which file is better was not measured: {error}"]
    return msgspec.structs.replace(evaluation, better=ranking.pairs[0].better, against_source=ranking), []
