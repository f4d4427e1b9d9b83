"""What this machine offers to llama.cpp."""

import os

import psutil

from faultscope.errors import EngineError
from faultscope.llamacpp.bindings import ggml

CPU_DEVICE = 0
_GPU_DEVICES = (1, 2)


def usable_cores() -> int:
    """Physical cores, or fewer where this process is confined to some. llama.cpp gains nothing from SMT."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


def gpu_devices() -> list[int]:
    devices = (ggml().backend_dev_get(index) for index in range(ggml().backend_dev_count()))
    return [device for device in devices if ggml().backend_dev_type(device) in _GPU_DEVICES]


def require_gpu() -> None:
    if not gpu_devices():
        raise EngineError(
            "GPU layers were asked for, but this build of llama.cpp finds no GPU. For CUDA, build it with: "
            'CMAKE_ARGS="-DGGML_CUDA=ON" pip install --force-reinstall --no-cache-dir --no-deps '
            "llama-cpp-python==0.3.38"
        )


def describe_device(device: int) -> tuple[str, str]:
    """A device's back end and its product name."""
    backend = ggml().backend_reg_name(ggml().backend_dev_backend_reg(device))
    return backend.decode(), ggml().backend_dev_description(device).decode().strip()
