"""A checkpoint to an unquantized GGUF, a tensor at a time and without torch."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import ModelCard

from faultscope.base.arrays import Singles
from faultscope.base.errors import InputError
from faultscope.base.files import read_text
from faultscope.base.progress import log, progress_bar
from faultscope.base.system import system
from faultscope.layout.container.model import EMBEDDING, HEAD
from faultscope.layout.quants.labels import Label
from faultscope.zoo.architectures import Architecture, read_architecture
from faultscope.zoo.checkpoint import UnsupportedError, fetch, fetch_file, require_no_adapter
from faultscope.zoo.manifest import ManifestEntry
from faultscope.zoo.vocabulary import add_vocabulary, read_tokenizer
from faultscope.zoo.weights import StoredTensor, stored_tensors

_Type = gguf.GGMLQuantizationType
# llama.cpp adds the positions element-wise, which it does only in F32, and keeps routers exact.
_ALWAYS_F32 = ("position_embd.weight", ".ffn_gate_inp.weight")
_LICENCE_KEYS = {
    "license": gguf.Keys.General.LICENSE,
    "license_name": gguf.Keys.General.LICENSE_NAME,
    "license_link": gguf.Keys.General.LICENSE_LINK,
}


def convert(
    entry: ManifestEntry, output: Path, *, name: str, label: Label, untie: bool, licence: bool = True
) -> None:
    """Write F32, F16 or BF16. `untie` gives a tied model a head of its own, equal to its embedding."""
    try:
        _convert(entry, output, name, label, untie, licence)
    except UnsupportedError as error:
        refusal = InputError(
            f"{error} If llama.cpp's convert_hf_to_gguf.py can convert it, zoo build takes the result:"
        )
        for command in _by_way_of_llama_cpp(entry, name):
            refusal.add_note(f"  {system.command_line(command)}")
        raise refusal from None


def _by_way_of_llama_cpp(entry: ManifestEntry, name: str) -> Iterator[list[str]]:
    """The commands that convert with llama.cpp, in an environment of its own for its pinned versions."""
    folder, file = entry.path or f"{name}-checkpoint", f"{name}.gguf"
    if entry.repo and entry.revision:
        yield ["hf", "download", entry.repo, "--revision", entry.revision, "--local-dir", folder]
    python, requirements = "llama.cpp/.venv/bin/python", "requirements/requirements-convert_hf_to_gguf.txt"
    yield ["git", "clone", "--depth", "1", "https://github.com/ggml-org/llama.cpp"]
    yield ["python3", "-m", "venv", "llama.cpp/.venv"]
    yield [python, "-m", "pip", "install", "-r", f"llama.cpp/{requirements}"]
    yield [python, "llama.cpp/convert_hf_to_gguf.py", folder, "--outtype", "auto", "--outfile", file]
    yield ["faultscope", "zoo", "build", f"./{file}"]


def _convert(entry: ManifestEntry, output: Path, name: str, label: Label, untie: bool, licence: bool) -> None:
    # These two small files decide whether the weights are worth downloading.
    model = read_architecture(fetch_file(entry, "config.json"))
    tokenizer = read_tokenizer(fetch_file(entry, "tokenizer.json"))
    folder = fetch(entry)
    require_no_adapter(entry, folder)
    tensors = _named(model, folder, untie)
    matrix_type = gguf.GGMLQuantizationType[label.base_type]
    derived = model.derived_tensors()
    with contextlib.closing(gguf.GGUFWriter(output, gguf.MODEL_ARCH_NAMES[model.arch])) as writer:
        writer.add_type("model")
        writer.add_name(name)
        if licence:
            for key, text in _licence_keys(folder).items():
                writer.add_string(key, text)
        writer.add_block_count(model.n_layers)
        model.describe(writer)
        writer.add_file_type(label.id)
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        add_vocabulary(writer, tokenizer, folder, model.vocab_size)
        shapes = {key: values.shape for key, values in derived.items()}
        shapes |= {key: model.shape_of(key, stored.shape) for key, stored in tensors.items()}
        types = {
            key: _Type.F32 if len(shape) < 2 or key.endswith(_ALWAYS_F32) else matrix_type
            for key, shape in shapes.items()
        }
        for key, shape in shapes.items():
            n_bytes = math.prod(shape) * gguf.GGML_QUANT_SIZES[types[key]][1]
            writer.add_tensor_info(key, shape, np.dtype(np.float32), n_bytes, raw_dtype=types[key])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        with progress_bar(f"converting {name}", total=len(shapes), unit="tensor") as bar:
            for key, kind in types.items():
                values = derived[key] if key in derived else _weights(model, key, tensors[key], kind)
                writer.write_tensor_data(gguf.quantize(np.ascontiguousarray(values), kind))
                bar.update()


def _named(model: Architecture, folder: Path, untie: bool) -> dict[str, StoredTensor]:
    """The checkpoint's tensors under llama.cpp's names."""
    names = gguf.get_tensor_name_map(model.arch, model.n_layers)
    tensors = {}
    weights = [stored for stored in stored_tensors(folder) if not stored.name.endswith(model.buffers)]
    for stored in weights:
        stored.require_plain()
    for stored in weights:
        usual_key = names.get_name(stored.name, try_suffixes=(".weight", ".bias")) or ""
        for key in model.parts_of(stored.name) or [usual_key]:
            if not key or key in tensors:
                raise UnsupportedError(
                    f"{stored.path} holds {stored.name}, for which its architecture has no place."
                )
            tensors[key] = stored
    if model.tie_word_embeddings and HEAD in tensors:
        # Saving keeps either name of a shared tensor, or both.
        if EMBEDDING not in tensors or tensors[HEAD].equals(tensors[EMBEDDING]):
            tensors.setdefault(EMBEDDING, tensors.pop(HEAD))
        else:
            log.info("config.json calls the head tied, but it has weights of its own, which are kept")
    for key in (EMBEDDING,) if model.tie_word_embeddings else (EMBEDDING, HEAD):
        if key not in tensors:
            raise InputError(f"{folder} has no tensor for {key}. Download it again.")
    if model.needs_head:
        tensors.setdefault(HEAD, tensors[EMBEDDING])
    if untie and HEAD in tensors:
        raise InputError(f"The head of {folder} is untied already. Leave out that variant.")
    return tensors | {HEAD: tensors[EMBEDDING]} if untie else tensors


def _weights(model: Architecture, key: str, stored: StoredTensor, kind: _Type) -> Singles:
    values = stored.load()
    largest = float(np.finfo(np.float16 if kind is _Type.F16 else np.float32).max)
    if not -largest <= values.min(initial=0) <= values.max(initial=0) <= largest:
        advice = (
            "Build it in BF16, and then from that file" if np.isfinite(values).all() else "Download it again"
        )
        raise InputError(
            f"{stored.path}: {stored.name} holds values that are not finite in {kind.name}. {advice}."
        )
    try:
        return model.arrange(key, values)
    except (ValueError, IndexError) as error:
        raise InputError(f"{stored.path}: the shape of {stored.name} doesn't fit config.json.") from error


def _licence_keys(folder: Path) -> dict[str, str]:
    """The GGUF keys that llama.cpp's converter fills from the head of README.md."""
    path = folder / "README.md"
    if not path.is_file():
        return {}
    try:
        card = ModelCard(read_text(path), ignore_metadata_errors=True).data
    # The client lets through the errors of its YAML library.
    except Exception as error:
        log.warning("The licence in %s can't be read: %s", path, " ".join(str(error).split()))
        return {}
    given = {key: card.get(field) for field, key in _LICENCE_KEYS.items()}
    return {
        key: ",".join(map(str, value)) if isinstance(value, list) else str(value)
        for key, value in given.items()
        if value
    }
