"""A limit on a worker's memory, for code that a damaged or a stranger's file tells how much to allocate."""

import contextlib
import resource
from collections.abc import Iterator

import psutil


@contextlib.contextmanager
def memory_cap(extra_bytes: int) -> Iterator[None]:
    """Within this, the process can grow by only that much. macOS doesn't enforce it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    cap = psutil.Process().memory_info().vms + extra_bytes
    resource.setrlimit(
        resource.RLIMIT_DATA, (cap if soft == resource.RLIM_INFINITY else min(cap, soft), hard)
    )
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))
