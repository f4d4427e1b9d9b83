"""Files on Hugging Face, downloaded into its own cache."""

from collections.abc import Sequence
from pathlib import Path


def download_snapshot(repo: str, revision: str, patterns: Sequence[str]) -> Path:
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(repo, revision=revision, allow_patterns=list(patterns)))
