"""A checkpoint's files: where they are, and which tensors they hold."""

from pathlib import Path

from faultscope.base.errors import InputError, SourceError, option
from faultscope.base.files import StrPath, expanded
from faultscope.layout.sources.hub import download_snapshot, is_hub_name, parse_repository
from faultscope.zoo.weights import STORED_AS, StoredTensor, stored_tensors

# No pattern matches code.
_FILES = (
    *("config.json", "generation_config.json", "model*.safetensors", "model.safetensors.index.json"),
    *("tokenizer*.json", "tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json"),
    *("special_tokens_map.json", "chat_template.jinja", "chat_template.json"),
    "additional_chat_templates/*.jinja",
)


def checkpoint_folder(checkpoint: StrPath) -> Path:
    """The folder itself, or a repository's, downloaded if need be."""
    if isinstance(checkpoint, str) and is_hub_name(checkpoint):
        name = parse_repository(checkpoint)
        folder = download_snapshot(name.repo, name.revision or "main", _FILES, "config.json")
    else:
        folder = expanded(checkpoint)
    if folder.suffix == ".gguf" and folder.is_file():
        raise InputError(f"{checkpoint} is a GGUF, and no checkpoint. `faultscope diff` compares two GGUFs.")
    if not (folder / "config.json").is_file():
        lack = "has no config.json" if folder.is_dir() else "is no folder"
        raise SourceError(
            f"{checkpoint} {lack}. {option('checkpoint')} takes the folder that holds a model's config.json "
            "and safetensors, or hf:owner/repo."
        )
    return folder


def source_tensors(folder: Path) -> dict[str, StoredTensor]:
    """The tensors of floats. Others, such as a stored attention mask, are no weights."""
    stored = stored_tensors(folder)
    for tensor in stored:
        if tensor.dtype not in STORED_AS and tensor.name.endswith("weight"):
            raise InputError(
                f"{tensor.path}: {tensor.name} is {tensor.dtype}, so the checkpoint is itself quantized. "
                "Give the one in F32, F16 or BF16 that it was made from."
            )
    return {
        tensor.name: tensor
        for tensor in stored
        if tensor.dtype in STORED_AS and tensor.shape and all(tensor.shape)
    }
