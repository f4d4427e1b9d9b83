"""One token's activations or cached values, as the memory that a fault strikes."""

from typing import NamedTuple

import numpy as np

from faultscope.faults.fault import Fault
from faultscope.faults.running import ValueFault, bit_level_model
from faultscope.faults.running_sites import bit_in_row
from faultscope.layout.container import Model, Tensor
from faultscope.layout.container.model import Shard
from faultscope.layout.container.overlay import Changes, View
from faultscope.layout.quants import type_by_name


class ValueRow(NamedTuple):
    tensor: str
    type: str
    data: bytes
    """As they were before the fault."""

    def site_of(self, fault: ValueFault) -> int:
        return bit_in_row(self.type, fault)[0]

    def flips_of(self, fault: ValueFault) -> Fault:
        """The bits of the row that a fault changes."""
        if fault.flips is not None:
            return Fault.of(fault.flips)
        rng = np.random.default_rng(fault.seed)
        return bit_level_model(fault.model).strike_values(self.data, self.site_of(fault), rng=rng)

    def as_model(self) -> Model:
        """The row as a file of one tensor and no header, so that what reads a file can read it too."""
        ggml_type, n_bytes = type_by_name(self.type), len(self.data)
        n_elements = n_bytes // ggml_type.layout.n_bytes * ggml_type.layout.n_weights
        tensor = Tensor(
            name=self.tensor,
            shape=(n_elements,),
            type=ggml_type,
            byte_offset=0,
            n_bytes=n_bytes,
            n_bytes_present=n_bytes,
            big_endian=False,
            entry_start=0,
            entry_end=0,
            n_dims=1,
        )
        stored = View({self.tensor: None}, [n_bytes], Changes.of_xor(np.frombuffer(self.data, np.uint8), 0))
        shard = Shard(
            source=stored.files[0],
            start=0,
            version=0,
            big_endian=False,
            alignment=1,
            entries=(),
            tensors=(tensor,),
            table_end=0,
            data_start=0,
        )
        return Model(f"a token's {self.tensor}", (shard,), ())
