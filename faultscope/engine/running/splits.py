"""One fault in an activation or the cache, computed only from where it strikes.

The probe is split at the fault's step into a *prefix* and a *suffix*. The clean pass with that split is
recorded once. A trial puts back the cache that the prefix left, and decodes the suffix from the last cut
before the fault: the nodes below are skipped, and what later nodes need of them comes from the recording.
If a later cut finds everything as it was in the clean pass, rounding has swallowed the fault, and the trial
ends there.

Rounding depends on the batch's size, so every split has a recording of its own. Whatever in it equals the
unsplit pass is kept only once, which with most kernels is all of it.
"""

import bisect
import ctypes
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache, cached
from numpy.typing import NDArray

from faultscope.base.arrays import Bytes, Floats
from faultscope.engine.defence import Defence
from faultscope.engine.methods.replay import live_at_cuts
from faultscope.engine.methods.trimming import attention_trims
from faultscope.engine.metrics.logits import Reference
from faultscope.engine.running.memory import Snapshot
from faultscope.engine.running.sequence import Logits
from faultscope.engine.running.sites import is_product
from faultscope.engine.running.striker import Striker, strike_values
from faultscope.engine.types import Method
from faultscope.faults.running import CacheFault, Strike, ValueFault
from faultscope.llamacpp.bindings import GgmlTensor
from faultscope.llamacpp.graph import Node, read_bytes, write_bytes
from faultscope.llamacpp.runtime import BatchToken, batch_of
from faultscope.llamacpp.watched import Extents, WatchedContext, Watcher

# For recordings that differ from the unsplit pass. One that is dropped is made again when it is needed.
_PREFIX_BYTES = 256 << 20
_SUFFIX_BYTES = 512 << 20
# A fault that outlives this many cuts is in the residual stream, where nothing rounds it away.
_CUTS_CHECKED = 3
# A lone token's attention is summed in steps of up to this many cells, which trimming must keep whole.
_CELL_STEP = 64


class Prefix(NamedTuple):
    memory: Snapshot
    nll: Floats
    as_unsplit: bool
    """Its logits are the first rows of the unsplit pass's."""


@dataclass(frozen=True)
class _SplitPlan:
    """A graph by its nodes' indices, which are the same whenever a batch of its shape is decoded."""

    first_skippable: int
    live: dict[int, list[int]]
    """For each cut, the nodes that last wrote what is needed beyond it."""
    readers: dict[str, tuple[int, int]]
    """The first and the last node that a fault in each product or cache changes directly."""
    n_nodes: int
    trims: dict[int, Extents]
    """What leaves the cache's unused cells out of attention."""


@dataclass(frozen=True)
class Suffix:
    reference: Reference
    plan: _SplitPlan
    recorded: dict[int, Bytes]


class SuffixRun(NamedTuple):
    logits: Logits
    """Its first rows, valid until the next decode. The others are as in the clean pass."""
    strike: Strike
    method: Method


class Splits:
    def __init__(
        self, striker: Striker, windows: Sequence[Sequence[int]], defence: Defence | None, *, skips: bool
    ) -> None:
        self._striker, self._windows, self._skips = striker, windows, skips
        self._correcting = striker.correcting(defence)
        self._trims = skips
        self._unsplit: dict[int, tuple[Suffix, Snapshot]] = {}
        self.prefix: Callable[[int, int], Prefix] = cached(
            LRUCache(_PREFIX_BYTES, lambda prefix: _own_bytes(prefix.memory.contents))
        )(self._record_prefix)
        self.suffix: Callable[[int, int], Suffix] = cached(
            LRUCache(_SUFFIX_BYTES, lambda suffix: _own_bytes(_arrays_of(suffix)))
        )(self._record_suffix)

    def logits(self, fault: ValueFault, *, struck: bool) -> Logits:
        """All the logits of the fault's window."""
        window, step = fault.window, fault.step
        if self.prefix(window, step).as_unsplit:
            before = self._whole(window)[0].reference.logits[:step]
        else:
            before = self._decode_prefix(window, step).copy()
        suffix = self.suffix(window, step)
        logits = np.concatenate([before, suffix.reference.logits])
        if struck:
            changed = self.run(fault, suffix).logits
            logits[step : step + len(changed)] = changed
        return logits

    def run(self, fault: ValueFault, suffix: Suffix) -> SuffixRun:
        striker, step, clean = self._striker, fault.step, suffix.reference.logits
        target = striker.sites.target(fault)
        first, last = suffix.plan.readers[target.tensor]
        if first == suffix.plan.n_nodes - 1 and not self._correcting:
            row, strike = strike_values(fault, target, clean[0].view(np.uint8))
            return SuffixRun(row.view(np.float32)[None], strike, "head")
        striker.memory.restore(self.prefix(fault.window, step).memory)
        strikes, striking = [], []
        if isinstance(fault, CacheFault):
            strikes.append(striker.strike_cache(fault))
        else:
            striking.append(striker.striking(fault, strikes))
        resumed = _Resumed(striker.context, suffix, first, last)
        watchers = [resumed.starting, *striking, *self._correcting, resumed.ending]
        logits = striker.context.decode_watched(self._batch(fault.window, step), watchers)
        unchanged = resumed.swallowed or not strikes[0].n_bits_changed
        return SuffixRun(
            clean[:0] if unchanged else logits, strikes[0], "replay" if self._skips else "full_pass"
        )

    def _batch(self, window: int, step: int) -> list[BatchToken]:
        return batch_of(self._windows[window][step:], step)

    def _whole(self, window: int) -> tuple[Suffix, Snapshot]:
        if window not in self._unsplit:
            plan, recorded, logits = self._record(window, Snapshot((), []), trims=False)
            tokens = self._windows[window]
            whole = Suffix(Reference(logits.copy(), tokens[1:]), plan, recorded)
            self._unsplit[window] = whole, self._striker.memory.save(tokens)
        return self._unsplit[window]

    def _decode_prefix(self, window: int, step: int) -> Logits:
        return self._striker.context.decode_window(self._windows[window][:step], self._correcting)

    def _record_prefix(self, window: int, step: int) -> Prefix:
        if not step:
            return Prefix(Snapshot((), []), np.zeros(0), as_unsplit=True)
        (whole, whole_memory), tokens = self._whole(window), self._windows[window]
        logits = self._decode_prefix(window, step)
        as_unsplit = np.array_equal(logits, whole.reference.logits[:step])
        reference = whole.reference if as_unsplit else Reference(logits, tokens[1 : step + 1])
        pairs = zip(self._striker.memory.save(tokens[:step]).contents, whole_memory.contents, strict=True)
        contents = [_shared(own, unsplit[: len(own)]) for own, unsplit in pairs]
        return Prefix(Snapshot(tokens[:step], contents), reference.clean.nll[:step], as_unsplit)

    def _record_suffix(self, window: int, step: int) -> Suffix:
        whole = self._whole(window)[0]
        if not step:
            return whole
        prefix = self.prefix(window, step).memory
        plan, recorded, logits = self._record(window, prefix, trims=self._trims)
        as_unsplit = np.array_equal(logits, whole.reference.logits[step:])
        if plan.trims and not as_unsplit:
            # Nothing shows then that trimming is exact.
            self._trims = False
            return self._record_suffix(window, step)
        for index in recorded.keys() & whole.recorded.keys():
            recorded[index] = _shared(recorded[index], whole.recorded[index][-len(recorded[index]) :])
        if as_unsplit:
            return Suffix(whole.reference.rows(step), plan, recorded)
        return Suffix(Reference(logits.copy(), self._windows[window][step + 1 :]), plan, recorded)

    def _record(
        self, window: int, prefix: Snapshot, *, trims: bool
    ) -> tuple[_SplitPlan, dict[int, Bytes], Logits]:
        context, batch = self._striker.context, self._batch(window, len(prefix.tokens))
        self._striker.memory.restore(prefix)
        nodes = context.graph_of(batch)
        plan = _plan_of(
            nodes, _trims_of(nodes, len(self._windows[window])) if trims else {}, skips=self._skips
        )
        recorded: dict[int, Bytes] = {}
        addresses: list[int] = []

        def ends_stretch(index: int, address: int) -> bool:
            addresses.append(address)
            if index in plan.trims:
                context.reshape(address, plan.trims[index])
            return index + 1 in plan.live

        def record(index: int, _: int) -> None:
            for writer in plan.live[index + 1]:
                if writer not in recorded:
                    recorded[writer] = read_bytes(_owner(addresses[writer]))

        self._striker.memory.restore(prefix)
        return (
            plan,
            recorded,
            context.decode_watched(batch, [*self._correcting, Watcher(ends_stretch, record)]),
        )


class _Resumed:
    """The two watchers that make a decode start at the cut before a fault, and end if the fault is gone."""

    def __init__(self, context: WatchedContext, suffix: Suffix, first_struck: int, last_struck: int) -> None:
        self._context, self._plan, self._recorded = context, suffix.plan, suffix.recorded
        cuts = list(self._plan.live)
        self._start = max((cut for cut in cuts if cut <= first_struck), default=0)
        self._checks = cuts[bisect.bisect_right(cuts, last_struck) :][:_CUTS_CHECKED]
        self._addresses: list[int] = []
        self.swallowed = False
        self.starting = Watcher(self._skip_unneeded, self._restore)
        self.ending = Watcher(
            lambda index, _: index + 1 in self._checks and not self.swallowed, self._compare
        )

    def _skip_unneeded(self, index: int, address: int) -> bool:
        self._addresses.append(address)
        if self.swallowed or self._plan.first_skippable <= index < self._start:
            self._context.skip(address)
        if index in self._plan.trims:
            self._context.reshape(address, self._plan.trims[index])
        return index + 1 == self._start

    def _restore(self, *_: int) -> None:
        for writer in self._plan.live[self._start]:
            write_bytes(_owner(self._addresses[writer]), self._recorded[writer])

    def _compare(self, index: int, _: int) -> None:
        self.swallowed = all(
            np.array_equal(read_bytes(_owner(self._addresses[writer])), self._recorded[writer])
            for writer in self._plan.live[index + 1]
        )


def _trims_of(nodes: Sequence[Node], n_tokens: int) -> dict[int, Extents]:
    if nodes[-1].device is not None:
        return {}
    indices = {node.address: index for index, node in enumerate(nodes)}
    edits = attention_trims(nodes, n_tokens // _CELL_STEP * _CELL_STEP + _CELL_STEP - 1)
    return {indices[ctypes.addressof(tensor)]: Extents(shape, strides) for tensor, shape, strides in edits}


def _plan_of(nodes: Sequence[Node], trims: dict[int, Extents], *, skips: bool) -> _SplitPlan:
    head = max(index for index, node in enumerate(nodes) if is_product(node))
    # The first cut is where the last device's stretch begins. What lies before it is always computed.
    (first_skippable, _), *cuts = live_at_cuts(nodes, head).items()
    needed = dict(cuts) if skips else {}
    live = {}
    readers: dict[str, tuple[int, int]] = {}
    last_writers: dict[Node, int] = {}
    for index, node in enumerate(nodes):
        if index in needed:
            live[index] = [last_writers[tensor] for tensor in needed[index] if tensor in last_writers]
        if not node.computed:
            continue
        last_writers[node.base] = index
        if is_product(node):
            readers.setdefault(node.sources[0].base.name, (index, index))
        for source in node.sources:
            if not source.base.is_temporary and not source.base.is_weight:
                readers[source.base.name] = readers.get(source.base.name, (index,))[0], index
    return _SplitPlan(first_skippable, live, readers, len(nodes), trims)


def _owner(address: int) -> int:
    owner: int = GgmlTensor.from_address(address).view_src or address
    return owner


def _shared(own: NDArray[Any], unsplit: NDArray[Any]) -> NDArray[Any]:
    return unsplit if np.array_equal(own, unsplit) else own


def _arrays_of(suffix: Suffix) -> list[NDArray[Any]]:
    return [suffix.reference.logits, suffix.reference.probabilities, *suffix.recorded.values()]


def _own_bytes(arrays: Iterable[NDArray[Any]]) -> int:
    """The memory that arrays own, with an allowance for the objects themselves."""
    return sum(1024 + array.nbytes * array.flags.owndata for array in arrays)
