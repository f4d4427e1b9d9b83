"""Running whole files over a text in a worker, and scoring each token against a base that is run once."""

import array
import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from faultscope.base.errors import EngineError, InputError
from faultscope.base.progress import Progress
from faultscope.base.system import system
from faultscope.engine.metrics.logits import Floats, Reference
from faultscope.engine.runnable import require_causal, require_predictions, require_runnable, start_timeout_s
from faultscope.engine.types import TextUse
from faultscope.engine.windows import require_tokens, text_use, token_stream, with_bos
from faultscope.layout.container import Model
from faultscope.llamacpp.bindings import ggml, take_warnings
from faultscope.llamacpp.builds import Build, proved
from faultscope.llamacpp.graph import AcceleratorWatch
from faultscope.llamacpp.hosted import Hosted
from faultscope.llamacpp.machine import CPU_DEVICE, gpu_devices
from faultscope.llamacpp.runtime import Context, LoadedModel, RefusedError
from faultscope.llamacpp.settings import Settings
from faultscope.quality.protocol import Protocol

# Candidates are loaded one at a time, and take turns over as many windows as have this many bytes of logits.
_KEPT_BYTES = 512 << 20


class ScoredTokens(NamedTuple):
    """One value for each scored token, in the text's order. NaN where logits are not finite or absent."""

    nll: Floats
    base_nll: Floats
    kl: Floats
    top_changed: Floats


class Tokenized(NamedTuple):
    """How a file reads the text."""

    tokens: Sequence[int]
    bos: int | None
    starts: range
    """Where each window begins."""
    length: int
    """Of a window. The last may be shorter."""
    text_used: TextUse
    vocabulary_size: int
    n_text_bytes: int
    """Of the tokens that are scored."""
    notes: list[str]


class Scored(NamedTuple):
    tokens: ScoredTokens
    n_windows: int
    n_text_bytes: int
    text_used: TextUse
    backend: str
    llama_cpp: Build
    notes: list[str]


def score_models(
    models: Sequence[Model],
    base: Model | None,
    protocol: Protocol,
    settings: Settings,
    *,
    split_as_base: bool = False,
) -> list[Scored]:
    """Each model's scores. Without a base, there must be one model.

    A model that splits the text otherwise than the base is refused, unless it is to be `split_as_base`.
    """
    everyone = [*models, base] if base else models
    protocol = protocol.within_context_of(base or models[0])
    for each in everyone:
        require_runnable(each, protocol.length)
    timeout_s = sum(start_timeout_s(each, protocol.length) for each in everyone) + len(protocol.text) / 1e4
    with Hosted(_Scorer, base or models[0], protocol, settings, start_timeout_s=timeout_s) as scorer:
        reading = scorer.call(attrgetter("base.reading"))
        n_windows, length = len(reading.starts), reading.length
        window_bytes = 4 * reading.vocabulary_size * (length - protocol.first_scored)
        per_turn = max(_KEPT_BYTES // window_bytes, 1) if len(models) > 1 else n_windows
        parts: list[list[Floats]] = [[] for _ in models]
        notes = [reading.notes for _ in models]
        with Progress("evaluating", "window") as progress:
            for first in range(0, n_windows, per_turn):
                for index, model in enumerate(models):
                    if base:
                        # A candidate's own tokens are held against the base's only on its first turn.
                        own_notes = scorer.call(
                            _Scorer.load_candidate,
                            model,
                            base,
                            split_as_base or first > 0,
                            timeout_s=timeout_s,
                        )
                        notes[index] = list(dict.fromkeys(own_notes + notes[index]))
                    keep = index < len(models) - 1
                    for window in range(first, min(first + per_turn, n_windows)):
                        parts[index].append(scorer.call(_Scorer.score, window, keep, timeout_s=timeout_s))
                        progress.show(sum(map(len, parts)), n_windows * len(models))
        backend = scorer.call(_Scorer.backend_name, timeout_s=timeout_s)
    return [
        Scored(
            tokens=ScoredTokens(*np.hstack(own_parts)),
            n_windows=n_windows,
            n_text_bytes=reading.n_text_bytes,
            text_used=reading.text_used,
            backend=backend,
            llama_cpp=proved(settings.llama_cpp),
            notes=own_notes,
        )
        for own_parts, own_notes in zip(parts, notes, strict=True)
    ]


class _Batch(NamedTuple):
    position: int
    """Of the first row of logits."""
    targets: list[int]
    logits: NDArray[np.float32]


class _Runner:
    """A loaded file."""

    def __init__(
        self,
        model: Model,
        protocol: Protocol,
        settings: Settings,
        watch: AcceleratorWatch,
        split_as: Tokenized | None = None,
    ) -> None:
        self.model, self._first_scored = model, protocol.first_scored
        take_warnings()
        try:
            self._loaded = LoadedModel(model.paths, settings, mapped=True)
            notes = self._notes()
            self.reading = (split_as or self._read(protocol))._replace(
                vocabulary_size=self._loaded.vocabulary_size, notes=notes
            )
            length = self.reading.length
            if length > (model.hyperparameter("context_length") or length):
                notes.append("A window is longer than the context that the model was trained on.")
            self._n_batch = min(length, protocol.max_batch)
            self._context = Context(self._loaded, length, n_batch=self._n_batch, on_node=watch.on_node)
        except RefusedError as error:
            raise EngineError(f"{model.name} can't be run: {error}") from None
        require_causal(model, self._context)

    def _notes(self) -> list[str]:
        notes = []
        if any("missing pre-tokenizer" in line for line in take_warnings()):
            notes.append(
                f"llama.cpp warns that {self.model.name} has a missing pre-tokenizer type "
                "(tokenizer.ggml.pre) and that generation quality will be degraded. It splits the text by "
                "a default rule, so the perplexity is not the model's own."
            )
        return notes

    def _read(self, protocol: Protocol) -> Tokenized:
        loaded, overlap = self._loaded, int(protocol.gapless)
        stream = token_stream(loaded, protocol.text, reads_markers=protocol.reads_markers)
        # One token more than is wanted tells whether the text goes on.
        n_wanted = protocol.count and protocol.count * (protocol.length - overlap) + overlap
        tokens = array.array("i", itertools.islice(stream, n_wanted and min(n_wanted + 1, sys.maxsize)))
        length = max(min(protocol.length, len(tokens)), 2) if protocol.allow_short else protocol.length
        require_tokens(len(tokens), length)
        shortest = 2 if protocol.gapless else length
        starts = range(0, len(tokens) - shortest + 1, length - overlap)[: protocol.count]
        n_used = min(starts[-1] + length, len(tokens))
        used = text_use(loaded, protocol.text, tokens, n_used, reads_markers=protocol.reads_markers)
        scored = (tokens[start + protocol.first_scored + 1 : start + length] for start in starts)
        n_text_bytes = sum(len(loaded.detokenize(part).encode()) for part in scored)
        return Tokenized(
            tokens[:n_used], loaded.bos, starts, length, used, loaded.vocabulary_size, n_text_bytes, []
        )

    def window(self, index: int) -> list[int]:
        start = self.reading.starts[index]
        return with_bos(self.reading.bos, list(self.reading.tokens[start : start + self.reading.length]))

    def batches(self, window: int) -> Iterator[_Batch]:
        """Decode a window in batches. Each one's logits are valid until the next is asked for."""
        tokens = self.window(window)
        self._context.clear()
        for start in range(0, len(tokens), self._n_batch):
            batch = tokens[start : start + self._n_batch]
            first = min(max(self._first_scored - start, 0), len(batch) - 1)
            logits = self._context.decode(batch, position=start, logits_from=first)
            yield _Batch(start + first, tokens[start + first + 1 : start + len(batch) + 1], logits)

    def close(self) -> None:
        self._context.close()
        self._loaded.close()


class _Scorer:
    """The base, or a model that is scored alone, and the candidate whose turn it is."""

    def __init__(self, base: Model, protocol: Protocol, settings: Settings) -> None:
        self._protocol, self._settings = protocol, settings
        self._watch = AcceleratorWatch()
        self.base = _Runner(base, protocol, settings, self._watch)
        self._candidate: _Runner | None = None
        self._kept: dict[int, list[_Batch]] = {}
        self._saw_predictions = False

    def load_candidate(self, model: Model, _base: Model, split_as_base: bool) -> list[str]:
        """Load the next model. The base is sent again, so that its mapped files stay watched for changes."""
        if self._candidate:
            self._candidate.close()
        split_as = self.base.reading if split_as_base else None
        self._candidate = _Runner(model, self._protocol, self._settings, self._watch, split_as)
        _require_same_tokens(self._candidate, self.base)
        return self._candidate.reading.notes

    def score(self, window: int, keep: bool) -> Floats:
        """The rows of `ScoredTokens`. With `keep`, the base's logits stay for the next candidate."""
        kept = self._kept.pop(window, [])
        base_batches: Iterable[_Batch] = kept or self.base.batches(window)
        if keep:
            base_batches = self._kept[window] = [b._replace(logits=b.logits.copy()) for b in base_batches]
        own_batches = self._candidate.batches(window) if self._candidate else None
        scores = np.full((len(ScoredTokens._fields), len(self.base.window(window)) - 1), np.nan)
        for batch in base_batches:
            part = ScoredTokens(*scores[:, batch.position : batch.position + len(batch.targets)])
            reference = self._reference(batch)
            if own_batches:
                _compare(next(own_batches), reference, part)
            elif reference:
                part.nll[:] = reference.clean.nll
        return scores[:, self._protocol.first_scored :]

    def _reference(self, batch: _Batch) -> Reference | None:
        if not np.isfinite(batch.logits).all():
            return None
        if not self._saw_predictions:
            require_predictions(self.base.model, batch.logits)
            self._saw_predictions = True
        return Reference(batch.logits, batch.targets)

    def backend_name(self) -> str:
        on_gpu = self._settings.gpu_layers
        return self._watch.backend(gpu_devices()[0] if on_gpu else ggml().backend_dev_by_type(CPU_DEVICE))


def _compare(batch: _Batch, base: Reference | None, into: ScoredTokens) -> None:
    if np.isfinite(batch.logits).all():
        into.nll[:] = Reference(batch.logits, batch.targets).clean.nll
    if base:
        into.base_nll[:] = base.clean.nll
        if against := base.score(batch.logits):
            into.kl[:], into.top_changed[:] = against.kl, against.top_changed


def _require_same_tokens(candidate: _Runner, base: _Runner) -> None:
    ours, theirs = candidate.reading, base.reading
    if ours.vocabulary_size != theirs.vocabulary_size:
        how = (
            f"have different vocabularies, of {ours.vocabulary_size:,} and {theirs.vocabulary_size:,} tokens"
        )
    elif ours.tokens != theirs.tokens:
        how = "have different vocabularies or split the text into different tokens"
    else:
        return
    names = [candidate.model.name, base.model.name]
    commands = " and ".join(f"`faultscope eval {system.quote(name)} --long --chunks 1000`" for name in names)
    advice = (
        f"{names[0]} and {names[1]} {how}, so neither KL nor perplexity can be compared. Bits per byte of "
        f"text and accuracy on tasks still can. {commands} give the bits per byte of one whole text."
    )
    raise InputError(" ".join([advice, *ours.notes, *theirs.notes]))
