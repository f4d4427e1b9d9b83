"""Which defences would notice a fault. Each runs its real check on the faulty bytes, without a copy."""

import contextlib
import os
import threading
import weakref
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from faultscope.base.errors import FormatError
from faultscope.engine.methods.vocabulary import changes_only_vocabulary
from faultscope.faults import Fault
from faultscope.integrity.findings import Finding, damage_among
from faultscope.integrity.rules.builtin import LOADER_RULES, STRUCTURE_RULES
from faultscope.integrity.rules.floats import form_of, magnitudes
from faultscope.integrity.rules.scan import Scanner
from faultscope.integrity.rules.subject import Subject, apply_rules
from faultscope.integrity.rules.tiles import Tile, tiles
from faultscope.integrity.rules.zeros import MIN_RUN_BYTES
from faultscope.integrity.seal.geometry import plan
from faultscope.integrity.seal.peeling import mends
from faultscope.layout.container import Model, Tensor, load_model
from faultscope.layout.container.overlay import Changes, View
from faultscope.layout.quants import FloatFormat
from faultscope.llamacpp.codec import passes_check_tensors
from faultscope.llamacpp.loader import Loader

_STDERR_LOCK = threading.Lock()


class Defences:
    """The verdicts of the built-in defences on faults in one clean model.

    An alarm is something that the defence reports of the faulty file and not of the clean one. A header
    that can't be parsed is an alarm of `check`, but not of the two that look at tensor data alone. `seal`
    alarms on any change, so `seal_mend` says whether a seal would also put the fault right.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self._scanner = Scanner(model)
        self._view = View.of(model.sources)
        self._geometry = plan(self._view.sizes)
        self._loader = Loader()
        weakref.finalize(self, self._loader.close)
        scaled = {tensor.type for tensor in model.tensors if tensor.type.quantized}
        self.overhead_bytes = {
            "check_tensors": 0,
            "max_exponent": len({form_of(number) for kind in scaled for number in kind.layout.floats}),
            "check": 0,
            "seal": self._geometry.seal_bytes,
            "seal_mend": self._geometry.seal_bytes,
        }

    def alarms(self, fault: Fault) -> dict[str, bool]:
        verdicts = dict.fromkeys(self.overhead_bytes, False)
        if not len(fault):
            return verdicts
        verdicts |= {"seal": True, "seal_mend": mends(self._geometry, fault)}
        in_header = any(fault.within(shard.start, shard.table_end) for shard in self._model.shards)
        try:
            faulty = self._with(fault, in_header=in_header)
        except FormatError:
            return verdicts | {"check": True}
        changed = self._changed_tiles(faulty, fault)
        return verdicts | {
            "check_tensors": any(self._fails_validation(faulty, tile) for tile in changed),
            "max_exponent": any(self._passes_maximum(faulty, tile) for tile in changed),
            "check": (in_header and self._header_objects(faulty, fault))
            or self._scan_objects(faulty, changed),
        }

    def _with(self, changes: Changes, *, in_header: bool) -> Model:
        files = self._view.changed(changes).files
        return load_model(files[0]) if in_header else self._model.over(files)

    def _changed_tiles(self, faulty: Model, fault: Fault) -> list[Tile]:
        """The tiles whose bytes or meaning changed, and those that a changed run of zeros could reach."""

        def near_fault(start: int, end: int) -> bool:
            return bool(fault.within(start - MIN_RUN_BYTES, end + MIN_RUN_BYTES))

        def redefined(tensor: Tensor) -> bool:
            clean = self._model.by_name.get(tensor.name)
            return clean is not tensor and clean != tensor

        first, last = int(fault.bits[0]) // 8 - MIN_RUN_BYTES, int(fault.bits[-1]) // 8 + MIN_RUN_BYTES
        changed: list[Tile] = []
        for tensor in sorted(faulty.tensors, key=lambda tensor: tensor.byte_offset):
            if redefined(tensor):
                changed += tiles(tensor)
            elif tensor.byte_offset <= last and first < tensor.end:
                changed += (tile for tile in tiles(tensor) if near_fault(tile.start, tile.end))
        return changed

    def _fails_validation(self, faulty: Model, tile: Tile) -> bool:
        with _stderr_discarded():
            if passes_check_tensors(tile.tensor.type, tile.read(faulty)):
                return False
            redefined = self._model.by_name.get(tile.tensor.name) != tile.tensor
            return redefined or passes_check_tensors(tile.tensor.type, tile.read(self._model))

    @cached_property
    def _maximum_exponents(self) -> dict[FloatFormat, int]:
        maxima: dict[FloatFormat, int] = {}
        for tile in self._scanner.all_tiles():
            for form, exponent in _largest_exponents(self._model, tile):
                maxima[form] = max(maxima.get(form, 0), exponent)
        return maxima

    def _passes_maximum(self, faulty: Model, tile: Tile) -> bool:
        stored = self._maximum_exponents
        return any(found > stored.get(form, found) for form, found in _largest_exponents(faulty, tile))

    def _scan_objects(self, faulty: Model, changed: list[Tile]) -> bool:
        scanner = Scanner(faulty)
        for tile in changed:
            if found := _damage(scanner.findings([tile])):
                same = self._model.by_name.get(tile.tensor.name) == tile.tensor
                if not same or found - _damage(self._scanner.findings([tile])):
                    return True
        return False

    def _header_objects(self, faulty: Model, fault: Fault) -> bool:
        subject = Subject(faulty, self._loader)
        if _damage(apply_rules(STRUCTURE_RULES, subject)) - self._clean_structure:
            return True
        # Nearly all of a header is tokens and merges, and asking the loader takes a hundred times as long.
        if changes_only_vocabulary(self._model, fault) and not subject.vocabulary.first_repeat():
            return False
        refusals = _damage(apply_rules(LOADER_RULES, subject))
        return bool(refusals and refusals - self._clean_refusals)

    @cached_property
    def _clean_structure(self) -> set[tuple[object, ...]]:
        return _damage(apply_rules(STRUCTURE_RULES, Subject(self._model, self._loader)))

    @cached_property
    def _clean_refusals(self) -> set[tuple[object, ...]]:
        return _damage(apply_rules(LOADER_RULES, Subject(self._model, self._loader)))


def _damage(findings: Iterable[Finding]) -> set[tuple[object, ...]]:
    return {(found.kind, found.tensor, found.byte_offset) for found in damage_among(findings)}


def _largest_exponents(model: Model, tile: Tile) -> Iterator[tuple[FloatFormat, int]]:
    """Of block scales only, as in the published check."""
    if tile.tensor.type.quantized:
        blocks: NDArray[np.uint8] = tile.read(model)
        for number in tile.tensor.type.layout.floats:
            yield form_of(number), int(magnitudes(number, blocks).max()) >> form_of(number).mantissa_bits


@contextlib.contextmanager
def _stderr_discarded() -> Iterator[None]:
    """Silence the process's standard error, to which ggml's validator prints from C."""
    with _STDERR_LOCK, Path(os.devnull).open("wb") as sink:
        saved = os.dup(2)
        os.dup2(sink.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(saved, 2)
            os.close(saved)
