"""Which build of llama.cpp runs: finding it, naming it, and having it proved before its results count."""

import contextlib
import hashlib
import importlib.metadata
import importlib.util
import os
import platform
import re
import shutil
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import cache, wraps
from pathlib import Path
from typing import ParamSpec, TypeVar, cast

import msgspec

from faultscope.base.errors import BuildError, OutputError, option
from faultscope.base.files import StrPath, atomic_output, cache_dir, expanded
from faultscope.base.system import system

P = ParamSpec("P")
T = TypeVar("T")

VARIABLE = "FAULTSCOPE_LLAMA_CPP"
PACKAGE = "llama-cpp-python"
OLDEST = "b8224"

_LIBRARY_NAMES = ("lib{}.so", "lib{}.dylib", "{}.dll", "lib{}.dll", "lib{}.so.[0-9]*", "lib{}.[0-9]*.dylib")
_LIBRARY_FOLDERS = (
    *("", "lib", "lib64", "bin", "bin/Release", "Library/bin", "../lib", "../lib64"),
    *("build/bin", "build/bin/Release", "llama-b[0-9]*", "lib/*-linux-gnu", "lib/*-linux-gnu/llama"),
)
_PROGRAMS = ("llama-server", "llama-cli", "llama-perplexity")
_PROOF_VERSION = 2
_PROOF_TIMEOUT_S = 600
_PROVE = "import sys; sys.path[:] = sys.argv[2:]; from faultscope.llamacpp.proof import main; main()"

_choice: ContextVar[str | None] = ContextVar("llama_cpp", default=None)
_proving = threading.Lock()


class Build(msgspec.Struct, frozen=True, kw_only=True):
    """A build of llama.cpp that has passed its proof. It names no folder, so it can be published."""

    build: str
    """Such as `b9222` or `llama-cpp-python 0.3.38`, or its commit if it tells no number."""
    ggml: str
    """ggml's version and commit."""
    sha256: str
    """Of its libraries, which tells two compilations of one source apart."""
    lacks: tuple[str, ...] = ()
    """What it can't do: `quantizer_options`, `draft_layers`, and the tensor types that came after it."""

    @property
    def is_packaged(self) -> bool:
        """Whether it is llama-cpp-python's."""
        return self.build.startswith(PACKAGE)

    def as_versions(self) -> dict[str, str]:
        """What a stored run or a cached file is tied to. llama-cpp-python is compiled on each machine."""
        if self.is_packaged:
            return {PACKAGE: self.build.split()[-1]}
        return {"llama.cpp": f"{self.build} ({self.sha256[:12]})"}

    def __str__(self) -> str:
        return " ".join(*self.as_versions().items())


@contextlib.contextmanager
def using(llama_cpp: StrPath | None) -> Iterator[None]:
    """Within this, settings and workers that name no build take this one. None changes nothing."""
    token = _choice.set(_choice.get() if llama_cpp is None else str(library_folder(llama_cpp)))
    try:
        yield
    finally:
        _choice.reset(token)


def on_build(function: Callable[P, T]) -> Callable[P, T]:
    """Run a public function on the build that its keyword `llama_cpp` names, and name that in its result."""

    @wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> T:
        with using(cast("StrPath | None", keywords.get("llama_cpp"))):
            if chosen() or os.environ.get(VARIABLE):
                # A build that can't be driven stops the work before it starts.
                proved()
            result = function(*arguments, **keywords)
            if isinstance(result, msgspec.Struct) and getattr(result, "llama_cpp", ...) is None:
                # Work that needed no llama.cpp stands without one.
                with contextlib.suppress(BuildError):
                    return msgspec.structs.replace(result, llama_cpp=proved())
            return result

    return call


def chosen() -> str | None:
    """The build that `using` has put in force."""
    return _choice.get()


def library_folder(llama_cpp: StrPath | None = None) -> Path:
    """Where a build's libraries lie. Unnamed, it is the variable's, llama-cpp-python's, or that on PATH."""
    if llama_cpp is not None:
        return named_folder(llama_cpp, option("llama_cpp"))
    if in_force := chosen():
        return Path(in_force)
    if named := os.environ.get(VARIABLE):
        return named_folder(named, VARIABLE)
    if named := os.environ.get("LLAMA_CPP_LIB_PATH"):
        return named_folder(named, "LLAMA_CPP_LIB_PATH")
    on_path = (
        _folder_in(Path(program).resolve().parent) for program in map(shutil.which, _PROGRAMS) if program
    )
    if folder := packaged_folder() or next(filter(None, on_path), None):
        return folder
    raise BuildError(
        f"No llama.cpp was found: {PACKAGE} holds no library, and no llama-server with shared libraries is "
        f"on PATH. Name a build with {option('llama_cpp')} or {VARIABLE}, or compile one: {install_command()}"
    )


def packaged_folder() -> Path | None:
    """llama-cpp-python's libraries, unless it was installed without compiling."""
    spec = importlib.util.find_spec("llama_cpp")
    folder = Path(spec.origin).parent / "lib" if spec and spec.origin else None
    return folder.resolve() if folder and library_in(folder, "llama") else None


def install_command(cmake_options: str = "") -> str:
    """The command that compiles llama-cpp-python again."""
    flags = f"--force-reinstall --no-cache-dir --no-deps --no-binary {PACKAGE}"
    install = f'pip install {flags} "{PACKAGE}<=0.3.38"'
    return system.with_variable("CMAKE_ARGS", f"-DLLAVA_BUILD=OFF {cmake_options}".strip(), install)


def library_in(folder: Path, name: str) -> Path | None:
    """A shared library's file, by Linux's, macOS's or Windows' name for it."""
    paths = (path for pattern in _LIBRARY_NAMES for path in sorted(folder.glob(pattern.format(name))))
    return next(filter(Path.is_file, paths), None)


def backend_folders(folder: Path) -> list[Path]:
    """Where back ends that are loaded at run time may lie, if they are not in the place compiled in."""
    places = (folder, folder / "ggml", folder.parent / "bin", folder.parent / "libexec")
    return [place for place in places if any(place.glob("*ggml-cpu*"))]


def header_text(folder: Path) -> str:
    """The llama.h of an install prefix, or of the source that a build folder lies in, or nothing."""
    for parent in folder.parents[:3]:
        with contextlib.suppress(OSError):
            return (parent / "include" / "llama.h").read_text("utf-8", errors="replace")
    return ""


def named_folder(named: StrPath, source: str) -> Path:
    path = expanded(named)
    if not os.fspath(named) or not os.path.exists(path):  # noqa: PTH110 (Path.exists raises for a long name)
        raise BuildError(f"{source} names {os.fspath(named)!r}, which does not exist.")
    if folder := _folder_in(path.resolve().parent if path.is_file() else path):
        return folder
    raise BuildError(
        f"{source} names {path}, which holds no shared llama library. Name an install "
        "prefix, a build folder or an unpacked release. A static build must be made again with "
        "-DBUILD_SHARED_LIBS=ON."
    )


def _folder_in(root: Path) -> Path | None:
    for place in _LIBRARY_FOLDERS:
        if place.startswith("..") and root.name != "bin":
            continue
        for folder in sorted(root.glob(place)) if place else [root]:
            if library := library_in(folder, "llama"):
                # Homebrew's prefix holds links into the folder of one version.
                return library.resolve().parent
    return None


def proved(llama_cpp: StrPath | None = None) -> Build:
    """Describe a build, or raise BuildError if it can't be driven. The proof is run once for its files."""
    folder = library_folder(llama_cpp)
    stamps = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in _libraries(folder)]
    with _proving:
        return _proved(folder, f"{_PROOF_VERSION} {platform.node()} {_name(folder)} {stamps}")


@cache
def _proved(folder: Path, key: str) -> Build:
    path = cache_dir() / "builds" / f"{hashlib.sha256(os.fsencode(key)).hexdigest()}.json"
    with contextlib.suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(path.read_bytes(), type=Build)
    ggml, lacks = _run_proof(folder)
    digest = hashlib.sha256()
    for library in _libraries(folder):
        with library.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    name = _name(folder) or f"commit {ggml.split()[-1]}"
    build = Build(build=name, ggml=ggml, sha256=digest.hexdigest(), lacks=lacks)
    with contextlib.suppress(OutputError), atomic_output(path, force=True) as draft:
        draft.write_bytes(msgspec.json.encode(build))
    return build


def _run_proof(folder: Path) -> tuple[str, tuple[str, ...]]:
    """Prove a build in a process of its own, since one that we misread may crash."""
    try:
        ran = subprocess.run(
            [sys.executable, "-c", _PROVE, folder, *sys.path],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_PROOF_TIMEOUT_S,
            env={**os.environ, "GGML_NO_BACKTRACE": "1"},
        )
    except subprocess.TimeoutExpired:
        raise undrivable(folder, "it hung on a tiny test model") from None
    # A back end may print before the verdict does.
    verdict = ran.stdout.strip().rpartition(b"\n")[2]
    with contextlib.suppress(msgspec.DecodeError):
        found = msgspec.json.decode(verdict, type=str | tuple[str, tuple[str, ...]])
        if isinstance(found, str):
            raise BuildError(found)
        return found
    last_line = ran.stderr.decode(errors="replace").strip().rpartition("\n")[2][-300:]
    raise undrivable(folder, f"it crashed on a tiny test model ({last_line or f'status {ran.returncode}'})")


def undrivable(folder: Path, reason: str) -> BuildError:
    return BuildError(
        f"faultscope can't drive the llama.cpp in {folder}: {reason}. This says nothing about your model. "
        f"Use a build from {OLDEST} to that of {PACKAGE} 0.3.38."
    )


def _libraries(folder: Path) -> list[Path]:
    """The files that decide what a build computes."""
    found = [path for place in (folder, *backend_folders(folder)) for path in place.glob("*ggml*")]
    libraries = [path for path in found if re.search(r"\.(so|dylib|dll)(\.|$)", path.name)]
    files = {path.resolve() for path in (library_in(folder, "llama"), *libraries) if path and path.is_file()}
    return sorted(files, key=lambda path: path.name)


def _name(folder: Path) -> str | None:
    """A build's number, from its package or a file's name. No library tells, and conda's files say 0.0.1."""
    if folder == packaged_folder():
        return f"{PACKAGE} {importlib.metadata.version(PACKAGE)}"
    names = [path.name for parent in folder.parents[:2] for path in parent.glob("conda-meta/llama.cpp-*")]
    names += [path.name for path in sorted(folder.glob("libllama.*"))]
    names.append("/".join(folder.parts[-3:]))
    numbers = (re.search(r"(?:llama\.cpp[-/]b?|llama-b|\.0\.0\.)(\d{4,6})\b", name) for name in names)
    return next((f"b{number[1]}" for number in numbers if number), None)
