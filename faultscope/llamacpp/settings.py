"""The choices that llama.cpp is run with."""

from typing import Annotated, Any, TypedDict

import msgspec

from faultscope.base.arguments import Count, check_argument
from faultscope.base.errors import InputError, option
from faultscope.base.files import StrPath
from faultscope.layout.quants import type_by_name
from faultscope.llamacpp.builds import chosen, library_folder

MAX_THREADS = 1 << 10
KV_TYPES = ("f16", "bf16", "f32", "f8_e4m3", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl")

_Threads = Annotated[int, msgspec.Meta(ge=1, le=MAX_THREADS)]
_GpuLayers = Annotated[int, msgspec.Meta(ge=-1, lt=1 << 31, description="a count of layers, or -1 for all")]


class Settings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """How llama.cpp runs. All but `threads` change the logits' last bits."""

    threads: int | None = None
    """None takes every core."""
    gpu_layers: int = 0
    """-1 offloads them all."""
    kv_type: str = "f16"
    flash_attention: bool = False
    repack: bool = True
    lanes: int | None = 1
    """How many faults share a pass. None is 1 on the CPU, and on a GPU follows from the model and probe."""
    llama_cpp: str | None = msgspec.field(default_factory=chosen)
    """The build's folder. A worker that is sent these settings runs that build. None is the default one."""

    def __post_init__(self) -> None:
        check_argument("threads", self.threads, _Threads | None)
        check_argument("gpu_layers", self.gpu_layers, _GpuLayers)
        check_argument("lanes", self.lanes, Count | None)
        msgspec.structs.force_setattr(self, "kv_type", self.kv_type.lower())
        if self.kv_type not in KV_TYPES:
            raise InputError(
                f"{option('kv_type')} must be one of {', '.join(KV_TYPES)}, not {self.kv_type!r}."
            )

    @property
    def value_type(self) -> str:
        """The type of the cache's values, which llama.cpp can quantize only with flash attention."""
        return self.kv_type if self.flash_attention or not _is_quantized(self.kv_type) else "f16"


class EngineOptions(TypedDict, total=False):
    """The settings that every function which runs a model takes as keywords."""

    threads: int | None
    gpu_layers: int | None
    llama_cpp: StrPath | None


class TuningOptions(TypedDict, total=False):
    """The settings that only functions which run faults take."""

    kv_type: str | None
    flash_attention: bool | None
    repack: bool | None
    lanes: int | None


def settings_of(options: EngineOptions, defaults: Settings | None = None) -> Settings:
    """The settings among some keywords, each under its own name. None leaves the default."""
    fields = msgspec.structs.asdict(defaults or Settings())
    given: dict[str, Any] = {
        name: each for name, each in options.items() if name in fields and each is not None
    }
    if _is_quantized(str(given.get("kv_type"))):
        given.setdefault("flash_attention", True)
    if "llama_cpp" in given:
        given["llama_cpp"] = str(library_folder(given["llama_cpp"]))
    return Settings(**fields | given)


def uses_flash_attention(kv_type: str, choice: bool | None) -> bool:
    """Unless the user has chosen, it is on where the cache's type needs it."""
    return _is_quantized(kv_type) if choice is None else choice


def _is_quantized(kv_type: str) -> bool:
    return kv_type.lower() in KV_TYPES and type_by_name(kv_type).quantized
