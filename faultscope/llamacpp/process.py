"""A supervised process for llama.cpp, which can abort or hang and can't be stopped from inside.

It is a plain subprocess rather than a pool: it never imports the caller's main script, may be started from
a daemonic process such as a Dask worker, keeps what ggml prints, and never outlives its parent.
"""

import contextlib
import copy
import io
import os
import pickle
import queue
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from multiprocessing import Pipe
from pathlib import Path
from typing import Any, TypeVar

from faultscope.base.errors import EngineError, FaultscopeError
from faultscope.base.system import system
from faultscope.layout.sources import LocalFile
from faultscope.llamacpp.bindings import adopt
from faultscope.llamacpp.builds import VARIABLE, chosen, library_folder, proved
from faultscope.llamacpp.settings import Settings

T = TypeVar("T")

_START = "import sys; sys.path[:] = sys.argv[2:]; from faultscope.llamacpp.process import serve; serve()"
_QUIET = {
    # ggml would attach a debugger on every abort, and BLAS's threads would compete with ggml's.
    "GGML_NO_BACKTRACE": "1",
    "OPENBLAS_NUM_THREADS": "1",
}
# ggml's threads meet after every operation. By default one that is early spins for milliseconds, on the
# core that the late one needs whenever another program is running.
_SHORT_SPINS = {"GOMP_SPINCOUNT": "200"}


class WorkerDiedError(EngineError):
    def __init__(self, reason: str, timed_out: bool = False, killed: bool = False) -> None:
        super().__init__(reason)
        self.timed_out = timed_out
        self.killed = killed
        """Whether it was ended from outside, as for lack of memory."""


class _Request(pickle.Pickler):
    """A call as bytes, and the files and the build that its arguments hold at any depth."""

    def __init__(self, call: object) -> None:
        self.data = io.BytesIO()
        self.files: list[LocalFile] = []
        self.llama_cpp: str | None = None
        super().__init__(self.data, protocol=5)
        self.dump(call)

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, LocalFile):
            self.files.append(value)
        elif isinstance(value, Settings):
            self.llama_cpp = value.llama_cpp or self.llama_cpp
        elif is_dataclass(type(value)):
            # Another thread may fill a cached property of the original, and pickle would stop at that.
            return copy.copy(value).__reduce_ex__(5)
        return NotImplemented


class Worker(contextlib.AbstractContextManager["Worker"]):
    """Runs module-level functions, one at a time. Their modules' state lasts until the worker dies.

    llama.cpp reads files by their paths. So an answer, an error or a death counts only if the files that the
    worker was last sent are still the versions that were opened; otherwise the call raises ChangedError.

    It runs the build that the `Settings` in a call name, or else `llama_cpp`, and proves that build first.
    Only a comparison with a proved build may turn `proves` off. Unless `gives_way` is off or the user has
    chosen how OpenMP's threads wait, those that wait soon give up their cores.
    """

    def __init__(
        self,
        *,
        env: Mapping[str, str] | None = None,
        llama_cpp: str | None = None,
        proves: bool = True,
        gives_way: bool = True,
    ) -> None:
        self._proves = proves
        self._llama_cpp, self._has_build = llama_cpp or chosen(), False
        self._files: list[LocalFile] = []
        self._connection, theirs = Pipe()
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 (closed in close())
        spins = _SHORT_SPINS if gives_way and "OMP_WAIT_POLICY" not in os.environ else {}
        self._process = system.start_worker(
            ["-c", _START, str(theirs.fileno()), *sys.path],
            theirs.fileno(),
            self._log,
            {**spins, **os.environ, **_QUIET, **(env or {})},
        )
        theirs.close()

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def call(self, function: Callable[..., T], *arguments: Any, timeout_s: float | None = None) -> T:
        """Raises what the function raised, or WorkerDiedError, after which the worker is of no more use."""
        request = _Request((function, arguments))
        if not self._has_build or request.llama_cpp not in (None, self._llama_cpp):
            self._take_build(request.llama_cpp or self._llama_cpp)
        result: T = self._send(request, timeout_s)
        return result

    def _take_build(self, llama_cpp: str | None) -> None:
        folder = library_folder(llama_cpp)
        if self._proves:
            proved(folder)
        self._send(_Request((_run_on, (folder,))), None)
        self._llama_cpp, self._has_build = llama_cpp, True

    def _send(self, request: _Request, timeout_s: float | None) -> Any:
        self._files = request.files or self._files
        try:
            self._log.seek(0)
            self._log.truncate()
            self._connection.send_bytes(request.data.getvalue())
            if not self._connection.poll(timeout_s):
                self.kill()
                raise WorkerDiedError(f"llama.cpp gave no answer in {timeout_s:.0f} s", timed_out=True)
            succeeded, answer = self._connection.recv()
        except (EOFError, OSError):
            raise WorkerDiedError(
                self._last_words(), killed=system.was_killed(self._process.wait())
            ) from None
        except BaseException:
            # After Ctrl-C its answer would stay in the pipe, and pass for that of the next call.
            self.kill()
            raise
        finally:
            for file in self._files:
                file.require_unchanged()
        if not succeeded:
            raise answer
        return answer

    def _last_words(self) -> str:
        how = system.describe_exit(self._process.wait())
        self._log.seek(max(self._log.seek(0, os.SEEK_END) - 600, 0))
        printed = " ".join(self._log.read().decode(errors="replace").split())
        return f"llama.cpp's process {how}" + (f": {printed}" if printed else "")

    def kill(self) -> None:
        """Safe from any thread. A call in progress raises WorkerDiedError."""
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        self.kill()
        self._connection.close()
        self._log.close()
        system.remove_worker_files()

    def __exit__(self, *_: object) -> None:
        self.close()


def run_isolated(function: Callable[..., T], *arguments: Any, timeout_s: float | None = None) -> T:
    """Call a module-level function in a worker of its own."""
    with Worker() as worker:
        return worker.call(function, *arguments, timeout_s=timeout_s)


def _run_on(folder: Path) -> None:
    """In a worker. Any workers of its own take the same build."""
    adopt(folder)
    os.environ[VARIABLE] = str(folder)


def serve() -> None:
    connection = system.become_worker(int(sys.argv[1]))
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def listen() -> None:
        # The parent's end closes however the parent ends, and this thread sees it even during a hang.
        with contextlib.suppress(EOFError, OSError):
            while True:
                requests.put(connection.recv_bytes())
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    while True:
        try:
            function, arguments = pickle.loads(requests.get())
            connection.send((True, function(*arguments)))
        except Exception as error:
            system.end_if_crashed(error)
            connection.send((False, _for_the_parent(error)))


def _for_the_parent(error: Exception) -> Exception:
    if isinstance(error, FaultscopeError):
        return error
    if isinstance(error, MemoryError):
        return EngineError("The worker ran out of memory. Use fewer tokens or windows.")
    return RuntimeError(f"A worker failed:\n{traceback.format_exc()}")
