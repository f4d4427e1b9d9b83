"""The types that llama.cpp's quantizer would choose for a label, asked of llama.cpp in a dry run."""

import contextlib
import ctypes
import struct
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from faultscope.base.errors import EngineError
from faultscope.layout.container import Model
from faultscope.layout.container.header import DEFAULT_ALIGNMENT
from faultscope.layout.quants.labels import Label, label_by_name
from faultscope.llamacpp.bindings import llama, transcript
from faultscope.llamacpp.log import chosen_types, quantizer_failure
from faultscope.llamacpp.process import run_isolated
from faultscope.llamacpp.quantize import require_quantizer_options
from faultscope.llamacpp.structs import ImatrixEntry

_TIMEOUT_S = 120
_WIDEST_BLOCK = 256
_UNNEEDED = ("split.", "general.alignment", "tokenizer.ggml.merges")


@dataclass(frozen=True)
class Plan:
    """Types by tensor name. A tensor that the quantizer leaves alone is absent."""

    types: dict[str, str]
    asked: dict[str, str]
    """What each would get if every block size divided its rows."""


def plans(model: Model) -> dict[str, Plan]:
    """The `standard`, `imatrix` and `pure` plans for the model's label, from its header alone."""
    if model.label is None:
        raise EngineError("the file has no label")
    with _skeletons(model) as (actual, widened):
        return run_isolated(_plan, actual, widened, model.label.id, timeout_s=_TIMEOUT_S)


def quantizable_names(model: Model) -> set[str]:
    """The tensors that llama-quantize would quantize, whatever the model's own label."""
    label_id = label_by_name("Q8_0").id
    try:
        with _skeletons(model) as (_, widened):
            return set(run_isolated(_dry_run, widened, label_id, "pure", timeout_s=_TIMEOUT_S))
    except EngineError as error:
        raise EngineError(
            f"llama.cpp can't say which tensors of {model.name} it quantizes: {error}."
        ) from error


def types_by_label(
    model: Model, labels: Sequence[Label], *, has_imatrix: bool
) -> dict[Label, dict[str, str]]:
    """The types that llama-quantize gives the model's tensors, under each label that it accepts for it."""
    with _skeletons(model) as (actual, _):
        plan = "imatrix" if has_imatrix else "standard"
        return run_isolated(_types_by_label, actual, labels, plan, timeout_s=_TIMEOUT_S * len(labels))


def _types_by_label(path: Path, labels: Sequence[Label], plan: str) -> dict[Label, dict[str, str]]:
    found = {}
    for label in labels:
        with contextlib.suppress(EngineError):
            found[label] = _dry_run(path, label.id, plan)
    return found


@contextlib.contextmanager
def _skeletons(model: Model) -> Iterator[tuple[Path, Path]]:
    """Stand-ins for the model: one with its own row lengths, and one whose rows every block size divides."""
    if model.big_endian:
        raise EngineError("the file is big-endian")
    try:
        with tempfile.TemporaryDirectory(prefix="faultscope-") as folder:
            yield (
                _write_skeleton(model, Path(folder) / "actual.gguf", 1),
                _write_skeleton(model, Path(folder) / "widened.gguf", _WIDEST_BLOCK),
            )
    except OSError as error:
        raise EngineError(
            f"a copy of the header can't be written to the temporary folder ({error.strerror}), "
            "so make room there or set TMPDIR"
        ) from error
    except (OverflowError, struct.error) as error:
        raise EngineError(f"the file's shapes are too large for a dry run ({error})") from error


def _write_skeleton(model: Model, path: Path, row_multiple: int) -> Path:
    """The model's header over empty F32 tensors of two rows, since the choice ignores how many there are."""
    entries = [entry for key, entry in model.metadata.items() if not key.startswith(_UNNEEDED)]
    with path.open("wb") as file:
        file.write(b"GGUF" + struct.pack("<IQQ", 3, len(model.by_name), len(entries)))
        for entry in entries:
            file.writelines(model.chunks(entry.start, entry.end))
        offset = 0
        for tensor in model.by_name.values():
            name = tensor.name.encode()
            row, n_rows = tensor.shape[0] + -tensor.shape[0] % row_multiple, 2 if tensor.n_rows > 1 else 1
            file.write(struct.pack(f"<Q{len(name)}sIQQIQ", len(name), name, 2, row, n_rows, 0, offset))
            offset += 4 * row * n_rows
            offset += -offset % DEFAULT_ALIGNMENT
        file.truncate(file.tell() + DEFAULT_ALIGNMENT + offset)
    return path


def _plan(actual: Path, widened: Path, label_id: int) -> dict[str, Plan]:
    return {
        name: Plan(_dry_run(actual, label_id, name), _dry_run(widened, label_id, name))
        for name in ("standard", "imatrix", "pure")
    }


def _dry_run(path: Path, label_id: int, plan: str) -> dict[str, str]:
    params = llama().llama_model_quantize_default_params()
    params.ftype, params.dry_run, params.pure = label_id, True, plan == "pure"
    no_entries = (ImatrixEntry * 1)()
    if plan == "imatrix":
        require_quantizer_options("an importance matrix")
        params.imatrix = ctypes.addressof(no_entries)
    # A dry run tells its choices only to the log.
    with transcript() as log:
        failed = llama().llama_model_quantize(bytes(path), b"", ctypes.byref(params))
    if failed:
        raise EngineError(quantizer_failure(log).replace(str(path), "the file")[:300])
    return chosen_types(log)
