"""The number that a fault strikes, before and after."""

import numpy as np

from faultscope.faults.fault import Fault
from faultscope.layout.bitmap import BitMap

StoredValue = float | int | None


def struck_values(bitmap: BitMap, fault: Fault, site: int) -> tuple[StoredValue, StoredValue]:
    """The number that holds a site, before and after: a float's value or a code. None outside blocks."""
    region = bitmap.region_at(site)
    tensor = region.tensor
    if tensor is None or region.bit_class is not None:
        return None, None
    layout = tensor.type.layout
    block, stored = divmod(site - 8 * tensor.byte_offset, 8 * layout.n_bytes)
    if block >= tensor.n_blocks:
        return None, None
    start = tensor.byte_offset + block * layout.n_bytes
    clean = bitmap.model.read(start, layout.n_bytes)
    order = list(layout.byte_swap) if tensor.big_endian else slice(None)
    number = layout.bits[layout.position(stored, big_endian=tensor.big_endian)].number
    before, after = np.frombuffer(clean, np.uint8), fault.patched(clean, start)
    return number.value(before[order]), number.value(after[order])
