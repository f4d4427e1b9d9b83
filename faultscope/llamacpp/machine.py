"""What this machine offers to llama.cpp."""

import ctypes

import psutil

from faultscope.base.errors import EngineError, option
from faultscope.base.system import system
from faultscope.llamacpp.bindings import ggml, loaded_build
from faultscope.llamacpp.builds import install_command

CPU_DEVICE = 0
_GPU, _INTEGRATED_GPU, _ACCELERATOR = 1, 2, 3
_METAL = ("Metal", "MTL")


def usable_cores() -> int:
    """Physical performance cores, or fewer where this process is confined to some.

    llama.cpp's threads work in step, so they gain nothing from SMT and wait for any efficiency core.
    """
    allowed, efficient = system.allowed_cpus(), system.efficiency_cpus()
    physical = psutil.cpu_count(logical=False) or len(allowed)
    if not allowed - efficient:
        return len(allowed)
    # An efficiency core has one thread, so each of those CPUs is a physical core.
    return max(min(len(allowed - efficient), physical - len(efficient)), 1)


def _devices(*types: int) -> list[int]:
    devices = (ggml().backend_dev_get(index) for index in range(ggml().backend_dev_count()))
    return [device for device in devices if ggml().backend_dev_type(device) in types]


def gpu_devices() -> list[int]:
    return _devices(_GPU, _INTEGRATED_GPU)


def free_device_bytes(device: int) -> int:
    """A GPU's free memory. One that shares the host's, as Apple's do, also counts what others hold."""
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    ggml().backend_dev_memory(device, free, total)
    if ggml().backend_dev_type(device) == _INTEGRATED_GPU or describe_device(device)[0] in _METAL:
        return min(free.value, psutil.virtual_memory().available)
    return free.value


def accelerators() -> list[int]:
    """Libraries such as BLAS. Unasked, llama.cpp gives them every product on the host that they take."""
    return _devices(_ACCELERATOR)


def drop_accelerators() -> list[str]:
    """Leave all products on the host to ggml's own kernels, for good. Returns the names of what went."""
    names = []
    while devices := accelerators():
        names.append(describe_device(devices[0])[0])
        ggml().backend_unload(ggml().backend_dev_backend_reg(devices[0]))
    return names


def require_gpu() -> None:
    if not gpu_devices():
        raise EngineError(
            f"GPU layers were asked for, but this build of llama.cpp ({loaded_build().build}) finds no GPU. "
            f"Name one that does with {option('llama_cpp')}, or for CUDA compile one: "
            + install_command("-DGGML_CUDA=ON")
        )


def describe_device(device: int) -> tuple[str, str]:
    """A device's back end and its product name."""
    backend = ggml().backend_reg_name(ggml().backend_dev_backend_reg(device))
    return backend.decode(), ggml().backend_dev_description(device).decode().strip()
