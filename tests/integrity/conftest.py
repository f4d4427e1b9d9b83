import contextlib
import itertools
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import faultscope.integrity.check
from faultscope.layout.container import open_model
from faultscope.layout.quants import type_by_name
from faultscope.llamacpp.codec import encode
from faultscope.llamacpp.loader import Loader
from tests.support.chat import chat_model
from tests.support.ggufs import Raw, gguf_bytes


@pytest.fixture(scope="module", autouse=True)
def loader():
    """All of a module's checks share one worker, where each would start its own."""
    with Loader() as shared, pytest.MonkeyPatch.context() as patch:
        patch.setattr(faultscope.integrity.check, "Loader", lambda: contextlib.nullcontext(shared))
        yield shared


@pytest.fixture
def chat(tmp_path):
    """`chat(keys, ...)` writes a sound chat model, or with arguments one that went wrong."""
    numbers = itertools.count()
    return lambda *given, **options: chat_model(tmp_path / f"chat's {next(numbers)}.gguf", *given, **options)


@pytest.fixture
def follow():
    """Run the last command that a message advises, in a shell, as it is printed."""

    def run(message):
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        command = re.findall(r"`([^`]+)`", message)[-1]
        subprocess.run(command, shell=True, check=True, capture_output=True, env=os.environ | {"PATH": path})

    return run


@pytest.fixture
def one_tensor(tmp_path):
    """`one_tensor(values, "Q4_0")` is a model that holds just those values, quantized by ggml."""

    def write(values, quant, name="blk.0.ffn_up.weight"):
        kind = type_by_name(quant)
        rows = np.atleast_2d(values).astype(np.float32)
        importance = np.ones(rows.shape[1]) if quant.startswith("IQ") else None
        tensor = Raw(name, values.shape[::-1], kind.id, encode(kind, rows, importance).tobytes())
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.gguf"
        path.write_bytes(gguf_bytes({}, [tensor]))
        return open_model(path)

    return write


@pytest.fixture
def saved(tmp_path):
    def save(data, name="damaged.gguf"):
        (tmp_path / name).write_bytes(data)
        return tmp_path / name

    return save
