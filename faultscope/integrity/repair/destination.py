"""Where a repair goes: into a copy, or in the place of the model's own files."""

import contextlib
import hashlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from faultscope.container.overlay import View, ViewedFile
from faultscope.faults.copy import copy_targets
from faultscope.files import StrPath, atomic_outputs, check_outputs, replacements
from faultscope.progress import log, progress_bar
from faultscope.sources import LocalFile


class _UnwantedError(Exception):
    """Leaves `atomic_outputs` without an output."""


@dataclass(frozen=True)
class Destination:
    output: StrPath | None
    """None to replace the model."""
    force: bool = False
    copies_sound: bool = True
    """Whether a model that needs no repair is still written to `output`."""
    protect: tuple[Path, ...] = ()
    """Inputs other than the model."""

    @property
    def replaces(self) -> bool:
        return self.output is None

    @property
    def wants_sound(self) -> bool:
        return self.copies_sound and not self.replaces

    def targets(self, view: View) -> list[Path]:
        if self.output is not None:
            return copy_targets(view.files, self.output)
        present = _stored(view)[0]
        return [present.sibling_path(file.file_name) for file in view.files]

    def check(self, view: View) -> None:
        """Refuse an output before the work begins."""
        if not self.replaces:
            check_outputs(self.targets(view), force=self.force, inputs=[*_stored(view), *self.protect])

    @contextlib.contextmanager
    def drafts(self, view: View) -> Iterator[dict[Path, Path]]:
        """The draft of each target, in the files' order. Those still in the dict at the end are put in place.

        A copy is whole or absent, so either all of its drafts must stay or none.
        """
        stored, targets = _stored(view), self.targets(view)
        if self.replaces:
            with replacements(targets, like=stored[0].path) as swaps:
                yield swaps
                _prepare_swap(stored, swaps)
            return
        inputs: list[StrPath] = [*stored, *self.protect]
        with (
            contextlib.suppress(_UnwantedError),
            atomic_outputs(targets, force=self.force, inputs=inputs) as paths,
        ):
            copies = dict(zip(targets, paths, strict=True))
            yield copies
            if not copies:
                raise _UnwantedError

    def write(self, view: View, drafts: dict[Path, Path]) -> tuple[str, ...]:
        """Fill the drafts, but for files that would be replaced by themselves. Returns each SHA-256."""
        digests = []
        for file, target in zip(view.files, list(drafts), strict=True):
            if self.replaces and not file.differs:
                del drafts[target]
                digests.append(file.sha256())
            else:
                digests.append(write_file(file, drafts[target]))
        return tuple(digests)


def write_file(file: ViewedFile, draft: Path) -> str:
    digest = hashlib.sha256()
    with draft.open("wb") as copy, progress_bar("writing", total=file.n_bytes, unit="B") as bar:
        for chunk in file.chunks():
            digest.update(chunk)
            bar.update(copy.write(chunk))
    return digest.hexdigest()


def length_changes(view: View) -> tuple[int, int]:
    """The bytes that a repair adds, and those that it removes."""
    surplus = [file.n_bytes_stored - file.n_bytes for file in view.files]
    return sum(-n for n in surplus if n < 0), sum(n for n in surplus if n > 0)


def _stored(view: View) -> list[LocalFile]:
    return [file.stored for file in view.files if isinstance(file.stored, LocalFile)]


def _prepare_swap(stored: list[LocalFile], targets: Collection[Path]) -> None:
    for file in stored:
        # A newer version, put there meanwhile, is not ours to replace.
        file.require_unchanged()
        if file.path in targets and file.path.stat().st_nlink > 1:
            log.warning("%s has other hard links, which keep the damaged bytes", file.name)
