"""Asking llama.cpp whether it would load and run a model. Only a decode and an adapter read weights.

The loader checks keys, vocabulary and shapes for every architecture that it knows, so we keep no tables of
our own. It runs in a worker, since it answers some files by aborting.
"""

import contextlib
import ctypes
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec

from faultscope.base.errors import EngineError
from faultscope.base.files import StrPath
from faultscope.base.system import system
from faultscope.layout.container import Model, Shard
from faultscope.layout.container.write import header_with_keys
from faultscope.layout.sources import LocalFile
from faultscope.llamacpp.bindings import llama, take_errors, transcript
from faultscope.llamacpp.builds import Build, proved
from faultscope.llamacpp.hosted import Hosted
from faultscope.llamacpp.log import LoadLog, needs_target_context, read_load_log
from faultscope.llamacpp.process import WorkerDiedError
from faultscope.llamacpp.runtime import LoadedModel, Overrides, RefusedError
from faultscope.llamacpp.settings import Settings

T = TypeVar("T")

TIMEOUT_S = 60.0
_START_TIMEOUT_S = 300.0
# The largest real vocabularies take a tenth of this.
_MAX_EXTRA_MEMORY_BYTES = 2 << 30
_GRAPH_TOKENS = 16
_SLOWEST_BYTES_PER_S = 10e6
_DRAFT_CONTEXT = 1
_NO_VOCABULARY = 0
_MAX_KEY_BYTES = 127


class Tokenizer(msgspec.Struct, frozen=True, kw_only=True):
    """What llama.cpp makes of a vocabulary, after its defaults and its corrections."""

    bos: int | None
    eos: int | None
    adds_bos: bool
    adds_eos: bool


class Piece(NamedTuple):
    token_id: int
    ends_generation: bool


class Answer(msgspec.Struct, frozen=True, kw_only=True):
    refusal: str | None = None
    """In llama.cpp's words, or how its process ended."""
    died: bool = False
    """Whether it aborted or hung instead of refusing."""
    graph_failure: str | None = None
    """Why a model that loads can't be made ready to compute."""
    tokenizer: Tokenizer | None = None
    """None if not even the vocabulary loads."""
    log: LoadLog = msgspec.field(default_factory=LoadLog)


class Loader(Hosted["_Kept"]):
    """One worker for any number of models. It starts on first use, and again after it has died."""

    def __init__(self, llama_cpp: str | None = None) -> None:
        super().__init__(_Kept, start_timeout_s=_START_TIMEOUT_S, llama_cpp=llama_cpp)
        self._kept: Model | None = None
        """The model whose vocabulary the worker holds."""

    @property
    def build(self) -> Build:
        return proved(self.llama_cpp)

    def start(self) -> None:
        # A llama.cpp that can't even start is our trouble, and says nothing of any model.
        try:
            super().start()
        except WorkerDiedError as error:
            raise EngineError(f"llama.cpp can't be started: {error}") from None

    def run(self, function: Callable[..., T], *arguments: Any, timeout_s: float | None = None) -> T:
        """Run a module-level function that needs no kept model. Raises WorkerDiedError."""
        answer: T = self.call(_apart, function, *arguments, timeout_s=timeout_s or TIMEOUT_S)
        return answer

    def ask(self, model: Model) -> Answer:
        """Load a model and build its graph. A file with no tensors is loaded as a vocabulary."""
        try:
            answer = self._keep(model, vocabulary_only=not model.tensors)
        except WorkerDiedError as error:
            return Answer(refusal=str(error), died=True)
        if answer.refusal or not model.tensors:
            return answer
        try:
            graph_failure = self.call(_Kept.graph_failure, timeout_s=TIMEOUT_S)
        except WorkerDiedError as error:
            graph_failure = str(error)
        return msgspec.structs.replace(answer, graph_failure=graph_failure)

    def _keep(self, model: Model, *, vocabulary_only: bool) -> Answer:
        answer = self.call(_Kept.load, _files_of(model), vocabulary_only, timeout_s=TIMEOUT_S)
        self._kept = model
        return answer

    def tokenize(self, model: Model, text: str) -> list[Piece]:
        """A text's tokens, as in a chat runtime, or none if it has none. The vocabulary must load."""
        try:
            if self._kept is not model:
                self._keep(model, vocabulary_only=True)
            return self.call(_Kept.tokenize, text, timeout_s=TIMEOUT_S)
        except WorkerDiedError:
            return []

    def retold(self, model: Model, texts: Sequence[str]) -> list[str]:
        """Each text after it was made into a prompt's tokens and back. Raises WorkerDiedError."""
        if self._kept is not model:
            self._keep(model, vocabulary_only=True)
        return self.call(_Kept.retold, texts, timeout_s=TIMEOUT_S)

    def decode(self, model: Model) -> str | None:
        """Why a local model's first token can't be computed, if it can't. Raises WorkerDiedError."""
        try:
            return self.run(_decode_failure, model.files, timeout_s=_reading_timeout_s(model))
        except RefusedError as error:
            return error.logged

    def ask_for_drafting(self, model: Model, *, with_graph: bool) -> str | None:
        """Why the layers that predict further tokens can't be loaded, or set up, if they can't."""
        if "draft_layers" in self.build.lacks:
            return None
        try:
            return self.run(_draft_refusal, _files_of(model), with_graph)
        except RefusedError as error:
            return error.logged
        except WorkerDiedError as error:
            return str(error)

    def attach(self, adapter: Model, base: Model) -> str | None:
        """Why an adapter is refused for a base, if it is and the base is not."""
        files = _files_of(adapter)[0], _files_of(base)
        try:
            return self.run(_adapter_refusal, *files, timeout_s=_reading_timeout_s(adapter))
        except RefusedError:
            return None
        except WorkerDiedError as error:
            return None if self.ask(base).died else str(error)

    def loads_with(self, model: Model, overrides: Overrides, *, n_tokens: int) -> bool:
        """Whether the tensors would load if these keys had these values."""
        if any(len(key.encode()) > _MAX_KEY_BYTES for key in overrides):
            return False
        # Building a real vocabulary takes nearly all of a load's time.
        blank: Overrides = {"tokenizer.ggml.model": "none", f"{model.architecture}.vocab_size": n_tokens}
        files = list(_files_of(model))
        # llama.cpp applies an override of a count for each layer only if the file has the key.
        if absent := [key for key in overrides if key not in model.metadata]:
            header = header_with_keys(model.shards[0], dict.fromkeys(absent, 0))
            files[0] = _Header(header, len(header) + model.shards[0].source.n_bytes)
        try:
            self.run(_require_load, files, {**blank, **overrides})
        except (WorkerDiedError, RefusedError):
            return False
        return True

    def close(self) -> None:
        super().close()
        self._kept = None


class _Header(NamedTuple):
    """Stands in for a file that is not on this machine as it reads, such as a view with a fault."""

    data: bytes
    file_bytes: int


_Files = Sequence[LocalFile | _Header]


def _files_of(model: Model) -> _Files:
    if all(isinstance(source, LocalFile) for source in model.sources):
        return model.files
    return [_header_of(shard) for shard in model.shards]


def _header_of(shard: Shard) -> _Header:
    return _Header(shard.source.read(0, shard.table_end - shard.start), shard.source.n_bytes)


def _reading_timeout_s(model: Model) -> float:
    return TIMEOUT_S + model.n_bytes / _SLOWEST_BYTES_PER_S


# The rest runs in the worker.
class _Kept:
    """Holds the model that was last loaded, or its vocabulary, if that much did load."""

    def __init__(self) -> None:
        llama()
        self._model: LoadedModel | None = None

    def load(self, files: _Files, vocabulary_only: bool) -> Answer:
        if self._model:
            self._model.close()
        self._model = refusal = None
        try:
            with transcript() as log:
                self._model = _load(files, vocabulary_only=vocabulary_only)
        except RefusedError as error:
            refusal = error.logged
            with contextlib.suppress(RefusedError):
                self._model = _load(files, vocabulary_only=True)
        tokenizer = _tokenizer_of(self._model.vocabulary) if self._model else None
        return Answer(refusal=refusal, tokenizer=tokenizer, log=read_load_log(log))

    @property
    def model(self) -> LoadedModel:
        assert self._model is not None
        return self._model

    def graph_failure(self) -> str | None:
        return _graph_failure(self.model)

    def tokenize(self, text: str) -> list[Piece]:
        return [Piece(token, self.model.ends_generation(token)) for token in self._tokens(text)]

    def retold(self, texts: Sequence[str]) -> list[str]:
        # Adding the tokens that begin and end a prompt aborts if one of them is undefined.
        room = (ctypes.c_int32 * 8)()
        llama().llama_tokenize(self.model.vocabulary, b"", 0, room, len(room), True, True)
        return [self.model.detokenize(self._tokens(text)) for text in texts]

    def _tokens(self, text: str) -> list[int]:
        tokens = self.model.tokenize(text, special=True)
        return tokens if self.model.bos is None else tokens[1:]


def _apart(_: _Kept, function: Callable[..., T], *arguments: Any) -> T:
    return function(*arguments)


def _load(files: _Files, *, weights: bool = False, **options: Any) -> LoadedModel:
    """Load on the host, in bounded memory. Raises RefusedError."""
    mapped_bytes = sum(file.n_bytes for file in files if isinstance(file, LocalFile)) if weights else 0
    with (
        system.memory_cap(_MAX_EXTRA_MEMORY_BYTES, mapped_bytes=mapped_bytes),
        contextlib.ExitStack() as stack,
    ):
        paths = [stack.enter_context(_path_of(file)) for file in files]
        return LoadedModel(paths, Settings(repack=False), mapped=weights, shapes_only=not weights, **options)


@contextlib.contextmanager
def _path_of(file: LocalFile | _Header) -> Iterator[StrPath]:
    """A path to load from. A header gets a sparse file of its model's length."""
    if isinstance(file, LocalFile):
        yield file
        return
    with system.worker_file() as (sparse, path):
        sparse.write(file.data)
        system.extend_sparsely(sparse, file.file_bytes)
        sparse.seek(0)
        yield path


def _tokenizer_of(vocabulary: int) -> Tokenizer | None:
    if llama().llama_vocab_type(vocabulary) == _NO_VOCABULARY:
        return None
    bos, eos = llama().llama_vocab_bos(vocabulary), llama().llama_vocab_eos(vocabulary)
    return Tokenizer(
        bos=bos if bos >= 0 else None,
        eos=eos if eos >= 0 else None,
        adds_bos=llama().llama_vocab_get_add_bos(vocabulary),
        adds_eos=llama().llama_vocab_get_add_eos(vocabulary),
    )


def _require_load(files: _Files, overrides: Overrides) -> None:
    _load(files, overrides=overrides).close()


def _graph_failure(model: LoadedModel, *, drafting: bool = False, decoding: bool = False) -> str | None:
    """Why a context with llama.cpp's own defaults can't be made, or can't decode, if it can't."""
    params = llama().llama_context_default_params()
    params.n_ctx = params.n_batch = params.n_ubatch = _GRAPH_TOKENS
    params.n_threads = params.n_threads_batch = 1
    if drafting:
        params.ctx_type = _DRAFT_CONTEXT
    context = llama().llama_init_from_model(model.handle, params)
    if not context:
        logged = take_errors()
        return None if needs_target_context(logged) else logged
    token = (ctypes.c_int32 * 1)()
    failed = decoding and llama().llama_decode(context, llama().llama_batch_get_one(token, 1))
    llama().llama_free(context)
    return take_errors() if failed else None


def _decode_failure(files: _Files) -> str | None:
    with _load(files, weights=True) as model:
        # What an encoder takes and passes on differs from one family to the next.
        return _graph_failure(model, decoding=not llama().llama_model_has_encoder(model.handle))


def _draft_refusal(files: _Files, with_graph: bool) -> str | None:
    with _load(files, drafting=True) as model:
        return _graph_failure(model, drafting=True) if with_graph else None


def _adapter_refusal(file: LocalFile | _Header, base: _Files) -> str | None:
    with _load(base) as model, _path_of(file) as path:
        # The model frees its adapters.
        return None if llama().llama_adapter_lora_init(model.handle, os.fsencode(path)) else take_errors()
