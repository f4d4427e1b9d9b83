"""Whatever its cause, a fault in the file is the bits in which it differs from the clean one."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from faultscope.layout.container.overlay import Changes


class Fault(Changes):
    """Changes to a file as an `Intervention`: there from the load on, in every window and every item."""

    running = None
    upsets = ()
    window = None
    item = None

    @staticmethod
    def of(bits: ArrayLike) -> "Fault":
        """The fault that flips these addresses, each once."""
        addresses = np.unique(np.asarray(bits, dtype=np.int64))
        offsets, firsts = np.unique(addresses >> 3, return_index=True)
        return Fault(offsets, np.bitwise_or.reduceat((1 << (addresses & 7)).astype(np.uint8), firsts))

    @staticmethod
    def of_bit(bit: int) -> "Fault":
        """`of([bit])`, at the speed that drawing millions of them needs."""
        return Fault(np.array([bit >> 3], np.int64), np.array([1 << (bit & 7)], np.uint8))

    @property
    def in_file(self) -> "Fault":
        return self

    @property
    def flipped(self) -> "Fault":
        return self

    def __len__(self) -> int:
        return self.n_bits

    def __reduce__(self) -> tuple[Callable[[bytes, bytes], "Fault"], tuple[bytes, bytes]]:
        """Pickle it as bytes, which costs each trial far less than two arrays do."""
        return _from_bytes, (self.offsets.tobytes(), self.masks.tobytes())


def _from_bytes(offsets: bytes, masks: bytes) -> Fault:
    return Fault(np.frombuffer(offsets, np.int64), np.frombuffer(masks, np.uint8))


NO_FAULT = Fault.of([])
