"""`diff --eval`: B against A, and each of them against their source."""

from dataclasses import dataclass, replace

import msgspec

from faultscope.attribution.origin import changed_tensors, is_quantized
from faultscope.base.errors import EngineError, FormatError, InputError, option
from faultscope.base.files import StrPath, read_text
from faultscope.compare.pair import Pair
from faultscope.compare.records import PairEvaluation
from faultscope.engine import Settings
from faultscope.engine.types import make_probe
from faultscope.layout.container import Model
from faultscope.quality.evaluate import evaluate
from faultscope.quality.perplexity import Evaluation
from faultscope.quality.protocol import Protocol
from faultscope.quality.ranking import Ranking


@dataclass(frozen=True)
class Scoring:
    """The arguments of `diff` that say what is scored, and on what."""

    text: StrPath | None
    passage: str | None
    tokens: int | None
    ctx: int | None
    chunks: int | None
    threads: int | None
    gpu_layers: int

    @property
    def sets_tokens(self) -> bool:
        return self.tokens is not None

    @property
    def in_windows(self) -> bool:
        return (self.text, self.passage, self.ctx) != (None, None, None)

    def prepared(self, *, evaluating: bool, has_source: bool) -> "Scoring":
        """With the text read once, since it may be a pipe or change between the runs.

        A mistake should stop the command now, and not turn into a note at its end.
        """
        given = [name for name in ("text", "passage", "ctx", "chunks") if getattr(self, name) is not None]
        if self.sets_tokens:
            given.append("tokens")
        if given and not evaluating:
            raise InputError(f"{option(given[0])} says what to score, so give {option('evaluate')} too.")
        if self.sets_tokens and (clash := {"ctx", "chunks"}.intersection(given)):
            raise InputError(f"{option(min(clash))} replaces the probe, so leave out {option('tokens')}.")
        if self.chunks is not None and not self.in_windows and not has_source:
            raise InputError(
                f"{option('chunks')} needs {option('text')}, {option('ctx')} or {option('source')}."
            )
        ready = self
        if self.text is not None and self.passage is None:
            ready = replace(self, text=None, passage=read_text(self.text))
        probe = make_probe(text=ready.text, passage=ready.passage, tokens=self.tokens)
        Settings(threads=self.threads, gpu_layers=self.gpu_layers)
        if self.ctx is None:
            Protocol.of_long_probe(probe.text, self.chunks)
        else:
            Protocol.of_chunks(probe.text, self.ctx, self.chunks)
        return ready

    def b_against_a(self, a: StrPath, b: StrPath) -> Evaluation:
        """On the probe, unless a text or `ctx` replaces it. If not, `chunks` is for the source alone."""
        options = vars(self) | {"chunks": self.chunks if self.in_windows else None}
        evaluation: Evaluation = evaluate(b, against=a, long=self.ctx is not None, **options)
        return evaluation

    def against_source(self, a: StrPath, b: StrPath, source: StrPath) -> Ranking:
        return evaluate([a, b], against=source, long=not self.sets_tokens, **vars(self))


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
    a: StrPath, b: StrPath, source: StrPath | None, scoring: Scoring
) -> tuple[PairEvaluation | None, list[str]]:
    """Score both files, with a note on what could not be measured."""
    try:
        evaluation = PairEvaluation(**msgspec.structs.asdict(scoring.b_against_a(a, b)))
    except (EngineError, FormatError, InputError) as error:
        return None, [f"Perplexity was not measured: {error}"]
    if source is None:
        return evaluation, []
    try:
        ranking = scoring.against_source(a, b, source)
    except (EngineError, FormatError, InputError) as error:
        return evaluation, [f"Which file is better was not measured: {error}"]
    return msgspec.structs.replace(evaluation, better=ranking.pairs[0].better, against_source=ranking), []
