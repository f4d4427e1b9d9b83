"""What this machine offers to llama.cpp."""

import ctypes
import os
import re
import sys
from pathlib import Path

import psutil

from faultscope.base.errors import EngineError
from faultscope.llamacpp.bindings import ggml

CPU_DEVICE = 0
_GPU_DEVICES, _ACCELERATOR = (1, 2), 3
_EFFICIENCY_CPUS = Path("/sys/devices/cpu_atom/cpus")


def usable_cores() -> int:
    """Physical performance cores, or fewer where this process is confined to some.

    llama.cpp's threads work in step, so they gain nothing from SMT and wait for any efficiency core.
    """
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
    physical = psutil.cpu_count(logical=False) or len(allowed)
    if sys.platform == "darwin":
        return min(len(allowed), _apple_performance_cores() or physical)
    efficient = _efficiency_cpus()
    if not allowed - efficient:
        return len(allowed)
    # An efficiency core has one thread, so each of those CPUs is a physical core.
    return max(min(len(allowed - efficient), physical - len(efficient)), 1)


def _efficiency_cpus() -> set[int]:
    """Linux lists those of a hybrid Intel processor, as in `16-23,30`."""
    try:
        listed = _EFFICIENCY_CPUS.read_text()
    except OSError:
        return set()
    spans = re.findall(r"(\d+)(?:-(\d+))?", listed)
    return {cpu for first, last in spans for cpu in range(int(first), int(last or first) + 1)}


def _apple_performance_cores() -> int:
    """0 on a Mac whose cores are all alike."""
    count, size = ctypes.c_int32(), ctypes.c_size_t(4)
    name = b"hw.perflevel0.physicalcpu"
    ctypes.CDLL(None).sysctlbyname(name, ctypes.byref(count), ctypes.byref(size), None, ctypes.c_size_t(0))
    return count.value


def _devices(*types: int) -> list[int]:
    devices = (ggml().backend_dev_get(index) for index in range(ggml().backend_dev_count()))
    return [device for device in devices if ggml().backend_dev_type(device) in types]


def gpu_devices() -> list[int]:
    return _devices(*_GPU_DEVICES)


def free_device_bytes(device: int) -> int:
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    ggml().backend_dev_memory(device, free, total)
    return free.value


def accelerators() -> list[int]:
    """Libraries such as BLAS. Unasked, llama.cpp gives them every product on the host that they take."""
    return _devices(_ACCELERATOR)


def install_command(*cmake_options: str) -> str:
    """The command that builds llama.cpp as replay needs it."""
    options = " ".join(["-DGGML_BLAS=OFF", *cmake_options])
    return (
        f'CMAKE_ARGS="{options}" pip install --force-reinstall --no-cache-dir --no-deps '
        "--no-binary llama-cpp-python llama-cpp-python==0.3.38"
    )


def require_gpu() -> None:
    if not gpu_devices():
        raise EngineError(
            "GPU layers were asked for, but this build of llama.cpp finds no GPU. For CUDA, build it with: "
            + install_command("-DGGML_CUDA=ON")
        )


def describe_device(device: int) -> tuple[str, str]:
    """A device's back end and its product name."""
    backend = ggml().backend_reg_name(ggml().backend_dev_backend_reg(device))
    return backend.decode(), ggml().backend_dev_description(device).decode().strip()
