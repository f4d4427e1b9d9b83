"""Hidden files that hold an output until it is whole, and that never outlive their command for long.

A command's drafts in one folder share a token, and it holds a lock on a file of that token while it lives.
The system releases the lock however the command ends, so the next one to write there can tell dead drafts.
"""

import contextlib
import os
import re
import secrets
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from faultscope.base.system import system

_NAME = re.compile(r"\.faultscope-(?P<token>[0-9a-f]{12})(\.lock|(-\d+)?\.part)")


@contextlib.contextmanager
def drafts_in(folders: Sequence[Path], *, like: Path | None = None) -> Iterator[list[Path]]:
    """An empty draft for each entry of `folders`. Whatever still has a draft's name at the end is removed.

    They are open to no more users than the file `like`.
    """
    with contextlib.ExitStack() as cleanup:
        tokens = {}
        for folder in dict.fromkeys(folders):
            folder.mkdir(parents=True, exist_ok=True)
            _remove_dead(folder)
            tokens[folder] = cleanup.enter_context(_locked_token(folder))
        drafts = [folder / f".faultscope-{tokens[folder]}-{i}.part" for i, folder in enumerate(folders)]
        for draft in drafts:
            cleanup.callback(_remove, draft)
            if like:
                system.create_like(draft, like)
            else:
                draft.touch(exist_ok=False)
        yield drafts


@contextlib.contextmanager
def _locked_token(folder: Path) -> Iterator[str]:
    while True:
        token = secrets.token_hex(6)
        path = _lock_path(folder, token)
        try:
            with path.open("xb") as lock:
                # On a file system without locks, nobody can take a draft for dead either.
                with contextlib.suppress(OSError):
                    _lock(lock, wait=True)
                # Another command may have swept the file away just before it was locked.
                if path.exists():
                    yield token
                    return
        finally:
            _remove(path)


def _lock_path(folder: Path, token: str) -> Path:
    return folder / f".faultscope-{token}.lock"


def _remove_dead(folder: Path) -> None:
    by_token = defaultdict(list)
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if match := _NAME.fullmatch(entry.name):
                by_token[match["token"]].append(Path(entry))
    for token, paths in by_token.items():
        with contextlib.suppress(OSError), contextlib.ExitStack() as held:
            with contextlib.suppress(FileNotFoundError):
                if not _lock(held.enter_context(_lock_path(folder, token).open("rb+")), wait=False):
                    continue
            for path in paths:
                _remove(path)
            # Windows removes no file that is open.
            held.close()
            _remove(_lock_path(folder, token))


def _lock(file: IO[bytes], *, wait: bool) -> bool:
    from filelock import lock_descriptor

    return lock_descriptor(file.fileno(), blocking=wait)


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
