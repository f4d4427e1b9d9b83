"""A GGUF file as an object to program against."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Unpack, overload

import numpy as np
from numpy.typing import NDArray

from faultscope.base.arguments import NonNegative, as_list, checked
from faultscope.base.errors import FormatError, InputError
from faultscope.base.files import StrPath
from faultscope.faults import Fault
from faultscope.layout import container
from faultscope.layout.bitmap import BitMap, BitSet, Site, parse_address, select
from faultscope.layout.bitmap.addresses import listed_address
from faultscope.layout.bitmap.selectors import Numbers, Selectors, numbers_in, selection_of
from faultscope.layout.bitmap.summary import TensorInfo
from faultscope.layout.container import Array, Model, read_array
from faultscope.layout.container.overlay import View, ViewedFile

Address = int | str
"""`8 * byte + bit`, or text such as `"0x1f00:6"`."""


@checked
def open_model(model: StrPath, *, header_only: bool = False) -> "ModelFile":
    """Read a model's header. With `header_only` it may be a URL, and nothing is downloaded."""
    return ModelFile(container.open_model(model, header_only=header_only))


class ModelFile:
    """A model's metadata, tensors, values and bits. Nothing here writes to it or runs it."""

    def __init__(self, parsed: Model) -> None:
        self._model = parsed
        self.name = parsed.name
        self.n_bytes = parsed.n_bytes
        self.architecture = parsed.architecture
        self.metadata: Mapping[str, Any] = _Metadata(parsed)
        """Each key's value. An array is read into a list when it is asked for."""

    def __repr__(self) -> str:
        return f"<ModelFile {self.name}: {len(self._model.tensors):,} tensors, {self.n_bytes:,} bytes>"

    def __fspath__(self) -> str:
        """Its first file's path, so that it can be passed wherever one can."""
        if any(isinstance(source, ViewedFile) for source in self._model.sources):
            raise InputError(
                f"This flipped view of {self.name} is no file. `inject` with `output` writes one."
            )
        return str(self._model.paths[0])

    @cached_property
    def tensors(self) -> tuple[TensorInfo, ...]:
        return tuple(map(TensorInfo.of, self._model.tensors))

    @cached_property
    def _bitmap(self) -> BitMap:
        return BitMap(self._model)

    @checked
    def tensor(self, name: str) -> TensorInfo:
        return TensorInfo.of(self._model.tensor(name))

    @checked
    def values(self, tensor: str, block: int | None = None) -> NDArray[np.float32]:
        """A tensor's weights as ggml decodes them, with its rows along the last axis; or one block's."""
        from faultscope.llamacpp.codec import decode

        found = self._model.tensor(tensor)
        if not found.type.known:
            raise InputError(f"{tensor} can't be decoded: {found.type.why_unknown}.")
        if block is not None:
            found.require_block(block)
            return decode(found.type, self._model.read_blocks(found, block, 1)).ravel()
        if found.n_bytes_present < found.n_bytes:
            raise FormatError(f"{self.name} ends before {tensor} does. Download it again.")
        return decode(found.type, self._model.read_blocks(found)).reshape(found.shape[::-1])

    @checked
    def read(self, byte_offset: NonNegative, n_bytes: NonNegative) -> bytes:
        """Bytes as stored, counted through the shards in order. Fewer come back only at the end."""
        return self._model.read(byte_offset, n_bytes)

    @checked
    def locate(self, bit: Address) -> Site:
        """Say what one bit is."""
        return self._bitmap.locate(parse_address(bit), with_value=True)

    @checked
    def address(self, tensor: str, block: int, field: str, field_bit: int) -> int:
        """The address of one bit of a block's field."""
        return self._bitmap.address(tensor, block, field, field_bit)

    @checked
    def bits(self, *, block: Numbers = None, **selectors: Unpack[Selectors]) -> "Bits":
        """The addresses of the selected bits. `block` counts within each tensor."""
        groups = select(self._model, selection_of(selectors))
        blocks = sorted(set(numbers_in({"block": block}, "block")))
        if not blocks:
            return Bits(BitSet(group.run for group in groups))
        runs = []
        for group in groups:
            if group.tensor and group.field:
                group.tensor.require_block(blocks[0])
                group.tensor.require_block(blocks[-1])
                starts = (group.run.origin + index * group.run.period for index in blocks)
                runs += [dataclasses.replace(group.run, start=at, end=at + group.run.period) for at in starts]
        return Bits(BitSet(runs))

    @checked
    def flipped(self, bits: Address | Iterable[Address]) -> "ModelFile":
        """The model as it would read with these bits flipped. Its header is not parsed again."""
        return ModelFile(with_fault(self._model, fault_of(self._model, bits)))


class Bits(Sequence[int]):
    """Bit addresses, worked out as they are asked for. They are grouped by tensor and field."""

    def __init__(self, bits: BitSet) -> None:
        self._bits = bits

    def __repr__(self) -> str:
        return f"<Bits: {len(self):,} addresses>"

    def __len__(self) -> int:
        return self._bits.size

    @overload
    def __getitem__(self, index: int) -> int: ...
    @overload
    def __getitem__(self, index: slice) -> list[int]: ...
    def __getitem__(self, index: int | slice) -> int | list[int]:
        picked = range(len(self))[index]
        return self._bits.address(picked) if isinstance(picked, int) else [*map(self._bits.address, picked)]

    @checked
    def sample(self, n: NonNegative, *, seed: NonNegative = 0) -> list[int]:
        """`n` different addresses, each as likely as any other."""
        return self._bits.draw(n=n, rng=np.random.default_rng(seed))


class _Metadata(Mapping[str, Any]):
    def __init__(self, model: Model) -> None:
        self._model = model

    def __repr__(self) -> str:
        return repr({key: entry.value for key, entry in self._model.metadata.items()})

    def __len__(self) -> int:
        return len(self._model.metadata)

    def __iter__(self) -> Iterator[str]:
        return iter(self._model.metadata)

    def __getitem__(self, key: str) -> Any:
        entry = self._model.metadata[key]
        return _as_text(read_array(self._model, entry)) if isinstance(entry.value, Array) else entry.value


def _as_text(item: Any) -> Any:
    if isinstance(item, list):
        return [_as_text(inner) for inner in item]
    return item.decode(errors="backslashreplace") if isinstance(item, bytes) else item


def fault_of(model: Model, bits: Address | Iterable[Address]) -> Fault:
    """The fault that flips these bits, each of which must lie in the model and be given once."""
    given: list[Address] = as_list(bits)
    addresses = [listed_address(bit, "the bits") for bit in given]
    for bit in addresses:
        model.require_bit(bit)
    distinct, counts = np.unique(np.array(addresses, np.int64), return_counts=True)
    if len(distinct) < len(addresses):
        twice = distinct[counts.argmax()]
        raise InputError(f"Bit {twice} is given twice. A second flip would undo the first, so give it once.")
    return Fault.of(distinct)


def with_fault(model: Model, fault: Fault) -> Model:
    return model.over(View.of(model.sources).changed(fault).files)
