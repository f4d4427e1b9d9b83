"""Windows 10 and later. Commands are worded for PowerShell."""

import _winapi
import contextlib
import ctypes
import errno
import glob
import io
import msvcrt
import os
import re
import signal
import stat
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from ctypes import wintypes
from functools import cache
from multiprocessing import connection
from pathlib import Path
from typing import IO, Any

import psutil

assert sys.platform == "win32"

# Closing the console sends SIGBREAK.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGBREAK)
SQLITE_VFS_WITHOUT_LOCKS = "win32-none"
CAN_REMAP = False

_SHARE_ALL = 7
_READ_ATTRIBUTES, _DELETE = 0x80, 0x10000
_NO_BUFFERING, _ALSO_FOLDERS = 0x20000000, 0x02000000
_SET_SPARSE = 0x900C4
_ACCESS_LIST, _TOKEN_USER, _SDDL_REVISION = 4, 1, 1
# An entry of an access list as text: its kind, such as A for allowed, and whom it is for.
_ENTRY = re.compile(r"\((?P<kind>\w+);(?:[^;]*;){4}(?P<user>[\w-]+)\)?")
_EVERYONE = "WD"
_NO_CRASH_DIALOGS = 0x8003
_EXTENDED_LIMITS, _LIMIT_PROCESS_MEMORY = 9, 0x100
_SHARING_VIOLATION = 32
_TICKS_BEFORE_1970 = 116_444_736_000_000_000
_SWAP_PAUSES_S = (0.1, 0.3, 1.0)
_CRASHES = {
    3: "abort()",
    0xC0000005: "an access violation",
    0xC000001D: "an illegal instruction",
    0xC0000094: "a division by zero",
    0xC00000FD: "a stack overflow",
    0xC0000409: "abort()",
}
# The statuses that taskkill, psutil and Stop-Process give.
_KILLS = (1, signal.SIGTERM, 0xFFFFFFFF)

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel.CreateFileW.restype = _kernel.CreateJobObjectW.restype = ctypes.c_ssize_t
_security = ctypes.WinDLL("advapi32", use_last_error=True)
_THIS_PROCESS, _THIS_TOKEN = wintypes.HANDLE(-1), wintypes.HANDLE(-4)


def _require(succeeded: object) -> None:
    if not succeeded:
        code = ctypes.get_last_error()
        raise ctypes.WinError(code, ctypes.FormatError(code).rstrip("."))


def _handle(descriptor: int) -> wintypes.HANDLE:
    return wintypes.HANDLE(msvcrt.get_osfhandle(descriptor))


def _open(path: Path, access: int, flags: int = 0) -> int:
    """A descriptor that, unlike Python's own, keeps nobody from using the file."""
    handle = _kernel.CreateFileW(str(path), access, _SHARE_ALL, None, _winapi.OPEN_EXISTING, flags, None)
    _require(handle != -1)
    return msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT)


# Files


def status_of(file: Path | int) -> tuple[os.stat_result, int]:
    """Python's `st_ctime` is the time of creation here, and a path's status need not match a descriptor's."""
    with contextlib.ExitStack() as opened:
        if isinstance(file, Path):
            file = _open(file, _READ_ATTRIBUTES, _ALSO_FOLDERS)
            opened.callback(os.close, file)
        status = os.fstat(file)
        basic_info = (ctypes.c_int64 * 5)()
        _kernel.GetFileInformationByHandleEx(_handle(file), 0, basic_info, ctypes.sizeof(basic_info))
    # FAT keeps no time of change.
    changed = basic_info[3]
    return status, 100 * (changed - _TICKS_BEFORE_1970) if changed else status.st_mtime_ns


def user_id() -> str:
    """Each user has a folder of temporary files that is closed to the others."""
    return "user"


def others_can_write(temporary_folder: Path) -> bool:
    return False


def create_like(path: Path, original: Path) -> None:
    """Of those whom the folder admits, it keeps whom the original admits too."""
    path.touch(exist_ok=False)
    theirs, ours = _entries(original), _entries(path)
    if theirs is None or ours is None:
        return
    # Whoever is denied may belong to any of the groups that are allowed.
    is_plain = all(entry["kind"] == "A" for entry in (*theirs, *ours))
    admitted = {entry["user"] for entry in theirs} if is_plain else set()
    kept = [entry[0] for entry in ours if admitted & {entry["user"], _EVERYONE}]
    if len(kept) < len(ours):
        _admit_only(path, kept)


def make_private(path: Path) -> None:
    _admit_only(path, [])


@contextlib.contextmanager
def guarded_journal(database: Path) -> Iterator[None]:
    """SQLite's own would take the folder's access list, but it uses an empty one that it finds."""
    journal = database.with_name(f"{database.name}-journal")
    with contextlib.suppress(OSError):
        create_like(journal, database)
    try:
        yield
    finally:
        # Once SQLite has opened it, this fails.
        with contextlib.suppress(OSError):
            if not journal.stat().st_size:
                journal.unlink()


def copy_access(original: Path, draft: Path) -> None:
    if access_list := _access_list(original):
        _require(_security.SetFileSecurityW(str(draft), _ACCESS_LIST, access_list))


def _access_list(path: Path) -> "ctypes.Array[ctypes.c_char] | None":
    found, n_bytes = ctypes.create_string_buffer(1 << 17), wintypes.DWORD()
    has_one = _security.GetFileSecurityW(str(path), _ACCESS_LIST, found, len(found), ctypes.byref(n_bytes))
    return found if has_one else None


def _entries(path: Path) -> list[re.Match[str]] | None:
    """Those of a file's access list, or None where there are no such lists, as on FAT."""
    if not (access_list := _access_list(path)):
        return None
    convert, text = _security.ConvertSecurityDescriptorToStringSecurityDescriptorW, wintypes.LPWSTR()
    _require(convert(access_list, _SDDL_REVISION, _ACCESS_LIST, ctypes.byref(text), None))
    listed = _taken(text)
    return None if "NO_ACCESS_CONTROL" in listed else list(_ENTRY.finditer(listed))


def _admit_only(path: Path, entries: Sequence[str]) -> None:
    """Besides this user, who on a network drive may be known only as the owner. The folder has no say."""
    listed = f"D:P(A;;FA;;;{_own_sid()})(A;;FA;;;OW){''.join(entries)}"
    convert, access_list = _security.ConvertStringSecurityDescriptorToSecurityDescriptorW, wintypes.LPVOID()
    _require(convert(listed, _SDDL_REVISION, ctypes.byref(access_list), None))
    # Some file systems have no lists, and some shares let nobody set them.
    _security.SetFileSecurityW(str(path), _ACCESS_LIST, access_list)
    _kernel.LocalFree(access_list)


@cache
def _own_sid() -> str:
    user, n_bytes, text = (wintypes.LPVOID * 32)(), wintypes.DWORD(), wintypes.LPWSTR()
    _require(
        _security.GetTokenInformation(
            _THIS_TOKEN, _TOKEN_USER, user, ctypes.sizeof(user), ctypes.byref(n_bytes)
        )
    )
    _require(_security.ConvertSidToStringSidW(wintypes.LPVOID(user[0]), ctypes.byref(text)))
    return _taken(text)


def _taken(text: wintypes.LPWSTR) -> str:
    """A string that the system has allocated, which is then freed."""
    value = text.value or ""
    _kernel.LocalFree(text)
    return value


def flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file)


def swap_in(draft: Path, target: Path) -> None:
    """A file can't be replaced while it is read-only, open or mapped. A virus scanner soon lets go of it."""
    with contextlib.ExitStack() as undo:
        if target.is_file() and not os.access(target, os.W_OK):
            target.chmod(stat.S_IWRITE)
            undo.callback(target.chmod, stat.S_IREAD)
        for pause_s in (0, *_SWAP_PAUSES_S):
            time.sleep(pause_s)
            with contextlib.suppress(PermissionError):
                draft.replace(target)
                undo.pop_all()
                return
        # A read-only draft could not be removed.
        draft.chmod(stat.S_IWRITE)
        try:
            os.close(_open(target, _DELETE))
        except OSError as error:
            if error.winerror != _SHARING_VIOLATION:
                raise
        raise OSError(errno.EBUSY, "Another program has it open")


def has_locks(path: Path) -> bool:
    return True


def _worker_folder() -> Path:
    return Path(tempfile.gettempdir(), "faultscope-workers")


@contextlib.contextmanager
def worker_file() -> Iterator[tuple[IO[bytes], str]]:
    """llama.cpp can't open a file that is marked to vanish, so this one has a name and is swept up."""
    _worker_folder().mkdir(exist_ok=True)
    descriptor, path = tempfile.mkstemp(dir=_worker_folder())
    try:
        with os.fdopen(descriptor, "rb+") as file:
            yield file, path
    finally:
        remove_worker_files()


def remove_worker_files() -> None:
    """Those of living workers are open, and so can't be removed."""
    for path in _worker_folder().glob("*"):
        with contextlib.suppress(OSError):
            path.unlink()


def extend_sparsely(file: IO[bytes], n_bytes: int) -> None:
    """Python's `truncate` would write every zero."""
    file.flush()
    handle, n_returned = _handle(file.fileno()), wintypes.DWORD()
    _kernel.DeviceIoControl(handle, _SET_SPARSE, None, 0, None, 0, ctypes.byref(n_returned), None)
    file.seek(n_bytes)
    _require(_kernel.SetEndOfFile(handle))


@contextlib.contextmanager
def stream_path(path: Path) -> Iterator[bytes]:
    """A stream reads a path in an old code page, which may not even have the folder's letters."""
    with contextlib.chdir(path.parent):
        yield os.fsencode(path.name)


def mapped_paths(process: psutil.Process) -> list[str]:
    return [mapping.path for mapping in process.memory_maps()]


# The page cache


def open_uncached(path: Path, byte_offset: int, n_bytes: int) -> int:
    return _open(path, _winapi.GENERIC_READ, _NO_BUFFERING)


def mark_cached_pages(address: int, n_bytes: int, flags_address: int) -> None:
    """Windows won't tell."""


def evict(path: Path, byte_offset: int, n_bytes: int) -> None:
    """Opening a file past the cache drops it from there, unless it is mapped."""
    os.close(open_uncached(path, byte_offset, n_bytes))


def evict_command(path: str) -> str | None:
    return None


def disk_bytes_read() -> int:
    """Windows counts reads from the cache too, and none through a mapping."""
    return 0


# Processes


def start_worker(
    arguments: Sequence[str], pipe: int, log: IO[bytes], env: Mapping[str, str]
) -> "subprocess.Popen[bytes]":
    """A virtual environment's python.exe is only a launcher. Like multiprocessing, start what it would."""
    os.set_handle_inheritable(pipe, True)
    python = getattr(sys, "_base_executable", sys.executable)
    return subprocess.Popen(
        [python, *arguments],
        startupinfo=subprocess.STARTUPINFO(lpAttributeList={"handle_list": [pipe]}),
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        env=env if python == sys.executable else {**env, "__PYVENV_LAUNCHER__": sys.executable},
        creationflags=subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW,
    )


def become_worker(pipe: int) -> "connection.PipeConnection[Any, Any]":
    _kernel.SetErrorMode(_NO_CRASH_DIALOGS)
    os.set_handle_inheritable(pipe, False)
    return connection.PipeConnection(pipe)


def end_if_crashed(error: BaseException | None) -> None:
    """ctypes turns a crash, or an exception of C++, into an OSError, and goes on in a ruined process."""
    while error:
        if isinstance(error, OSError):
            is_system_error = 0 <= (error.winerror or 0) <= 0xFFFF
            if str(error).startswith("exception: ") or not is_system_error:
                print(error, file=sys.stderr, flush=True)
                _kernel.TerminateProcess(_THIS_PROCESS, error.winerror or 0xC0000005)
        error = error.__context__


def describe_exit(status: int) -> str:
    if status in _CRASHES:
        return f"was ended by {_CRASHES[status]}"
    return f"exited with status {status if status < 256 else hex(status)}"


def was_killed(status: int) -> bool:
    return status in _KILLS


@contextlib.contextmanager
def alarm(seconds: float, handler: Callable[..., None]) -> Iterator[None]:
    """SIGINT is the one signal that ends a sleep, and a worker has no other use for it."""
    signal.signal(signal.SIGINT, handler)
    timer = threading.Timer(seconds, signal.raise_signal, [signal.SIGINT])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()


@cache
def _own_job() -> wintypes.HANDLE:
    job = wintypes.HANDLE(_kernel.CreateJobObjectW(None, None))
    _require(job.value and _kernel.AssignProcessToJobObject(job, _THIS_PROCESS))
    return job


_caps: list[int] = []


def _apply_caps() -> None:
    # JOBOBJECT_EXTENDED_LIMIT_INFORMATION, with its LimitFlags and ProcessMemoryLimit.
    limits = struct.pack("<16xI92xQ24x", _LIMIT_PROCESS_MEMORY if _caps else 0, min(_caps, default=0))
    _require(_kernel.SetInformationJobObject(_own_job(), _EXTENDED_LIMITS, limits, len(limits)))


@contextlib.contextmanager
def memory_cap(extra_bytes: int, *, mapped_bytes: int = 0) -> Iterator[None]:
    _caps.append(psutil.Process().memory_info().vms + extra_bytes)
    try:
        _apply_caps()
        yield
    finally:
        _caps.pop()
        _apply_caps()


def free_memory_bytes() -> int:
    return psutil.virtual_memory().available


def obtainable_memory_bytes() -> int:
    """The page file grows as needed, so other programs can all make way."""
    return psutil.virtual_memory().total


def has_memory_files() -> bool:
    return False


def memory_file() -> contextlib.AbstractContextManager[Path | None]:
    return contextlib.nullcontext()


def locked_file(path: Path) -> contextlib.AbstractContextManager[IO[bytes]]:
    raise OSError(errno.ENOTSUP, os.strerror(errno.ENOTSUP))


def remap(address: int, n_bytes: int, path: Path, byte_offset: int, *, shared: bool = False) -> None:
    """Windows replaces only a whole view, which is llama.cpp's."""
    raise OSError(errno.ENOTSUP, os.strerror(errno.ENOTSUP))


def drop_copied_pages(start: int, end: int) -> None:
    """Nothing is remapped, so there are none."""


def allowed_cpus() -> set[int]:
    return set(psutil.Process().cpu_affinity())


def efficiency_cpus() -> set[int]:
    sets, n_bytes = ctypes.create_string_buffer(1 << 16), wintypes.ULONG()
    _kernel.GetSystemCpuSetInformation(sets, len(sets), ctypes.byref(n_bytes), _THIS_PROCESS, 0)
    classes, offset = {}, 0
    while offset < n_bytes.value:
        # SYSTEM_CPU_SET_INFORMATION, with its Size, Group, LogicalProcessorIndex and EfficiencyClass.
        size, group, index, speed_class = struct.unpack_from("<I8xHB3xB", sets, offset)
        classes[64 * group + index] = speed_class
        offset += size
    return {cpu for cpu, speed_class in classes.items() if speed_class < max(classes.values())}


# The terminal and its shell

_FILE_PATTERN = re.compile(r"[^-].*\.(gguf|seal|db)|.*[\\/][^\\/]*\*|\*\.(gguf|seal|db)", re.IGNORECASE)
_PLAIN_WORD = re.compile(r"[\w./\\:=+-]+", re.ASCII)
# PowerShell takes typographic quotes for plain ones.
_SINGLE_QUOTES = "'\u2018\u2019\u201a\u201b"
_ACTIVE_IN_DOUBLE_QUOTES = re.compile('[$`%"\u201c\u201d\u201e]')
_WORD = re.compile(r"""'((?:[^']|'')*)'|"([^"]*)"|(\S+)""")


def prepare_terminal(arguments: Sequence[str]) -> list[str]:
    """A redirected stream would get an old code page and CRLF. No shell expands `*.gguf`.

    Only what looks like files is expanded: a pattern of tensors can't be protected by quotes here.
    """
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and not stream.isatty():
            encoding = None if "PYTHONIOENCODING" in os.environ else "utf-8"
            stream.reconfigure(encoding=encoding, errors="backslashreplace", newline="\n")
    return [path for word in arguments for path in _matches(word) or [word]]


def _matches(word: str) -> list[str]:
    if not _FILE_PATTERN.fullmatch(word) or not re.search("[*?]", word):
        return []
    return sorted(glob.glob(os.path.expanduser(word).replace("[", "[[]")))  # noqa: PTH111, PTH207 (as typed)


def reader_has_left(error: BaseException) -> bool:
    is_of_stream = isinstance(error, OSError) and error.errno == errno.EINVAL and error.filename is None
    return is_of_stream or isinstance(error, BrokenPipeError)


def quote(word: str) -> str:
    """Double quotes where they are safe, since cmd.exe knows those too."""
    if _PLAIN_WORD.fullmatch(word):
        return word
    if not _ACTIVE_IN_DOUBLE_QUOTES.search(word):
        return f'"{word}"'
    return _literal(word)


def _literal(word: str) -> str:
    return "'" + re.sub(f"[{_SINGLE_QUOTES}]", r"\g<0>\g<0>", word) + "'"


def command_line(words: Iterable[str]) -> str:
    return " ".join(map(quote, words))


def command_words(line: str) -> list[str]:
    return [
        re.sub(f"([{_SINGLE_QUOTES}])\\1", r"\1", literal) or quoted or plain
        for literal, quoted, plain in _WORD.findall(line)
    ]


def with_variable(name: str, value: str, line: str) -> str:
    return f"$env:{name} = {_literal(value)}; {line}"


def after_moving(moves: Sequence[tuple[str, str]], line: str) -> str:
    def move(old: str, new: str, on_error: str) -> str:
        return command_line(["Move-Item", "-LiteralPath", old, new, "-ErrorAction", on_error])

    steps = [move(old, new, "Stop") for old, new in moves]
    undo = "; ".join(move(new, old, "Ignore") for old, new in moves)
    return f"try {{ {'; '.join([*steps, line])} }} finally {{ {undo} }}"
