"""`diff --eval`: B against A, and each of them against their source."""

import msgspec

from faultscope.attribution.origin import changed_tensors, is_quantized
from faultscope.base.arguments import given_among
from faultscope.base.errors import EngineError, FormatError, InputError, option
from faultscope.base.files import StrPath
from faultscope.compare.pair import Pair
from faultscope.compare.records import PairEvaluation
from faultscope.layout.container import Model
from faultscope.llamacpp.settings import EngineOptions, settings_of
from faultscope.quality.evaluate import evaluate
from faultscope.quality.protocol import Protocol, ScoringOptions


def checked_scoring(options: ScoringOptions, *, evaluating: bool) -> ScoringOptions:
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


def source_notes(pair: Pair, source: Model) -> list[str]:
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


def evaluate_pair(
    a: StrPath, b: StrPath, source: StrPath | None, options: ScoringOptions
) -> tuple[PairEvaluation | None, list[str]]:
    """Score both files, with a note on what could not be measured."""
    own = options.copy()
    if source is not None and all(options.get(name) is None for name in ("passage", "tokens", "ctx")):
        # These count the windows of the longer text, on which the two are held against the source.
        own["windows"] = None
    try:
        against_a = evaluate(b, against=a, long=options.get("ctx") is not None, **own)
        evaluation = PairEvaluation(**msgspec.structs.asdict(against_a))
    except (EngineError, FormatError, InputError) as error:
        return None, [f"Perplexity was not measured: {error}"]
    if source is None:
        return evaluation, []
    try:
        ranking = evaluate([a, b], against=source, long=options.get("tokens") is None, **options)
    except (EngineError, FormatError, InputError) as error:
        return evaluation, [f"Which file is better was not measured: {error}"]
    return msgspec.structs.replace(evaluation, better=ranking.pairs[0].better, against_source=ranking), []
