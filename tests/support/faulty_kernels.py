"""Wrong kernels, planted through llama.cpp's evaluation callback in the worker of the side on test."""

import itertools
import re
from typing import NamedTuple

import numpy as np

from faultscope.llamacpp.bindings import GgmlTensor, ggml
from faultscope.llamacpp.graph import read_array, write_bytes
from faultscope.llamacpp.watched import WatchedContext, Watcher
from faultscope.verification.runtime import operations


class FaultyKernel(NamedTuple):
    op: str
    harm: str
    """`scale`, `last_row`, `nan` or `last_bit`."""
    source: str = ""
    """A pattern for the name of its first source."""
    n_tokens: int | None = None
    decodes: range = range(99)
    """Which of the side's decodes it strikes. The first two are the passes that watch only layers."""

    def __call__(self, *arguments):
        """Stands in for `follow`."""
        plain, numbers = WatchedContext.decode_watched, itertools.count()

        def decode_watched(context, batch, watchers):
            if next(numbers) in self.decodes and self.n_tokens in (None, len(batch)):
                watchers = [Watcher(self._is_struck, self._strike), *watchers]
            return plain(context, batch, watchers)

        WatchedContext.decode_watched = decode_watched
        return operations.follow(*arguments)

    def _is_struck(self, _, address):
        if ggml().op_desc(address).decode() != self.op:
            return False
        source = GgmlTensor.from_address(GgmlTensor.from_address(address).src[0])
        return bool(re.search(self.source, source.name.decode()))

    def _strike(self, _, address):
        values = read_array(address)
        rows = values.reshape(-1, values.shape[-1])
        if self.harm == "scale":
            rows *= 1.1
        elif self.harm == "last_row":
            rows[-1] = 0
        elif self.harm == "nan":
            rows[-1, -1] = np.nan
        else:
            rows[-1, -1] = np.nextafter(rows[-1, -1], np.float32("inf"))
        write_bytes(address, rows)
