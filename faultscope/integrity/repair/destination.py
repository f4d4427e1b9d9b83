"""Where a repair goes: into a copy, or in the place of the model's own files."""

import contextlib
import hashlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from faultscope.base.files import InUseError, StrPath, atomic_outputs, check_outputs, replacements
from faultscope.base.holders import Holder, holders_of
from faultscope.base.progress import log, progress_bar
from faultscope.faults.copy import copy_targets
from faultscope.integrity.repair.records import Repaired
from faultscope.integrity.repair.undo import keep_replaced
from faultscope.layout.container import Model, load_model
from faultscope.layout.container.model import sha256_of
from faultscope.layout.container.overlay import View, ViewedFile
from faultscope.layout.sources import LocalFile


class _UnwantedError(Exception):
    """Leaves `atomic_outputs` without an output."""


@dataclass
class Drafts:
    """The new files of one repair. Those still in `paths` at its end are put in place."""

    view: View
    """The stored files, at the sizes that they should have."""
    targets: Sequence[Path] = ()
    paths: dict[Path, Path] = field(default_factory=dict)
    """The draft of each target, in the files' order."""
    in_place: bool = False
    undo_file: Path | None = None
    holders: tuple[Holder, ...] = ()

    def write(self, mended: View, *, anew: Collection[Path] = ()) -> tuple[str, ...]:
        """Fill the drafts, and return each SHA-256. A file is replaced by itself only if it is in `anew`."""
        digests = []
        for file, target in zip(mended.files, self.targets, strict=True):
            if self.in_place and not file.differs and target not in anew:
                del self.paths[target]
                digests.append(sha256_of(file))
            else:
                digests.append(write_file(file, self.paths[target]))
        return tuple(digests)

    def model(self) -> Model:
        """The model as the repair would leave it, in files that llama.cpp can load."""
        files = {
            file.file_name: LocalFile.open(self.paths[target]) if target in self.paths else file.stored
            for file, target in zip(self.view.files, self.targets, strict=True)
        }
        parsed = load_model(View(files, self.view.sizes).files[0])
        return parsed.over(files[source.file_name] or source for source in parsed.sources)

    def result(self, **facts: Any) -> Repaired:
        surplus = [file.n_bytes_stored - file.n_bytes for file in self.view.files]
        return Repaired(
            files=tuple(self.paths),
            bytes_added=sum(-n_bytes for n_bytes in surplus if n_bytes < 0),
            bytes_removed=sum(n_bytes for n_bytes in surplus if n_bytes > 0),
            replaced=self.undo_file is not None,
            undo_file=self.undo_file,
            holders=self.holders,
            **facts,
        )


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
    def drafts(self, view: View) -> Iterator[Drafts]:
        """Drafts for a model's files. A copy is whole or absent, so all of its drafts must stay or none."""
        stored, targets = _stored(view), self.targets(view)
        if self.replaces:
            try:
                with replacements(targets, like=stored[0].path) as swaps:
                    yield (drafts := Drafts(view, targets, swaps, in_place=True))
                    if swaps:
                        _prepare_swap(stored, swaps)
                        drafts.holders = holders_of(swaps)
                        drafts.undo_file = keep_replaced(view, targets, swaps, like=stored[0].path)
            except InUseError as error:
                if drafts.undo_file and not error.n_replaced:
                    drafts.undo_file.unlink()
                raise
            return
        inputs: list[StrPath] = [*stored, *self.protect]
        with (
            contextlib.suppress(_UnwantedError),
            atomic_outputs(targets, force=self.force, inputs=inputs, like=stored[0].path) as paths,
        ):
            yield (drafts := Drafts(view, targets, dict(zip(targets, paths, strict=True))))
            if not drafts.paths:
                raise _UnwantedError


def write_file(file: ViewedFile, draft: Path) -> str:
    digest = hashlib.sha256()
    with draft.open("wb") as copy, progress_bar("writing", total=file.n_bytes, unit="B") as bar:
        for chunk in file.chunks():
            digest.update(chunk)
            bar.update(copy.write(chunk))
    return digest.hexdigest()


def _stored(view: View) -> list[LocalFile]:
    return [file.stored for file in view.files if isinstance(file.stored, LocalFile)]


def _prepare_swap(stored: list[LocalFile], targets: Collection[Path]) -> None:
    for file in stored:
        # A newer version, put there meanwhile, is not ours to replace.
        file.require_unchanged()
        if file.path in targets and file.path.stat().st_nlink > 1:
            log.warning("%s has other hard links, which keep the damaged bytes", file.name)
