"""The proof that we drive a build rightly: a tiny model, whose logits numpy works out too.

Each parameter that faultscope sets is set here, and its effect is looked for.
"""

import ctypes
import json
import os
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from faultscope.base.errors import BuildError, EngineError
from faultscope.layout.container import open_model
from faultscope.layout.quants import LIVE_TYPES, type_by_name
from faultscope.layout.quants.labels import label_by_name
from faultscope.llamacpp.backend import Backend, Workspace
from faultscope.llamacpp.bindings import adopt, ggml, knows_type, llama
from faultscope.llamacpp.builds import undrivable
from faultscope.llamacpp.graph import Node, read_array, write_bytes
from faultscope.llamacpp.quantize import run_quantizer
from faultscope.llamacpp.runtime import Context, LoadedModel
from faultscope.llamacpp.settings import Settings
from faultscope.llamacpp.watched import WatchedContext, Watcher

_WIDTH, _N_TOKENS, _EPSILON = 64, 96, 1e-5
_TOKENS = [5, 17, 3, 60, 41, 9]
_TOLERANCE = 0.02
_MATRICES = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
_Weights = dict[str, NDArray[np.float32]]


def main() -> None:
    """Print ggml's version with what the build lacks, or why it can't be driven."""
    folder = Path(sys.argv[1])
    verdict: object
    try:
        adopt(folder)
        with tempfile.TemporaryDirectory(prefix="faultscope-", ignore_cleanup_errors=True) as scratch:
            verdict = prove(Path(scratch))
    except BuildError as error:
        verdict = str(error)
    except OSError as error:
        found = error.strerror or error
        verdict = (
            f"llama.cpp is first tried on a tiny model, but {tempfile.gettempdir()} may be full: {found}."
        )
    except EngineError as error:
        verdict = str(undrivable(folder, f"on a tiny test model, {error}".rstrip(".")))
    print(f"\n{json.dumps(verdict)}", flush=True)
    # Some back ends crash while they are taken down.
    os._exit(0)


def prove(scratch: Path) -> tuple[str, list[str]]:
    weights, path = _random_weights(), scratch / "proof.gguf"
    _write_model(path, weights)
    _prove_decoding(path, weights)
    _prove_graph(path, weights)
    lacks = [kind.name for kind in LIVE_TYPES if not knows_type(kind)]
    if not _quantizer_takes_arrays(path, scratch / "pruned.gguf"):
        lacks.append("quantizer_options")
    if not hasattr(llama().llama_context_default_params(), "ctx_type"):
        lacks.append("draft_layers")
    return f"{ggml().version().decode()} {ggml().commit().decode()}", lacks


def _require(holds: object, otherwise: str) -> None:
    if not holds:
        raise EngineError(otherwise)


def _agree(logits: NDArray[np.float32], weights: _Weights) -> bool:
    return np.allclose(logits, _expected_logits(weights), rtol=0, atol=_TOLERANCE)


def _prove_decoding(path: Path, weights: _Weights) -> None:
    with (
        LoadedModel([path], Settings(threads=1), mapped=True, check_tensors=True) as model,
        Context(model, 768, n_batch=64, n_sequences=3) as context,
    ):
        asked = {"n_ctx_seq": 768, "n_ubatch": 64, "n_seq_max": 3, "n_threads": 1, "n_threads_batch": 1}
        for name, value in asked.items():
            _require(getattr(llama(), f"llama_{name}")(context.handle) == value, f"it misread {name}")
        _require(_agree(context.decode(_TOKENS), weights), "its logits were wrong")
    with LoadedModel([path], Settings(threads=1, kv_type="q8_0", flash_attention=True)) as model:
        nodes = WatchedContext(model, len(_TOKENS)).trace(_TOKENS)[0].nodes
        attention = [node for node in nodes if node.op == "FLASH_ATTN_EXT"]
        _require(attention, "it ignored flash attention, or showed no graph")
        types = {source.struct.type for source in attention[0].sources[1:3]}
        _require(types == {type_by_name("q8_0").id}, "it ignored the cache's type")


def _prove_graph(path: Path, weights: _Weights) -> None:
    """Prove what a fault needs: that weights can be written, a graph of ours run, and nodes skipped."""
    model = LoadedModel([path], Settings(threads=1))
    context = WatchedContext(model, len(_TOKENS))
    nodes = context.trace(_TOKENS)[0].nodes
    _require(all(node.op != "FLASH_ATTN_EXT" for node in nodes), "it ignored flash attention")
    read = {
        source.name: source for node in nodes if node.computed for source in node.sources if source.is_weight
    }
    _require(read.keys() == weights.keys(), "its graph could not be read")
    changed = weights | {"blk.0.ffn_down.weight": -weights["blk.0.ffn_down.weight"]}
    write_bytes(read["blk.0.ffn_down.weight"].address, changed["blk.0.ffn_down.weight"])
    _require(_agree(context.decode_window(_TOKENS), changed), "a changed weight gave the wrong logits")
    _prove_own_graph(read["blk.0.ffn_up.weight"], weights["blk.0.ffn_up.weight"])

    def skip_head(index: int, address: int) -> bool:
        if index == len(nodes) - 1:
            context.skip(address)
        return False

    logits = context.decode_window(_TOKENS, [Watcher(skip_head)])
    _require(not _agree(logits, changed), "it computed a node that was to be skipped")


def _prove_own_graph(weight: Node, values: NDArray[np.float32]) -> None:
    backend, space = Backend(None, 1), Workspace()
    product = ggml().mul_mat(space.context, weight.address, weight.address)
    space.add(product)
    space.allocate(backend.buffer_type)
    backend.run(space.stretch())
    right = np.allclose(read_array(product)[0, 0], values @ values.T, rtol=0, atol=_TOLERANCE)
    _require(right, "ggml computed a graph of ours wrongly")


def _quantizer_takes_arrays(path: Path, output: Path) -> bool:
    """Whether its options are C arrays. Older builds take C++ containers in the same places.

    These bytes are safe as either: an array that names layer 1, or a vector that ends where it begins.
    """
    params = llama().llama_model_quantize_default_params()
    layers = (ctypes.c_int32 * 6)(1, -1, 1, -1, 1, -1)
    params.nthread, params.ftype, params.prune_layers = 1, label_by_name("Q8_0").id, ctypes.addressof(layers)
    _require(run_quantizer(path, output, params), "its quantizer failed")
    return "blk.1.attn_q.weight" not in open_model(output).by_name


def _random_weights() -> _Weights:
    rng = np.random.default_rng(0)
    shapes: dict[str, tuple[int, ...]] = {"token_embd": (_N_TOKENS, _WIDTH), "output_norm": (_WIDTH,)}
    for layer in range(2):
        shapes |= {f"blk.{layer}.{name}": (_WIDTH, _WIDTH) for name in _MATRICES}
        shapes |= {f"blk.{layer}.{name}": (_WIDTH,) for name in ("attn_norm", "ffn_norm")}
    return {
        f"{name}.weight": rng.normal(len(shape) == 1, _WIDTH**-0.5, shape).astype(np.float32)
        for name, shape in shapes.items()
    }


def _write_model(path: Path, weights: _Weights) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(2)
    writer.add_context_length(1024)
    writer.add_embedding_length(_WIDTH)
    writer.add_feed_forward_length(_WIDTH)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(_EPSILON)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(_N_TOKENS)
    for name, values in weights.items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _expected_logits(weights: _Weights) -> NDArray[np.float64]:
    """A Llama with one head and a tied output."""
    Rows = NDArray[np.float64]
    turns = np.exp(1j * np.outer(np.arange(len(_TOKENS)), 1e4 ** -(np.arange(0, _WIDTH, 2) / _WIDTH)))

    def normed(rows: Rows, name: str) -> Rows:
        sizes: Rows = np.sqrt(np.mean(rows**2, axis=1, keepdims=True) + _EPSILON)
        return weights[f"{name}.weight"] * rows / sizes

    def times(rows: Rows, name: str) -> Rows:
        return rows @ weights[f"{name}.weight"].T

    def rotated(rows: Rows) -> Rows:
        return (rows.view(np.complex128) * turns).view(np.float64)

    stream = weights["token_embd.weight"][_TOKENS].astype(np.float64)
    for block in ("blk.0", "blk.1"):
        rows = normed(stream, f"{block}.attn_norm")
        queries, keys = rotated(times(rows, f"{block}.attn_q")), rotated(times(rows, f"{block}.attn_k"))
        shares = np.tril(np.exp(queries @ keys.T / _WIDTH**0.5))
        mixed = shares / shares.sum(axis=1, keepdims=True) @ times(rows, f"{block}.attn_v")
        stream += times(mixed, f"{block}.attn_output")
        rows = normed(stream, f"{block}.ffn_norm")
        gate = times(rows, f"{block}.ffn_gate")
        stream += times(gate / (1 + np.exp(-gate)) * times(rows, f"{block}.ffn_up"), f"{block}.ffn_down")
    return times(normed(stream, "output_norm"), "token_embd")
