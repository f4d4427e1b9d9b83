"""Linux and macOS."""

import contextlib
import ctypes
import errno
import fcntl
import mmap
import os
import re
import resource
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, Any

import psutil

assert sys.platform != "win32"

_MACOS = sys.platform == "darwin"
_EFFICIENCY_CPUS = Path("/sys/devices/cpu_atom/cpus")
_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
_OWN_FILES = Path("/proc/self/fd")
_MAP_FIXED, _MS_INVALIDATE = 0x10, 2
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
SQLITE_VFS_WITHOUT_LOCKS = "unix-none"
CAN_REMAP = True
"""Whether a part of a mapped file can be replaced where it lies, by `remap`."""


# Files


def status_of(file: Path | int) -> tuple[os.stat_result, int]:
    """A path's or a descriptor's status, and when its bytes or its attributes last changed, in ns."""
    status = os.stat(file)  # noqa: PTH116 (it may be a descriptor)
    return status, status.st_ctime_ns


def user_id() -> str:
    """Tells this user's files from those of others in the folder of temporary files."""
    return str(os.getuid())


def others_can_write(temporary_folder: Path) -> bool:
    status = temporary_folder.lstat()
    return status.st_uid != os.getuid() or bool(status.st_mode & 0o022)


def create_like(path: Path, original: Path) -> None:
    """Make an empty file that is open to this user, and to no others than may use the original."""
    status = original.stat()
    path.touch(status.st_mode & 0o066 | 0o600, exist_ok=False)
    if path.stat().st_gid != status.st_gid and not status.st_mode & 0o004:
        make_private(path)


def make_private(path: Path) -> None:
    """Leave a file to its owner alone, on a file system that has permissions."""
    with contextlib.suppress(OSError):
        path.chmod(path.stat().st_mode & 0o700)


@contextlib.contextmanager
def guarded_journal(database: Path) -> Iterator[None]:
    """Within a transaction, open its journal to no more users than the database. Here SQLite sees to it."""
    yield


def copy_access(original: Path, draft: Path) -> None:
    """Give a draft what decides, besides its mode, who may use the original. May raise PermissionError."""
    ours, theirs = draft.stat(), original.stat()
    if (ours.st_uid, ours.st_gid) != (theirs.st_uid, theirs.st_gid):
        os.chown(draft, theirs.st_uid, theirs.st_gid)


def flush(path: Path) -> None:
    """Wait until a file's bytes are on the disk."""
    with path.open("rb") as file:
        os.fsync(file)
        if sys.platform == "darwin":
            # Its fsync stops at the drive's own cache. A network drive refuses to go further.
            with contextlib.suppress(OSError):
                fcntl.fcntl(file, fcntl.F_FULLFSYNC)


def swap_in(draft: Path, target: Path) -> None:
    """Give a draft a name in one step. Raises OSError with EBUSY if the file of that name is in use."""
    draft.replace(target)


def has_locks(path: Path) -> bool:
    """Some network and cluster file systems are mounted without them."""
    with path.open("rb") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB, 1)
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno not in _NO_LOCKS
    return True


@contextlib.contextmanager
def worker_file() -> Iterator[tuple[IO[bytes], str]]:
    """A temporary file that a killed worker doesn't leave behind, and the path that the worker opens.

    On macOS the path shares the file's position, so rewind the file before the path is opened.
    """
    with tempfile.TemporaryFile() as file:
        yield file, f"/dev/fd/{file.fileno()}"


def remove_worker_files() -> None:
    """Remove those whose workers have died. Here they have no names, so they are gone already."""


def extend_sparsely(file: IO[bytes], n_bytes: int) -> None:
    """Lengthen a file with zeros that take no room."""
    file.truncate(n_bytes)


@contextlib.contextmanager
def stream_path(path: Path) -> Iterator[bytes]:
    """What a worker's C++ stream opens a file by, whatever its folder is called. Its own name is ASCII."""
    yield os.fsencode(path)


def mapped_paths(process: psutil.Process) -> list[str]:
    """The files that a process has mapped. macOS doesn't tell."""
    return [] if _MACOS else [mapping.path for mapping in process.memory_maps()]


# The page cache


def open_uncached(path: Path, byte_offset: int, n_bytes: int) -> int:
    """A descriptor that reads aligned blocks from the disk. Raises EINVAL or ENOTSUP if there is none."""
    if sys.platform == "darwin":
        # F_NOCACHE would still serve the pages that are in the cache, so they have to go.
        evict(path, byte_offset, n_bytes)
        return os.open(path, os.O_RDONLY)
    return os.open(path, os.O_RDONLY | os.O_DIRECT)


def mark_cached_pages(address: int, n_bytes: int, flags_address: int) -> None:
    """Set bit 0 of a byte for each page of a mapping to whether it is cached, if the system will tell."""
    ctypes.CDLL(None).mincore(
        ctypes.c_void_p(address), ctypes.c_size_t(n_bytes), ctypes.c_void_p(flags_address)
    )


def evict(path: Path, byte_offset: int, n_bytes: int) -> None:
    """Ask the system to drop a stretch of a file from its cache."""
    with path.open("rb") as file:
        # The pages of a file that was just written stay until they are on the disk.
        with contextlib.suppress(OSError):
            os.fsync(file)
        if sys.platform == "darwin":
            _invalidate(file, byte_offset, n_bytes)
        else:
            os.posix_fadvise(file.fileno(), byte_offset, n_bytes, os.POSIX_FADV_DONTNEED)


def _invalidate(file: IO[bytes], byte_offset: int, n_bytes: int) -> None:
    try:
        address = _map(None, n_bytes, mmap.PROT_READ, mmap.MAP_SHARED, file, byte_offset)
    except OSError as error:
        raise OSError(errno.ENOTSUP, error.strerror) from error
    pages = ctypes.c_void_p(address), ctypes.c_size_t(n_bytes)
    ctypes.CDLL(None).msync(*pages, _MS_INVALIDATE)
    ctypes.CDLL(None).munmap(*pages)


def _map(
    address: int | None, n_bytes: int, access: int, flags: int, file: IO[bytes], byte_offset: int
) -> int:
    """C's mmap, since Python's neither takes an address nor tells one."""
    call = ctypes.CDLL(None, use_errno=True).mmap
    call.restype = ctypes.c_ssize_t
    call.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
    placed: int = call(address, n_bytes, access, flags, file.fileno(), byte_offset)
    if placed == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return placed


def evict_command(path: str) -> str | None:
    """What a user can type for that."""
    return "sudo purge" if _MACOS else command_line(["dd", f"if={path}", "iflag=nocache", "count=0"])


def disk_bytes_read() -> int:
    """What this process has had to wait for a disk to read, or 0 where the system doesn't count it."""
    with contextlib.suppress(AttributeError, OSError, psutil.Error):
        return psutil.Process().io_counters().read_bytes
    return 0


# Processes


def start_worker(
    arguments: Sequence[str], pipe: int, log: IO[bytes], env: Mapping[str, str]
) -> "subprocess.Popen[bytes]":
    """Start this Python with one end of a pipe. Ctrl-C is for the parent, and doesn't reach it."""
    return subprocess.Popen(
        [sys.executable, *arguments],
        pass_fds=[pipe],
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        env=env,
        process_group=0,
    )


def become_worker(pipe: int) -> "Connection[Any, Any]":
    """Take up that end of the pipe. From now on a crash leaves no dump and asks no questions."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    return Connection(pipe)


def end_if_crashed(error: BaseException) -> None:
    """End a worker if this error stands for a crash in C. Here a crash has ended it already."""


def describe_exit(status: int) -> str:
    return f"was ended by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"


def was_killed(status: int) -> bool:
    """Whether a process was ended from outside, as for lack of memory."""
    return status == -signal.SIGKILL


@contextlib.contextmanager
def alarm(seconds: float, handler: Callable[..., None]) -> Iterator[None]:
    """Call a signal handler in a worker's main thread, if the block lasts that long."""
    signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


@contextlib.contextmanager
def memory_cap(extra_bytes: int, *, mapped_bytes: int = 0) -> Iterator[None]:
    """Within this, the process can grow by only that much, and by files of `mapped_bytes` that it maps.

    It is for code that a damaged or a stranger's file tells how much to allocate.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    # Only macOS counts mapped files as data.
    cap = psutil.Process().memory_info().vms + extra_bytes + (mapped_bytes if _MACOS else 0)
    resource.setrlimit(
        resource.RLIMIT_DATA, (cap if soft == resource.RLIM_INFINITY else min(cap, soft), hard)
    )
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


def free_memory_bytes() -> int:
    """What new processes can take without swapping, and within the limit of a container."""
    limits = [psutil.virtual_memory().available]
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(path.read_text()))
    return min(limits)


def obtainable_memory_bytes() -> int:
    """The most that a new process can take at all. macOS compresses and swaps out whatever is in its way."""
    if _MACOS:
        return psutil.virtual_memory().total
    return free_memory_bytes() + psutil.swap_memory().free


def has_memory_files() -> bool:
    """A sandbox may forbid them, and a program with special rights hides its files even from its workers."""
    if sys.platform == "darwin" or not hasattr(os, "memfd_create"):
        return False
    try:
        os.close(os.memfd_create("faultscope"))
        return _OWN_FILES.stat().st_uid == os.geteuid()
    except OSError:
        return False


@contextlib.contextmanager
def memory_file() -> Iterator[Path | None]:
    """An empty file that takes no room on a disk and ends with its users, by a path that workers can open."""
    if sys.platform == "darwin" or not has_memory_files():
        yield None
        return
    with os.fdopen(os.memfd_create("faultscope"), "r+b") as file:
        yield _OWN_FILES.resolve() / str(file.fileno())


@contextlib.contextmanager
def locked_file(path: Path) -> Iterator[IO[bytes]]:
    """Open a `memory_file` once no other process has it open in this way."""
    with path.open("r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield file


def remap(address: int, n_bytes: int, path: Path, byte_offset: int, *, shared: bool = False) -> None:
    """Lay a file's bytes over memory. Unless `shared`, a write copies its page and spares the file."""
    lead = address % mmap.PAGESIZE
    flags = (mmap.MAP_SHARED if shared else mmap.MAP_PRIVATE) | _MAP_FIXED
    with path.open("r+b" if shared else "rb") as file:
        _map(
            address - lead, n_bytes + lead, mmap.PROT_READ | mmap.PROT_WRITE, flags, file, byte_offset - lead
        )


def drop_copied_pages(start: int, end: int) -> None:
    """Give back the copies of the whole pages between two addresses, which hold the file's bytes again."""
    start, end = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
    if start < end:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)


def allowed_cpus() -> set[int]:
    """The logical processors that this process may run on."""
    if sys.platform == "darwin":
        return set(range(os.cpu_count() or 1))
    return os.sched_getaffinity(0)


def efficiency_cpus() -> set[int]:
    """The slow ones of a processor that has two kinds of core."""
    if _MACOS:
        count, size = ctypes.c_int32(), ctypes.c_size_t(4)
        name = b"hw.perflevel0.logicalcpu"
        ctypes.CDLL(None).sysctlbyname(name, ctypes.byref(count), ctypes.byref(size), None, ctypes.c_size_t())
        # Only their number matters, since a process can't be confined there.
        return set(range(count.value, os.cpu_count() or 1)) if count.value else set()
    try:
        listed = _EFFICIENCY_CPUS.read_text()
    except OSError:
        return set()
    # As in `16-23,30`.
    spans = re.findall(r"(\d+)(?:-(\d+))?", listed)
    return {cpu for first, last in spans for cpu in range(int(first), int(last or first) + 1)}


# The terminal and its shell


def prepare_terminal(arguments: Sequence[str]) -> list[str]:
    """Make up for what the shell and the terminal leave undone, and return the program's arguments."""
    return list(arguments)


def reader_has_left(error: BaseException) -> bool:
    """Whether writing to a pipe failed because its reader has closed it."""
    return isinstance(error, BrokenPipeError)


def quote(word: str) -> str:
    """A word as the user's shell must be given it."""
    return shlex.quote(word)


def command_line(words: Iterable[str]) -> str:
    return shlex.join(words)


def command_words(line: str) -> list[str]:
    """The inverse of `command_line`."""
    return shlex.split(line)


def with_variable(name: str, value: str, line: str) -> str:
    """A command line that runs with an environment variable."""
    return f"{name}={quote(value)} {line}"


def after_moving(moves: Sequence[tuple[str, str]], line: str) -> str:
    """A command line that first moves files, and moves them back to names still free if it fails."""
    steps = [command_line(["mv", old, new]) for old, new in moves]
    undo = "; ".join(command_line(["mv", "-n", new, old]) for old, new in moves)
    return f"{' && '.join([*steps, line])} || ({undo}; false)"
