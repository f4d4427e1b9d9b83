"""One pass over the tensors, for zeroed runs, text and implausible values."""

import bisect
import itertools
from collections.abc import Iterable, Iterator

from faultscope.base.progress import progress_bar
from faultscope.integrity.findings import MAX_LISTED, Finding
from faultscope.integrity.rules.subject import Subject
from faultscope.integrity.rules.text import text_finding, text_runs
from faultscope.integrity.rules.tiles import Tile, tiles
from faultscope.integrity.rules.values import holds_weights, value_findings
from faultscope.integrity.rules.zeros import ByteRun, zero_findings, zero_runs
from faultscope.layout.container import Model, Tensor
from faultscope.llamacpp.codec import can_decode


class Scanner:
    """Judges tiles of one model. It keeps the tensors indexed by where they lie."""

    def __init__(self, model: Model) -> None:
        self._model = model
        present = [tensor for tensor in model.tensors if tensor.n_bytes_present]
        self._tensors = sorted(present, key=lambda tensor: tensor.byte_offset)
        self._reached = list(itertools.accumulate((tensor.end for tensor in self._tensors), max))

    def tensors_in(self, start: int, end: int) -> list[Tensor]:
        first = bisect.bisect_right(self._reached, start)
        last = bisect.bisect_left(self._tensors, end, key=lambda tensor: tensor.byte_offset)
        return [tensor for tensor in self._tensors[first:last] if tensor.end > start]

    def all_tiles(self) -> Iterator[Tile]:
        """The tiles in file order. A tensor that starts inside another is left out: no byte is read twice."""
        for tensor, reached in zip(self._tensors, [0, *self._reached], strict=False):
            if tensor.byte_offset >= reached:
                yield from tiles(tensor)

    def findings(self, chosen: Iterable[Tile]) -> Iterator[Finding]:
        """What is wrong in some tiles, which must come in file order."""
        model, zeros_end, room = self._model, 0, MAX_LISTED
        texts = [ByteRun(0, 0)]
        for tile in chosen:
            if tile.end <= max(zeros_end, texts[-1].end):
                continue
            blocks, texts = tile.read(model), texts[-1:]
            # A tensor of integers may hold anything, even text.
            if tile.tensor.type.layout.floats:
                for run in text_runs(model, blocks.ravel(), tile.start, after=texts[-1].end):
                    texts.append(run)
                    yield text_finding(model, run, self.tensors_in(*run))
            found = list(value_findings(model, tile, blocks, room=room, told=texts))
            room -= len(found)
            yield from found
            for run in zero_runs(model, blocks.ravel(), tile.start, after=zeros_end):
                zeros_end = run.end
                yield from zero_findings(model, run, self.tensors_in(*run))


def scan_weights(subject: Subject) -> Iterator[Finding]:
    model = subject.model
    scanner = Scanner(model)
    with progress_bar(f"checking {model.name}", total=model.n_bytes, unit="B") as bar:

        def counted(tile: Tile) -> Tile:
            bar.update(tile.end - tile.start)
            return tile

        yield from scanner.findings(map(counted, scanner.all_tiles()))


def blind_spots(model: Model) -> Iterator[str]:
    """The values that `scan_weights` can't judge in this model."""
    for ggml_type in dict.fromkeys(tensor.type for tensor in model.tensors):
        count = sum(tensor.type == ggml_type for tensor in model.tensors)
        which = f"The values of {count:,} {ggml_type.name} tensor{'' if count == 1 else 's'}"
        if not ggml_type.known:
            yield f"{which} were not checked: {ggml_type.why_unknown}."
        elif not ggml_type.layout.floats:
            yield f"{which} were not checked: any integer is plausible."
        elif not can_decode(ggml_type):
            yield f"{which} were checked only for being finite: ggml has no decoder for the type."
    if not holds_weights(model):
        yield "The values of an importance matrix can have any size, so no outliers were looked for."
