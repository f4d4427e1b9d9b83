"""What the layout of Hugging Face's cache says about a file, without importing its client.

models--OWNER--REPO/snapshots/COMMIT/FILE    a link to
models--OWNER--REPO/blobs/SHA256             which is the file, or a link to
blobs/XX/XET_HASH                            which repositories share. Its name is no SHA-256.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from faultscope.base.errors import InputError
from faultscope.base.files import read_text
from faultscope.base.system import system

_REPO = "models--"
_HASH = re.compile(r"[0-9a-f]{64}")
_NOTE_DELAY_S = 60


@dataclass(frozen=True)
class SnapshotFile:
    cache: Path
    repo: str
    commit: str
    file: PurePosixPath

    @staticmethod
    def at(path: Path) -> "SnapshotFile | None":
        for snapshot in path.parents:
            repo = snapshot.parent.parent
            if snapshot.parent.name == "snapshots" and repo.name.startswith(_REPO):
                name = repo.name.removeprefix(_REPO).replace("--", "/")
                return SnapshotFile(
                    repo.parent, name, snapshot.name, PurePosixPath(path.relative_to(snapshot))
                )
        return None

    def refetch_command(self, file_names: Sequence[str]) -> str:
        """The command that downloads a cached file anew.

        Unforced, the client would hand back the same bytes.
        """
        files = [str(self.file.with_name(name)) for name in file_names]
        where = ["--revision", self.commit, "--cache-dir", str(self.cache)]
        return system.command_line(["hf", "download", self.repo, *files, *where, "--force-download"])


def _repos_of(blob: Path) -> list[Path]:
    if not _HASH.fullmatch(blob.name):
        return []
    if blob.parent.name == "blobs":
        return [blob.parent.parent]
    return sorted(blob.parents[2].glob(f"{_REPO}*")) if blob.parent.parent.name == "blobs" else []


def links_to(blob: Path) -> list[Path]:
    """The snapshots' names for a blob of either kind. Any other path has none."""
    links = (link for repo in _repos_of(blob) for link in sorted((repo / "snapshots").rglob("*")))
    return [link for link in links if link.is_file() and link.samefile(blob)]


def blob_sha256(path: Path) -> str | None:
    in_repo = path.parent.name == "blobs" and path.parent.parent.name.startswith(_REPO)
    return path.name if in_repo and _HASH.fullmatch(path.name) else None


def noted_sha256(path: Path, modified_s: float) -> str | None:
    """What `hf download --local-dir` noted about a file: a commit, a digest and the time.

    The note follows the download at once. A file of any other age was put or edited there by someone else.
    """
    for folder in path.parents:
        try:
            note = folder / ".cache" / "huggingface" / "download" / f"{path.relative_to(folder)}.metadata"
            _, digest, noted_s = read_text(note).split()
            fresh = 0 <= float(noted_s) - modified_s < _NOTE_DELAY_S
        except (InputError, ValueError):
            continue
        return digest if fresh and _HASH.fullmatch(digest) else None
    return None
