"""Which sides a model could be compared with on this machine."""

import importlib.util
import re

from faultscope.base.errors import EngineError, InputError, option
from faultscope.base.system import system
from faultscope.layout.container import Model
from faultscope.llamacpp.machine import describe_device, gpu_devices
from faultscope.llamacpp.process import run_isolated

_INSTALL = 'In faultscope\'s folder, run: pip install ".[verify]"'
_SOURCE_KEYS = ("general.source.repo_url", "general.source.url", "general.source.huggingface.repository")
_REPOSITORY = re.compile(r"(?:https://huggingface\.co/)?([\w.-]+/[\w.-]+)/?", re.ASCII)


def _missing_packages() -> list[str]:
    return [name for name in ("torch", "transformers") if not importlib.util.find_spec(name)]


def require_extra() -> None:
    if missing := _missing_packages():
        packages = " and ".join(missing)
        raise InputError(f"{option('checkpoint')} needs the extra [verify], for {packages}. {_INSTALL}")


def no_side(model: Model) -> InputError:
    """The refusal of a call that names no side, with a command for each that could be named."""

    def command(*words: str) -> str:
        return "    " + system.command_line(["faultscope", "verify", model.name, *words])

    extra = f" It needs the optional extra. {_INSTALL}" if _missing_packages() else ""
    notes = [
        f"  Is it the file? Compare it with the checkpoint that it was converted from.{extra}",
        command("--checkpoint", _claimed_source(model) or "DIR"),
        "  Is it the runtime? Compare with a second build of llama.cpp, or with a running server.",
        command("--runtime", "DIR"),
        command("--server", "URL"),
    ]
    if gpu := _gpu():
        notes += [f"  Is it the hardware? Compare {gpu} with the CPU.", command("--gpu-layers", "-1")]
    else:
        notes.append("  --gpu-layers can't be used, since this build of llama.cpp finds no GPU.")
    refusal = InputError(f"Name a side to compare {model.name} with.")
    for note in notes:
        refusal.add_note(note)
    return refusal


def _claimed_source(model: Model) -> str | None:
    matches = (_REPOSITORY.fullmatch(str(model.get(key))) for key in _SOURCE_KEYS)
    return next((f"hf:{match[1]}" for match in matches if match), None)


def _gpu() -> str | None:
    try:
        return run_isolated(_first_gpu)
    except EngineError:
        return None


def _first_gpu() -> str | None:
    return next((describe_device(device)[1] for device in gpu_devices()), None)
