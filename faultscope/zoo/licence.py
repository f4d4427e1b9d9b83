"""A checkpoint's licence, from its model card."""

from pathlib import Path

import gguf
from huggingface_hub import ModelCard

from faultscope.base.files import read_text
from faultscope.base.progress import log

_KEYS = {
    "license": gguf.Keys.General.LICENSE,
    "license_name": gguf.Keys.General.LICENSE_NAME,
    "license_link": gguf.Keys.General.LICENSE_LINK,
}


def licence_keys(folder: Path) -> dict[str, str]:
    """The GGUF keys that llama.cpp's converter fills from the head of README.md."""
    path = folder / "README.md"
    if not path.is_file():
        return {}
    try:
        card = ModelCard(read_text(path), ignore_metadata_errors=True).data
    # The client lets through the errors of its YAML library.
    except Exception as error:
        log.warning("The licence in %s can't be read: %s", path, " ".join(str(error).split()))
        return {}
    given = {key: card.get(field) for field, key in _KEYS.items()}
    return {
        key: ",".join(map(str, value)) if isinstance(value, list) else str(value)
        for key, value in given.items()
        if value
    }
