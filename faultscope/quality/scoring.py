"""Running whole files over a text in a worker, and scoring each token against a base that is run once.

One file is in memory at a time. The base goes first and leaves its logits, and then each candidate is held
against them. A text with more logits than there is room for is taken in several such turns.
"""

import contextlib
import itertools
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from faultscope.base.arrays import Floats
from faultscope.base.errors import EngineError, InputError, OutputError
from faultscope.base.files import cache_dir
from faultscope.base.progress import Progress
from faultscope.base.system import system
from faultscope.engine.memory import require_memory_to_map
from faultscope.engine.metrics.logits import Reference, TokenScores
from faultscope.engine.runnable import require_causal, require_predictions, require_runnable, start_timeout_s
from faultscope.engine.types import TextUse
from faultscope.layout.container import Model
from faultscope.llamacpp.bindings import ggml, transcript
from faultscope.llamacpp.builds import Build, proved
from faultscope.llamacpp.graph import AcceleratorWatch
from faultscope.llamacpp.hosted import Hosted
from faultscope.llamacpp.log import LoadLog, read_load_log
from faultscope.llamacpp.machine import CPU_DEVICE, gpu_devices
from faultscope.llamacpp.runtime import Context, LoadedModel, RefusedError
from faultscope.llamacpp.settings import Settings
from faultscope.quality.protocol import Protocol
from faultscope.quality.reading import RejectedError, TokenizedText, read_replies, read_text_windows

# The base's logits stay in memory up to the first size, and go to a scratch file up to the second.
_KEPT_BYTES = 128 << 20
_SCRATCH_BYTES = 4 << 30
# Scoring copies its rows several times, so it takes a few at once.
_PIECE_ROWS = 64
_SHOWN_CHARACTERS = 40


class ScoredTokens(NamedTuple):
    """One value for each scored token, in the text's order. NaN where logits are not finite or absent."""

    nll: Floats
    base_nll: Floats
    kl: Floats
    top_changed: Floats


class Scored(NamedTuple):
    tokens: ScoredTokens
    n_windows: int
    n_text_bytes: int
    text_used: TextUse
    chat: bool
    template_error: str | None
    """Why a candidate was not run, if its template fails where the base's works."""
    backend: str
    llama_cpp: Build
    notes: list[str]

    def followed_by(self, later: "Scored") -> "Scored":
        """These scores, and those of the text's next windows."""
        return later._replace(
            tokens=ScoredTokens(*np.hstack([self.tokens, later.tokens])),
            n_windows=self.n_windows + later.n_windows,
            n_text_bytes=self.n_text_bytes + later.n_text_bytes,
        )


class _Extent(NamedTuple):
    """What a file makes of the text."""

    n_targets: list[int]
    """Of each window."""
    length: int
    """Of the longest window."""
    vocabulary_size: int
    n_text_bytes: int
    """Of the tokens that are scored."""
    text_used: TextUse
    notes: list[str]
    template_error: str | None = None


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
    with Scoring(base or models[0], protocol, settings, is_base=bool(base)) as scoring:
        return scoring.scores(models if base else [], split_as_base=split_as_base)


class Scoring(Hosted["_Scorer"]):
    """Scores candidates against a base, which is run only once if all its logits can be kept.

    Unless it `is_base`, the first file is scored alone and takes no candidates.
    """

    def __init__(self, first: Model, protocol: Protocol, settings: Settings, *, is_base: bool = True) -> None:
        self._first, self._settings, self._is_base = first, settings, is_base
        self._protocol = protocol = protocol.within_context_of(first)
        self._kept_parts: list[Floats] = []
        """The base's scores, while the worker holds its logits for the whole text."""
        start_s = start_timeout_s(first, protocol.length) + len(protocol.text) / 1e4
        super().__init__(_Scorer, protocol, settings, is_base, start_timeout_s=start_s)

    def scores(self, candidates: Sequence[Model], *, split_as_base: bool = False) -> list[Scored]:
        files, protocol = [self._first, *candidates], self._protocol
        for each in files:
            require_runnable(each, protocol.length)
            require_memory_to_map(each, self._settings)
        timeout_s = sum(start_timeout_s(each, protocol.length) for each in files) + len(protocol.text) / 1e4
        extents = [self.call(_Scorer.read, each, split_as_base, timeout_s=timeout_s) for each in files]
        first, length = extents[0], max(extent.length for extent in extents)
        for each in files:
            require_runnable(each, length)
        timeout_s += start_timeout_s(files[0], length)
        parts = self._run(files, extents, timeout_s)
        backend = self.call(_Scorer.backend_name, timeout_s=timeout_s)
        self.call(_Scorer.forget_files, timeout_s=timeout_s)
        base_nll = np.hstack(parts[0])[0] if self._is_base else np.full(sum(first.n_targets), np.nan)
        results = []
        for index in range(int(self._is_base), len(files)):
            nll, kl, top_changed = (
                np.hstack(parts[index]) if index in parts else np.full((3, len(base_nll)), np.nan)
            )
            results.append(
                Scored(
                    tokens=ScoredTokens(nll, base_nll, kl, top_changed),
                    n_windows=len(first.n_targets),
                    n_text_bytes=first.n_text_bytes,
                    text_used=first.text_used,
                    chat=bool(protocol.replies),
                    template_error=extents[index].template_error,
                    backend=backend,
                    llama_cpp=proved(self._settings.llama_cpp),
                    notes=list(dict.fromkeys(extents[index].notes + first.notes)),
                )
            )
        return results

    def _run(self, files: list[Model], extents: list[_Extent], timeout_s: float) -> dict[int, list[Floats]]:
        """Each window's scores, by the index of each file that can be run."""
        n_windows = len(extents[0].n_targets)
        turns = list(_turns(extents[0])) if self._is_base and not self._kept_parts else [range(n_windows)]
        parts: dict[int, list[Floats]] = {i: [] for i, each in enumerate(extents) if not each.template_error}
        parts[0] += self._kept_parts
        pending = [index for index in parts if not parts[index]]
        with Progress("evaluating", "window") as progress:
            for turn, index in itertools.product(turns, pending):
                self.call(_Scorer.load, index, files[index], timeout_s=timeout_s)
                for window in turn:
                    parts[index].append(self.call(_Scorer.score, window, timeout_s=timeout_s))
                    progress.show(sum(len(parts[each]) for each in pending), n_windows * len(pending))
        self._kept_parts = parts[0] if len(turns) == 1 else []
        return parts


def _turns(base: _Extent) -> Iterator[range]:
    """Runs of windows whose logits can be kept together."""
    sizes = [4 * base.vocabulary_size * n_targets for n_targets in base.n_targets]
    room = _KEPT_BYTES if sum(sizes) <= _KEPT_BYTES else max(_scratch_room(), _KEPT_BYTES)
    start = n_bytes = 0
    for index, size in enumerate(sizes):
        if n_bytes and n_bytes + size > room:
            yield range(start, index)
            start, n_bytes = index, 0
        n_bytes += size
    yield range(start, len(sizes))


def _scratch_room() -> int:
    """The bytes that a scratch file may take. It lies in the cache, since /tmp is often memory."""
    try:
        cache_dir().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cache_dir()).close()
        return min(shutil.disk_usage(cache_dir()).free // 2, _SCRATCH_BYTES)
    except OSError:
        return 0


class _Scorer:
    """Holds one file at a time. The first that it reads is the base, or a model that is scored alone."""

    def __init__(self, protocol: Protocol, settings: Settings, has_base: bool) -> None:
        self._protocol, self._settings, self._has_base = protocol, settings, has_base
        self._watch = AcceleratorWatch()
        self._files: list[tuple[Model, TokenizedText, _Extent]] = []
        self._held = contextlib.ExitStack()
        # It has no name, so it goes with the worker however that ends. With a size of 0 it stays in memory.
        spill_at = _KEPT_BYTES if _scratch_room() > _KEPT_BYTES else 0
        self._kept = tempfile.SpooledTemporaryFile(spill_at, dir=str(cache_dir()))  # noqa: SIM115
        self._saw_predictions = False

    def read(self, model: Model, split_as_base: bool) -> _Extent:
        """Tokenize for the next file. Only its vocabulary is loaded, so a mismatch shows before any run."""
        with (
            _named(model),
            transcript() as log,
            LoadedModel(model.paths, self._settings, vocabulary_only=True) as loaded,
        ):
            notes = _load_notes(model, read_load_log(log))
            if self._files:
                reading, extent = self._read_candidate(model, loaded, notes, split_as_base)
            else:
                reading = self._read(model, loaded, None)
                extent = _extent(loaded, reading, notes)
        if extent.length > (model.hyperparameter("context_length") or extent.length):
            notes.append("A window is longer than the context that the model was trained on.")
        self._files.append((model, reading, extent))
        return extent

    def _read(self, model: Model, loaded: LoadedModel, base: TokenizedText | None) -> TokenizedText:
        if self._protocol.replies:
            return read_replies(model, loaded, self._protocol, base)
        return read_text_windows(loaded, self._protocol)

    def _read_candidate(
        self, model: Model, loaded: LoadedModel, notes: list[str], split_as_base: bool
    ) -> tuple[TokenizedText, _Extent]:
        base, theirs, extent = self._files[0]
        if loaded.vocabulary_size != extent.vocabulary_size:
            sizes = f"of {loaded.vocabulary_size:,} and {extent.vocabulary_size:,} tokens"
            raise _incomparable(model, base, f"have different vocabularies, {sizes}", notes + extent.notes)
        try:
            ours = theirs if split_as_base else self._read(model, loaded, theirs)
        except RejectedError as error:
            return theirs, extent._replace(notes=notes, template_error=str(error))
        if ours.plain_tokens != theirs.plain_tokens:
            how = "have different vocabularies or split the text into different tokens"
            raise _incomparable(model, base, how, notes + extent.notes)
        if ours.windows == theirs.windows:
            return theirs, extent._replace(notes=notes)
        notes.append(f"{model.name} {_other_prompts(loaded, ours, theirs)}")
        return ours, _extent(loaded, ours, notes)

    def load(self, index: int, model: Model) -> None:
        """Let go of one file and load another, which is sent again so that it is watched for changes."""
        self._held.close()
        self._index, length = index, self._files[index][2].length
        self._n_batch = min(length, self._protocol.max_batch)
        with _named(model):
            loaded = self._held.enter_context(LoadedModel(model.paths, self._settings, mapped=True))
            context = Context(loaded, length, n_batch=self._n_batch, on_node=self._watch.on_node)
        self._context = self._held.enter_context(context)
        require_causal(model, context)
        self._kept.seek(0)

    def forget_files(self) -> None:
        """Let go of every file, and keep only the base's logits."""
        self._held.close()
        self._files.clear()

    def score(self, window: int) -> Floats:
        """Each token's loss, KL and whether its top token changed. Every file takes the windows in order."""
        pieces = []
        for logits, targets in self._predictions(window):
            nll, _, _ = scores = np.full((3, len(targets)), np.nan)
            if self._index == 0:
                self._keep(logits)
            elif against := self._against_base(logits, targets):
                scores[:] = against.nll, against.kl, against.top_changed
            if np.isnan(nll[0]) and np.isfinite(logits).all():
                nll[:] = Reference(logits, targets).clean.nll
            pieces.append(scores)
        return np.hstack(pieces)

    def _against_base(self, logits: NDArray[np.float32], targets: Sequence[int]) -> TokenScores | None:
        theirs = np.frombuffer(self._kept.read(logits.nbytes), np.float32).reshape(logits.shape)
        return Reference(theirs, targets).score(logits) if np.isfinite(theirs).all() else None

    def _keep(self, logits: NDArray[np.float32]) -> None:
        if not self._saw_predictions and np.isfinite(logits).all():
            require_predictions(self._files[0][0], logits)
            self._saw_predictions = True
        if not self._has_base:
            return
        try:
            self._kept.write(logits.data)
            self._kept.flush()
        except OSError as error:
            raise OutputError(
                f"The base's logits can't be kept in {cache_dir()}: {error.strerror}. "
                "Make room there, or set FAULTSCOPE_CACHE to another folder."
            ) from None

    def _predictions(self, index: int) -> Iterator[tuple[NDArray[np.float32], Sequence[int]]]:
        """A few rows of logits and the tokens that they should predict, valid until the next are taken."""
        tokens, n_given = self._files[self._index][1].windows[index]
        self._context.clear()
        for start in range(0, len(tokens), self._n_batch):
            batch = tokens[start : start + self._n_batch]
            first = max(n_given - 1 - start, 0)
            logits = self._context.decode(batch, position=start, logits_from=min(first, len(batch) - 1))
            targets = tokens[start + first + 1 : start + len(batch) + 1]
            for row in range(0, len(targets), _PIECE_ROWS):
                some = targets[row : row + _PIECE_ROWS]
                yield logits[row : row + len(some)], some

    def backend_name(self) -> str:
        on_gpu = self._settings.gpu_layers
        return self._watch.backend(gpu_devices()[0] if on_gpu else ggml().backend_dev_by_type(CPU_DEVICE))


@contextlib.contextmanager
def _named(model: Model) -> Iterator[None]:
    try:
        yield
    except RefusedError as error:
        raise EngineError(f"{model.name} can't be run: {error}") from None


def _extent(loaded: LoadedModel, reading: TokenizedText, notes: list[str]) -> _Extent:
    return _Extent(
        n_targets=[len(window.targets) for window in reading.windows],
        length=max(len(window.tokens) for window in reading.windows),
        vocabulary_size=loaded.vocabulary_size,
        n_text_bytes=sum(len(loaded.detokenize(window.targets).encode()) for window in reading.windows),
        text_used=reading.text_used,
        notes=notes,
    )


def _load_notes(model: Model, log: LoadLog) -> list[str]:
    if not log.lacks_pretokenizer:
        return []
    return [
        f"llama.cpp warns that {model.name} has a missing pre-tokenizer type "
        "(tokenizer.ggml.pre) and that generation quality will be degraded. It splits the text by "
        "a default rule, so the perplexity is not the model's own."
    ]


def _other_prompts(loaded: LoadedModel, ours: TokenizedText, theirs: TokenizedText) -> str:
    """Say how many prompts differ from the base's, and where the first one does."""
    pairs = [(a.tokens, b.tokens) for a, b in zip(ours.windows, theirs.windows, strict=True) if a != b]
    n_shared = next((at for at, (a, b) in enumerate(zip(*pairs[0], strict=False)) if a != b), 0)
    own, other = (loaded.detokenize(tokens[n_shared:])[:_SHOWN_CHARACTERS] for tokens in pairs[0])
    how = "the same text as other tokens" if own == other else f"{own!r} where the base has {other!r}"
    return (
        f"has another prompt than the base for {len(pairs):,} of {len(ours.windows):,} replies, and its "
        f"drift includes that. The first has {how}."
    )


def _incomparable(model: Model, base: Model, how: str, notes: list[str]) -> InputError:
    names = [model.name, base.name]
    commands = " and ".join(f"`faultscope eval {system.quote(name)} --long --chunks 1000`" for name in names)
    advice = (
        f"{names[0]} and {names[1]} {how}, so neither KL nor perplexity can be compared. Bits per byte of "
        f"text and accuracy on tasks still can. {commands} give the bits per byte of one whole text."
    )
    return InputError(" ".join([advice, *notes]))
