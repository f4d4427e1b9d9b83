"""One copy of a model's repacked weights for all the workers on a machine.

The weights that llama.cpp uses as stored are shared by mapping the file. The others it rearranges, while it
loads them, into buffers of its own. The first worker's buffers are laid over a file in memory, and every
worker then maps that file privately: a fault copies only the pages that it is written to.
"""

import contextlib
import ctypes
import itertools
import mmap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from faultscope.base.errors import EngineError
from faultscope.base.system import system
from faultscope.llamacpp.bindings import ggml
from faultscope.llamacpp.machine import CPU_DEVICE

_Allocate = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)
_Progress = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_float, ctypes.c_void_p)
_ExtraTypes = ctypes.CFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.c_void_p)

_Place = tuple[int, int]
"""Where a buffer starts in its page, and its size. Buffers that agree in both hold the same pages."""


class _Pages(NamedTuple):
    """The whole pages of a buffer, and where the shared file has them."""

    buffer: int
    address: int
    n_bytes: int
    byte_offset: int


class SharedRepacking:
    """A worker's side of a `system.memory_file`. Its first page lists the buffers, once they are filled."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._filled: list[_Place] | None = None
        self._places: list[_Place] = []
        self._pages: list[_Pages] = []
        self._failure: OSError | None = None

    @property
    def buffers(self) -> set[int]:
        return {pages.buffer for pages in self._pages}

    @contextlib.contextmanager
    def loading(self, params: Any) -> Iterator[None]:
        """Load one model within this, with these parameters. It first waits for whoever fills the file."""
        progress = _Progress(self._drop_repacked)
        params.progress_callback = ctypes.cast(progress, ctypes.c_void_p)
        try:
            with contextlib.ExitStack() as turn:
                file = turn.enter_context(system.locked_file(self._path))
                if listing := file.read(mmap.PAGESIZE).rstrip(b"\0"):
                    self._filled = msgspec.json.decode(listing, type=list[_Place])
                    turn.close()
                with _allocations_shown_to(self._allocated):
                    yield
                if self._failure:
                    raise self._failure
                for pages in self._pages:
                    system.remap(pages.address, pages.n_bytes, self._path, pages.byte_offset)
                if self._filled is None:
                    file.seek(0)
                    file.write(msgspec.json.encode(self._places))
        except OSError as error:
            raise unshareable(error) from error

    def _allocated(self, buffer: int, n_bytes: int) -> None:
        base: int = ggml().backend_buffer_get_base(buffer)
        start, end = base + -base % mmap.PAGESIZE, base + n_bytes - (base + n_bytes) % mmap.PAGESIZE
        byte_offset = mmap.PAGESIZE * (1 + sum(size // mmap.PAGESIZE for _, size in self._places))
        self._places.append((base % mmap.PAGESIZE, n_bytes))
        if start >= end or (self._filled is not None and self._filled[: len(self._places)] != self._places):
            return
        self._pages.append(_Pages(buffer, start, end - start, byte_offset))
        if self._filled is None:
            try:
                with self._path.open("r+b") as file:
                    file.truncate(byte_offset + end - start)
                system.remap(start, end - start, self._path, byte_offset, shared=True)
            except OSError as error:
                self._failure = error

    def _drop_repacked(self, _progress: float, _: object) -> bool:
        """After each tensor, a later worker gives back what it has repacked again."""
        if self._filled is not None:
            for pages in self._pages:
                system.drop_copied_pages(pages.address, pages.address + pages.n_bytes)
        return True


def unshareable(error: OSError) -> EngineError:
    return EngineError(f"its weights can't be shared: {error.strerror}. Use one worker.")


@contextlib.contextmanager
def _allocations_shown_to(see: Callable[[int, int], None]) -> Iterator[None]:
    """Call `see` with each new buffer of a repacking type and its size, before anything is written to it."""

    def watched(allocate: Any) -> Any:
        def allocate_and_show(buffer_type: int, n_bytes: int) -> int | None:
            buffer: int | None = allocate(buffer_type, n_bytes)
            if buffer and n_bytes:
                see(buffer, n_bytes)
            return buffer

        return _Allocate(allocate_and_show)

    # A buffer type is a table of functions, of which the second allocates.
    slots = [
        ctypes.c_void_p.from_address(each + ctypes.sizeof(ctypes.c_void_p)) for each in _repacking_types()
    ]
    originals = [slot.value or 0 for slot in slots]
    replacements = [watched(_Allocate(original)) for original in originals]
    try:
        for slot, replacement in zip(slots, replacements, strict=True):
            slot.value = ctypes.cast(replacement, ctypes.c_void_p).value
        yield
    finally:
        for slot, original in zip(slots, originals, strict=True):
            slot.value = original


def _repacking_types() -> list[int]:
    device = ggml().backend_dev_by_type(CPU_DEVICE)
    registry = ggml().backend_dev_backend_reg(device)
    listing = ggml().backend_reg_get_proc_address(registry, b"ggml_backend_dev_get_extra_bufts")
    return list(itertools.takewhile(bool, _ExtraTypes(listing)(device))) if listing else []
