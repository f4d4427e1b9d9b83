"""A model and a context in llama.cpp. It can abort its process, so use these only inside a worker."""

import contextlib
import ctypes
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from faultscope.base.errors import BuildError, EngineError
from faultscope.base.files import StrPath
from faultscope.layout.quants import type_by_name
from faultscope.llamacpp.bindings import knows_type, llama, loaded_build, take_errors, transcript
from faultscope.llamacpp.log import is_causal
from faultscope.llamacpp.machine import require_gpu, usable_cores
from faultscope.llamacpp.settings import Settings
from faultscope.llamacpp.sharing import SharedRepacking
from faultscope.llamacpp.structs import EvalCallback, KeyOverride

Overrides = Mapping[str, bool | int | float | str]
"""Values that llama.cpp is to take for some keys, in place of the file's."""

NodeCallback = Callable[[int, bool], bool]
"""Gets a node's address, and whether it is being asked about (True) or has been computed (False)."""


class BatchToken(NamedTuple):
    token: int
    position: int
    wants_logits: bool
    sequence: int = 0


def batch_of(tokens: Sequence[int], position: int = 0, logits_from: int = 0) -> list[BatchToken]:
    return [BatchToken(token, position + index, index >= logits_from) for index, token in enumerate(tokens)]


class RefusedError(EngineError):
    """llama.cpp would not load or run a model. For a faulty copy, that is an outcome."""

    def __init__(self, message: str, logged: str = "") -> None:
        super().__init__(message)
        self.logged = logged
        """For a file that didn't load, llama.cpp's errors."""


def override_array(overrides: Overrides) -> Any:
    # An entry with an empty key ends the array.
    entries = (KeyOverride * (len(overrides) + 1))()
    for entry, (key, value) in zip(entries, overrides.items(), strict=False):
        entry.key = key.encode()
        if isinstance(value, str):
            entry.tag, entry.value.val_str = KeyOverride.STRING, value.encode()
        elif isinstance(value, bool):
            entry.tag, entry.value.val_bool = KeyOverride.FLAG, value
        elif isinstance(value, float):
            entry.tag, entry.value.val_f64 = KeyOverride.FLOAT, value
        else:
            entry.tag, entry.value.val_i64 = KeyOverride.INTEGER, value
    return entries


class LoadedModel(contextlib.AbstractContextManager["LoadedModel"]):
    """Weights in private, writable memory, unless `mapped`.

    With `shapes_only` none is read. With `drafting`, the layers that predict further tokens are loaded too.
    """

    def __init__(
        self,
        paths: Sequence[StrPath],
        settings: Settings,
        *,
        mapped: bool = False,
        check_tensors: bool = False,
        vocabulary_only: bool = False,
        shapes_only: bool = False,
        drafting: bool = False,
        overrides: Overrides | None = None,
        sharing: SharedRepacking | None = None,
    ) -> None:
        self.settings = settings
        params = llama().llama_model_default_params()
        # Each build has only some of these.
        optional = {"use_mmap": mapped, "load_mode": int(mapped), "lazy_mode": 0}
        if drafting:
            optional["load_mtp"] = True
        for member, value in optional.items():
            if hasattr(params, member):
                setattr(params, member, value)
        params.no_alloc = shapes_only
        params.n_gpu_layers = settings.gpu_layers
        params.use_extra_bufts = settings.repack
        params.check_tensors = check_tensors
        params.vocab_only = vocabulary_only
        entries = override_array(overrides or {})
        params.kv_overrides = ctypes.addressof(entries)
        no_devices = (ctypes.c_void_p * 1)()
        if settings.gpu_layers:
            require_gpu()
        else:
            # A GPU build would otherwise lend its GPU to large batches even with no layer offloaded.
            params.devices = ctypes.addressof(no_devices)
        names = (ctypes.c_char_p * len(paths))(*map(os.fsencode, paths))
        take_errors()
        with sharing.loading(params) if sharing else contextlib.nullcontext():
            self.handle = llama().llama_model_load_from_splits(names, len(paths), params)
            if not self.handle:
                logged = take_errors()
                raise RefusedError(f"llama.cpp refused the file: {logged}", logged)
        self.vocabulary: int = llama().llama_model_get_vocab(self.handle)
        self.vocabulary_size: int = llama().llama_vocab_n_tokens(self.vocabulary)
        self.bos: int | None = None
        if llama().llama_vocab_get_add_bos(self.vocabulary):
            self.bos = llama().llama_vocab_bos(self.vocabulary)

    def tokenize(self, text: str, *, special: bool = False) -> list[int]:
        """With BOS if the vocabulary adds one, and never EOS. `special` reads control tokens as such."""
        data = text.encode(errors="replace")
        capacity = len(data) + 8
        while capacity > 0:
            room = (ctypes.c_int32 * capacity)()
            count = llama().llama_tokenize(self.vocabulary, data, len(data), room, capacity, False, special)
            capacity = -count
        return ([] if self.bos is None else [self.bos]) + room[:count]

    def detokenize(self, tokens: Sequence[int]) -> str:
        room = ctypes.create_string_buffer(1024)
        pieces = []
        for token in tokens:
            length = llama().llama_token_to_piece(self.vocabulary, token, room, len(room), 0, True)
            pieces.append(room.raw[: max(length, 0)])
        return b"".join(pieces).decode(errors="replace")

    def start_token(self) -> int:
        """A token to put before a text whose first token is to be scored."""
        ends = (llama().llama_vocab_bos(self.vocabulary), llama().llama_vocab_eos(self.vocabulary))
        return next((token for token in ends if token >= 0), 0)

    def ends_generation(self, token: int) -> bool:
        return bool(llama().llama_vocab_is_eog(self.vocabulary, token))

    def close(self) -> None:
        llama().llama_model_free(self.handle)
        self.handle = None

    def __exit__(self, *_: object) -> None:
        self.close()


class Context:
    """Room for `n_tokens`, decoded in batches of up to `n_batch`. Its `n_sequences` share that room."""

    def __init__(
        self,
        model: LoadedModel,
        n_tokens: int,
        *,
        n_batch: int | None = None,
        n_sequences: int = 1,
        on_node: NodeCallback | None = None,
    ) -> None:
        self.model = model
        settings = model.settings
        if not knows_type(type_by_name(settings.kv_type)):
            raise BuildError(f"llama.cpp {loaded_build().build} has no cache of the type {settings.kv_type}.")
        params = llama().llama_context_default_params()
        params.n_ctx = n_tokens
        params.n_batch = params.n_ubatch = n_batch or n_tokens
        params.n_seq_max = n_sequences
        params.kv_unified = n_sequences > 1
        params.n_threads = params.n_threads_batch = settings.threads or usable_cores()
        params.flash_attn_type = int(settings.flash_attention)
        params.type_k = type_by_name(settings.kv_type).id
        params.type_v = type_by_name(settings.value_type).id
        # Each layer runs where its weights are, so every weight in the graph is the resident one.
        params.op_offload = False
        params.no_perf = True
        if on_node:
            self._callback = EvalCallback(lambda node, ask, _: on_node(node, ask))
            params.cb_eval = self._callback
        with transcript() as log:
            self.handle = llama().llama_init_from_model(model.handle, params)
        self.causal = is_causal(log)
        if not self.handle:
            raise RefusedError(f"llama.cpp could not make a context: {take_errors()}")
        self._batch = llama().llama_batch_init(params.n_batch, 0, 1)
        self._n_batch: int = params.n_batch

    def clear(self) -> None:
        """Forget the sequence. The cache's data goes too, or a NaN would outlive its trial."""
        llama().llama_memory_clear(llama().llama_get_memory(self.handle), True)

    def copy_sequence(self, source: int, target: int) -> None:
        """Let another sequence go on from where one is."""
        llama().llama_memory_seq_cp(llama().llama_get_memory(self.handle), source, target, -1, -1)

    def decode(
        self, tokens: Sequence[int], *, position: int = 0, logits_from: int = 0
    ) -> NDArray[np.float32]:
        """One row of logits for each token from `logits_from` on, valid until the next decode."""
        return self.decode_batch(batch_of(tokens, position, logits_from))

    def decode_batch(self, tokens: Sequence[BatchToken]) -> NDArray[np.float32]:
        """One row of logits for each token that wants it, valid until the next decode."""
        if len(tokens) > self._n_batch:
            raise ValueError(f"{len(tokens)} tokens don't fit a batch of {self._n_batch}")
        batch = self._batch
        batch.n_tokens = len(tokens)
        for index, entry in enumerate(tokens):
            batch.token[index] = entry.token
            batch.pos[index] = entry.position
            batch.n_seq_id[index] = 1
            batch.seq_id[index][0] = entry.sequence
            batch.logits[index] = entry.wants_logits
        if llama().llama_decode(self.handle, batch):
            raise RefusedError(f"llama.cpp could not decode: {take_errors()}")
        shape = (sum(entry.wants_logits for entry in tokens), self.model.vocabulary_size)
        logits = llama().llama_get_logits(self.handle)
        if not logits:
            raise RefusedError("llama.cpp gave no logits, so this is no causal language model.")
        return np.ctypeslib.as_array(logits, shape)

    def close(self) -> None:
        llama().llama_batch_free(self._batch)
        llama().llama_free(self.handle)
        self.handle = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
