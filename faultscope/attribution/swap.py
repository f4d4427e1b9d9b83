"""Running the source with some weights swapped for others. Use it only inside a worker.

Both files are loaded, and llama.cpp builds a graph for each. To swap a tensor in, the nodes that read it in
the source's graph are pointed at what the same nodes read in the model's. That operand already has the type,
the layout in memory and the device that llama.cpp gives it, so the result is that of a real file with just
this tensor changed. Only the part of the graph from the first reader on is computed again, and on a GPU the
logits are scored where they lie.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from faultscope.attribution.inputs import Inputs, inputs_of
from faultscope.attribution.shelf import Shelf
from faultscope.base.arrays import Floats
from faultscope.base.errors import EngineError, InputError, option
from faultscope.engine.controls import control_faults
from faultscope.engine.memory import can_share
from faultscope.engine.methods.head import find_head
from faultscope.engine.metrics.logits import TokenScores, pooled
from faultscope.engine.resident import Resident, Window
from faultscope.engine.types import Probe, Sharing, TextUse
from faultscope.engine.windows import probe_use, token_windows
from faultscope.layout.container import Model, Tensor
from faultscope.layout.container.model import HEAD
from faultscope.layout.quants import GgmlType
from faultscope.llamacpp.bindings import GgmlTensor, InitParams, ggml
from faultscope.llamacpp.graph import WEIGHTS_USAGE, Node, read_array, write_bytes
from faultscope.llamacpp.machine import CPU_DEVICE
from faultscope.llamacpp.runtime import LoadedModel
from faultscope.llamacpp.settings import Settings
from faultscope.llamacpp.watched import WatchedContext, Watcher

_TAKE_ANY_TYPE = frozenset({"MUL_MAT", "MUL_MAT_ID", "GET_ROWS"})


class _Read(NamedTuple):
    """A node's use of a weight."""

    node_index: int
    node: Node
    operand: Node
    """The weight, or a view of it."""


class _Swap(NamedTuple):
    read: _Read
    replacement: int
    """The address of the tensor to read instead."""


@dataclass(frozen=True, kw_only=True)
class Overview:
    """What is known once both files have run."""

    kl: Floats
    """Of the model itself, at each token."""
    n_windows: int
    kl_floor: float
    """What the least possible change of a weight typically does to the source."""
    read_names: set[str]
    """The model's tensors that its graph reads."""
    retypable_names: set[str]
    """The source's tensors that can be tried in another type."""
    retokenized: bool
    backend: str
    text_used: TextUse


class Swapper:
    """Runs the source with swapped weights. `on_device` scores as a GPU does, even on the CPU."""

    def __init__(
        self, model: Model, source: Model, probe: Probe, settings: Settings, *, on_device: bool = False
    ) -> None:
        self._model, self._source = model, source
        # The pages of a mapped file can be dropped and read again, so neither file has to fit in memory.
        mapped = can_share(settings)
        with _named(source):
            self._resident = Resident(source, probe, settings, sharing=Sharing(None) if mapped else None)
        probe, windows = self._resident.probe, self._resident.windows
        on_device = self._resident.replays and (on_device or not self._resident.backend.on_host)
        self._scorer = self._resident.device_scorer() if on_device else None
        with _named(model):
            loaded = LoadedModel(model.paths, settings, mapped=mapped)
            # Views of the model's weights live in this context's graph, so it is kept, and not run again.
            self._context = WatchedContext(loaded, probe.tokens)
            kls = []
            for window in windows:
                trace, logits = self._context.trace(window.tokens)
                kls.append(_kl(window, window.reference.score(logits)))
        self._source_reads = _reads(self._resident.nodes, source)
        self._model_reads = _reads(trace.nodes, model)
        self._own_reads: dict[str, list[_Read]] = defaultdict(list)
        for reads in self._source_reads.values():
            self._own_reads[reads[0].operand.base.name] += reads
        self.overview = Overview(
            kl=np.concatenate(kls),
            n_windows=len(windows),
            kl_floor=self._kl_floor(),
            read_names={reads[0].operand.base.name for reads in self._model_reads.values()},
            retypable_names={name for name, reads in self._own_reads.items() if all(map(_retypable, reads))},
            retokenized=not _splits_alike(loaded, probe, windows),
            backend=self._resident.baseline().backend,
            text_used=probe_use(self._resident.loaded, probe),
        )

    def _kl_floor(self) -> float:
        resident, controls = self._resident, control_faults(self._source, self._own_reads)
        hits = (resident.weights.hit_by(at_depth[0]) for at_depth in controls.values())
        kls = [pooled(*resident.trial(each)).kl_mean or 0.0 for each in hits if each]
        return float(np.median(kls)) if kls else 0.0

    def kl_swapped(self, names: Sequence[str]) -> Floats:
        """The KL at each token with these tensors of the model in the source."""
        wanted = set(names)
        uses = [use for use, reads in self._model_reads.items() if reads[0].operand.base.name in wanted]
        return self._run([swap for use in uses for swap in self._swaps(use)])

    def kl_requantized(self, names: Sequence[str], ggml_type: GgmlType, shelf: Shelf) -> Floats:
        """The KL at each token with these tensors of the source quantized to a type."""
        swaps = []
        with contextlib.ExitStack() as stack:
            for name in names:
                tensor, reads = self._source.by_name[name], self._own_reads[name]
                devices = set(map(_device, reads))
                copies = {at: stack.enter_context(_weight(tensor, ggml_type, at)) for at in devices}
                blocks = shelf.blocks(name, ggml_type)
                for copy in copies.values():
                    write_bytes(copy, blocks)
                swaps += [_Swap(read, copies[_device(read)]) for read in reads]
            return self._run(swaps)

    def inputs(self) -> dict[str, Inputs]:
        """What each of the source's matrices is multiplied with in the first window. Experts are pooled."""
        products = {
            read.node: name
            for name, reads in self._own_reads.items()
            for read in reads
            if _retypable(read) and read.node.op != "GET_ROWS"
        }
        found = {}

        def see(node: Node) -> None:
            values = read_array(node.sources[1].address).astype(np.float32)
            on_host = node.device is None
            found[products[node]] = inputs_of(values.reshape(-1, values.shape[-1]), on_host=on_host)

        self._resident.context.observe(self._resident.windows[0].tokens, list(products), see)
        return found

    def _swaps(self, use: str) -> list[_Swap]:
        ours, theirs = self._source_reads.get(use, []), self._model_reads[use]
        if list(map(_signature, ours)) != list(map(_signature, theirs)):
            raise InputError(
                f"llama.cpp uses {use} in one way in {self._source.name} and in another in "
                f"{self._model.name}, so it can't be swapped. Their metadata describe different models."
            )
        if list(map(_device, ours)) != list(map(_device, theirs)):
            raise EngineError(
                f"llama.cpp puts {use} of {self._model.name} on another device than the source's, since the "
                f"GPU has no kernel for its type. Set {option('gpu_layers')} to 0."
            )
        return [_Swap(read, other.operand.address) for read, other in zip(ours, theirs, strict=True)]

    def _run(self, swaps: Sequence[_Swap]) -> Floats:
        windows = self._resident.windows
        try:
            return np.concatenate([_kl(window, self._scores(i, swaps)) for i, window in enumerate(windows)])
        finally:
            for read, replacement in swaps:
                _repoint(read.node.address, replacement, read.operand.address)

    def _scores(self, index: int, swaps: Sequence[_Swap]) -> TokenScores | None:
        resident, window = self._resident, self._resident.windows[index]
        if not swaps:
            return window.reference.clean
        first = min(swap.read.node_index for swap in swaps)
        cut = resident.replay.cut_before(first) if resident.replays else None
        if cut is None or window.recording is None:
            logits = self._full_pass(window, swaps)
            return self._scorer.score(index) if self._scorer else window.reference.score(logits)
        for read, replacement in swaps:
            _repoint(read.node.address, read.operand.address, replacement)
        resident.replay.run(window.recording, cut, rewired=True)
        if self._scorer:
            return self._scorer.score(index)
        return window.reference.score(resident.logits_in_place(window))

    def _full_pass(self, window: Window, swaps: Sequence[_Swap]) -> NDArray[np.float32]:
        """Decode a window with swaps, without replay.

        llama.cpp may build its graph anew for a decode, so each node is repointed just before its turn.
        """
        pending: dict[int, list[_Swap]] = defaultdict(list)
        for swap in swaps:
            pending[swap.read.node.address].append(swap)

        def before(_: int, address: int) -> bool:
            for read, replacement in pending.pop(address, ()):
                _repoint(address, read.operand.address, replacement)
                if replacement not in GgmlTensor.from_address(address).src:
                    pending[address].append(_Swap(read, replacement))
            return False

        logits = self._resident.context.decode_window(window.tokens, [Watcher(before)])
        if pending:
            raise EngineError(f"llama.cpp's graph for {self._source.name} changes from one pass to the next.")
        return logits


@contextlib.contextmanager
def _named(model: Model) -> Iterator[None]:
    try:
        yield
    except EngineError as error:
        raise EngineError(f"{model.name} can't be run: {error}") from None


def _reads(nodes: Sequence[Node], model: Model) -> dict[str, list[_Read]]:
    """The reads of each weight by its name. The head has its own name even when it is the embedding."""
    head_index = find_head(nodes, model.head)
    reads: dict[str, list[_Read]] = defaultdict(list)
    for index, node in enumerate(nodes):
        for operand in node.sources:
            if node.computed and operand.base.is_weight:
                use = HEAD if index == head_index else operand.base.name
                reads[use].append(_Read(index, node, operand))
    return dict(reads)


def _signature(read: _Read) -> tuple[object, ...]:
    return read.node.op, read.node.shape, read.operand.shape


def _device(read: _Read) -> int:
    """The device of a weight. The CPU is one, whether it holds a weight plain or repacked."""
    device: int = read.operand.device or ggml().backend_dev_by_type(CPU_DEVICE)
    return device


def _retypable(read: _Read) -> bool:
    return (
        read.node.op in _TAKE_ANY_TYPE and read.operand is read.node.sources[0] and not read.operand.view_of
    )


def _splits_alike(loaded: LoadedModel, probe: Probe, windows: Sequence[Window]) -> bool:
    own = token_windows(loaded, probe, at_least=0)
    return own == [window.tokens for window in windows]


def _repoint(node_address: int, old: int, new: int) -> None:
    node = GgmlTensor.from_address(node_address)
    node.src[:] = [new if source == old else source for source in node.src]
    # CUDA launches what it captured if a node's bytes, and its sources' places and strides, are unchanged.
    # Two types with blocks of one size, tried in turn in the same memory, must not pass for each other.
    node.padding = b"%08d" % GgmlTensor.from_address(new).type


def _kl(window: Window, scores: TokenScores | None) -> Floats:
    return np.full(len(window.tokens) - 1, np.nan) if scores is None else scores.kl


@contextlib.contextmanager
def _weight(like: Tensor, ggml_type: GgmlType, device: int) -> Iterator[int]:
    """The address of an unfilled tensor on a device."""
    context = ggml().init(InitParams(2 * ggml().tensor_overhead(), None, True))
    address = ggml().new_tensor_4d(context, ggml_type.id, *(*like.shape, 1, 1, 1)[:4])
    buffer_type = ggml().backend_dev_buffer_type(device)
    buffer = ggml().backend_alloc_ctx_tensors_from_buft(context, buffer_type)
    try:
        if not buffer:
            raise EngineError(f"There is no memory left to try {like.name} as {ggml_type.name}.")
        ggml().backend_buffer_set_usage(buffer, WEIGHTS_USAGE)
        yield address
    finally:
        ggml().backend_buffer_free(buffer)
        ggml().free(context)
