"""Users' own functions, which run in worker processes so that one that hangs can be stopped."""

import contextlib
import faulthandler
import hashlib
import inspect
import io
import linecache
import pickle
import reprlib
import site
import sys
import traceback
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Annotated, Any, NamedTuple, TypeVar

from msgspec import Meta

from faultscope.base.arguments import check_argument
from faultscope.base.errors import FaultscopeError, FunctionError, InputError, option
from faultscope.base.system import system

T = TypeVar("T")

DEFAULT_TIMEOUT_S = 60.0
MAX_TIMEOUT_S = 1e6

# A function that is stuck in C never sees the alarm. This much later its process is ended.
_GRACE_S = 5.0


class _TimeIsUp(BaseException):
    """No Exception, so that the function can't catch it by accident."""


class _NotSentError(FaultscopeError):
    """This worker has not seen the function yet."""


class _Code(NamedTuple):
    pickled: bytes
    file_name: str
    lines: tuple[str, ...]
    """Of its file or notebook cell, for tracebacks."""


# In a worker: the functions that it has been sent, by their keys.
_received: dict[str, tuple[Callable[..., Any], _Code]] = {}


@dataclass(frozen=True)
class UserFunction:
    """A function packed for another process. Its code is never stored."""

    purpose: str
    """`fault model`, `metric` or `defence`."""
    name: str
    timeout_s: float
    key: str
    code: _Code | None = field(compare=False, repr=False)

    @staticmethod
    def of(purpose: str, function: Callable[..., Any], timeout_s: float, *, name: str = "") -> "UserFunction":
        import cloudpickle

        check_argument("function_timeout_s", timeout_s, Annotated[float, Meta(gt=0, le=MAX_TIMEOUT_S)])
        name = name or name_of(function)
        try:
            with _module_by_value(function):
                pickled = cloudpickle.dumps(function)
        except Exception as error:
            raise InputError(
                f"The {purpose} {name} can't be sent to a worker process: {error}. "
                "Open files, locks and sessions inside the function, not around it."
            ) from error
        file_name = function.__code__.co_filename if isinstance(function, FunctionType | MethodType) else ""
        code = _Code(pickled, file_name, tuple(linecache.getlines(file_name)))
        return UserFunction(purpose, name, timeout_s, uuid.uuid4().hex, code)

    def sent(self, send: Callable[["UserFunction"], T]) -> T:
        """`send` it to a worker, with its code only if that is needed: it may carry large arrays."""
        try:
            return send(replace(self, code=None))
        except _NotSentError:
            return send(self)

    def call(self, *arguments: Any, convert: Callable[[Any], T]) -> T:
        """Use it in a worker. `convert` checks the answer, and raises TypeError to say what it should be."""
        if self.key not in _received and self.code is None:
            raise _NotSentError
        try:
            with _time_limit(self.timeout_s):
                if self.code and self.key not in _received:
                    _received[self.key] = pickle.loads(self.code.pickled), self.code
                answer = _received[self.key][0](*arguments)
        except _TimeIsUp as error:
            advice = f"If it needs longer, raise {option('function_timeout_s')}."
            raise self.failure(f"gave no answer in {self.timeout_s:g} s. {advice}", error) from None
        except (Exception, SystemExit) as error:
            system.end_if_crashed(error)
            raise self.failure(f"raised {type(error).__name__}: {error}", error) from None
        try:
            return convert(answer)
        except TypeError as error:
            raise self.failure(f"returned {_sketch(answer)}. {error}") from None

    def failure(self, what: str, cause: BaseException | None = None) -> FunctionError:
        lines = [f"The {self.purpose} {self.name} {what}"]
        if cause:
            frames = traceback.extract_tb(cause.__traceback__)
            if theirs := [self._with_source(frame) for frame in frames if frame.filename != __file__]:
                lines += ["Traceback (most recent call last):", "".join(traceback.format_list(theirs))]
        return FunctionError("\n".join(lines).rstrip())

    def _with_source(self, frame: traceback.FrameSummary) -> traceback.FrameSummary:
        """A function that came by value has lost its file."""
        if frame.line or self.key not in _received:
            return frame
        code = _received[self.key][1]
        above = code.lines[: frame.lineno]
        start = "lambda" if frame.name == "<lambda>" else f"def {frame.name}("
        if not any(start in line for line in above):
            return frame
        return traceback.FrameSummary(code.file_name, frame.lineno, frame.name, line=above[-1].strip())


def name_of(function: Callable[..., Any]) -> str:
    """Its own name, that of the function in a `functools.partial`, or else its class's."""
    named = getattr(function, "func", function)
    return str(getattr(function, "__name__", getattr(named, "__name__", type(function).__name__)))


def digest_of_functions(functions: Sequence[Callable[..., Any]]) -> str:
    """A SHA-256 of their code, the values that they use, and the user's modules that a worker would import.

    Comments and line numbers don't count. It may change though they haven't, so it proves only sameness.
    """
    import cloudpickle

    met: list[ModuleType | None] = []

    class Placeless(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, CodeType):
                return tuple, ((value.co_code, value.co_consts, value.co_names, value.co_exceptiontable),)
            reduced = super().reducer_override(value)
            if reduced is NotImplemented and isinstance(value, ModuleType | FunctionType | type):
                met.append(inspect.getmodule(value))
            if reduced is not NotImplemented and isinstance(value, type):
                # A class's further arguments hold a number that is new in each process.
                return reduced[0], reduced[1][:3], *reduced[2:]
            return reduced

    digest = hashlib.sha256()
    for function in functions:
        pickled = io.BytesIO()
        with _module_by_value(function):
            Placeless(pickled).dump(function)
        digest.update(pickled.getbuffer())
    for file in sorted(_users_files(met)):
        digest.update(file.read_bytes())
    return digest.hexdigest()


def _users_files(modules: list[ModuleType | None]) -> set[Path]:
    """The files of these modules and of all that they use, but for installed ones and faultscope's."""
    libraries = [*site.getsitepackages(), site.getusersitepackages()]
    installed = [*map(Path, libraries), Path(inspect.__file__).parent, Path(__file__).parent]
    files: set[Path] = set()
    while modules:
        module = modules.pop()
        file = Path(getattr(module, "__file__", None) or "")
        if file not in files and file.is_file() and not any(map(file.is_relative_to, installed)):
            files.add(file)
            modules += map(inspect.getmodule, vars(module).values())
    return files


def _sketch(answer: object) -> str:
    shape = getattr(answer, "shape", None)
    return f"an array of shape {tuple(shape)}" if shape else reprlib.repr(answer)


@contextlib.contextmanager
def _module_by_value(function: Callable[..., Any]) -> Iterator[None]:
    """A worker may lack the function's module, as on a cluster, or find a newer one than was imported."""
    import cloudpickle

    module = sys.modules.get(function.__module__) if isinstance(function, FunctionType | MethodType) else None
    if (
        module is None
        or module.__name__.startswith("faultscope.")
        or module.__name__ in cloudpickle.list_registry_pickle_by_value()
    ):
        yield
        return
    cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        cloudpickle.unregister_pickle_by_value(module)


@contextlib.contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    def interrupt(_signal: int, _frame: FrameType | None) -> None:
        raise _TimeIsUp

    faulthandler.dump_traceback_later(seconds + _GRACE_S, exit=True)
    try:
        with system.alarm(seconds, interrupt):
            yield
    finally:
        faulthandler.cancel_dump_traceback_later()
