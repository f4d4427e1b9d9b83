"""A model that stays loaded, and the cheapest exact way to run each fault on it."""

import contextlib
import hashlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from faultscope.base.errors import EngineError
from faultscope.engine.methods.head import MAX_ROWS, HeadShortcut, find_head, is_columnwise
from faultscope.engine.methods.reload import ScratchCopy
from faultscope.engine.methods.replay import Recording, Replay
from faultscope.engine.metrics.device import DeviceScorer
from faultscope.engine.metrics.logits import Reference, TokenScores, pooled
from faultscope.engine.runnable import require_causal, require_predictions
from faultscope.engine.types import Baseline, Method, Probe, Sharing
from faultscope.engine.weights import Hits, Weight, Weights
from faultscope.engine.windows import fitted_probe, probe_use, token_windows
from faultscope.faults import Fault
from faultscope.layout.container import Model
from faultscope.llamacpp.backend import Backend
from faultscope.llamacpp.bindings import llama, loaded_build, versions
from faultscope.llamacpp.graph import Node, Trace, as_array, read_array, read_bytes
from faultscope.llamacpp.machine import describe_device, drop_accelerators, usable_cores
from faultscope.llamacpp.runtime import LoadedModel
from faultscope.llamacpp.settings import Settings
from faultscope.llamacpp.sharing import SharedRepacking
from faultscope.llamacpp.watched import WatchedContext

_BY_COST: tuple[Method, ...] = ("unread", "head", "replay", "full_pass")


@dataclass(frozen=True)
class Window:
    tokens: list[int]
    reference: Reference
    inputs: dict[int, NDArray[np.uint8]]
    recording: Recording | None


class Resident:
    """A loaded model with its clean pass over a probe. It lives in a worker, behind an `Engine`."""

    def __init__(
        self,
        model: Model,
        probe: Probe,
        settings: Settings,
        few_faults: bool = False,
        sharing: Sharing | None = None,
    ) -> None:
        self.model = model
        self.kept_logits: dict[bytes, list[NDArray[np.float32]]] = {}
        """The last fault's, which all its metrics share."""
        # Replay and the shortcuts compute with ggml's own kernels, so every other pass must too.
        self._set_aside = drop_accelerators()
        repacking = SharedRepacking(sharing.repacked) if sharing and sharing.repacked else None
        self.loaded = LoadedModel(model.paths, settings, mapped=sharing is not None, sharing=repacking)
        self.probe = probe = fitted_probe(self.loaded, probe)
        texts = token_windows(self.loaded, probe, at_least=probe.windows)
        self.context = WatchedContext(self.loaded, probe.tokens)
        require_causal(model, self.context)
        self.windows: list[Window] = []
        self._pass_s = 0.0
        self._unrecorded: list[Trace] = []
        self._passes_forgone = 0.0
        """What replay would have saved so far, while it is not proved."""
        for tokens in texts:
            started = time.perf_counter()
            trace, logits = self.context.trace(tokens)
            self._pass_s += time.perf_counter() - started - trace.seconds
            if not np.isfinite(logits).all():
                raise EngineError(
                    "its logits are not finite even without a fault. Run `faultscope check` on it."
                )
            require_predictions(model, logits)
            if not self.windows:
                self.nodes = trace.nodes
                self.head_index = find_head(self.nodes, model.head)
                self.backend = Backend(self.nodes[-1].device, settings.threads or usable_cores())
                self.replay = Replay(self.nodes, self.backend, self.context.clear, self.head_index)
            self._unrecorded.append(trace)
            self.windows.append(Window(tokens, Reference(logits, tokens[1:]), trace.inputs, None))
        self.weights = Weights(model, self.nodes, self.backend, repacking.buffers if repacking else set())
        self.replays = False
        self._head: HeadShortcut | None = None
        self._scorer: DeviceScorer | None = None
        if not few_faults:
            self.prove_replay()

    def prove_replay(self) -> None:
        """Record the clean pass and prove replay and the head shortcut, once. It takes a pass."""
        if not self._unrecorded:
            return
        self.windows = [
            replace(window, recording=self.replay.record(trace, window.reference.logits))
            for window, trace in zip(self.windows, self._unrecorded, strict=True)
        ]
        self._unrecorded = []
        self.replays = all(window.recording for window in self.windows)
        self._head = self._proven_head()
        if self.replays and not self.backend.on_host:
            self._scorer = self.device_scorer()

    @contextlib.contextmanager
    def with_fault(self, fault: Fault) -> Iterator[LoadedModel]:
        """This model with the fault written in, or else a real load of a copy that has it."""
        hits = self.weights.hit_by(fault)
        if hits is None:
            with self.reloaded(fault) as loaded:
                yield loaded
        else:
            with self.weights.patched(hits):
                yield self.loaded

    def reloaded(
        self, fault: Fault, *, vocabulary_only: bool = False
    ) -> contextlib.AbstractContextManager[LoadedModel]:
        """A real load of a faulty copy. Raises RefusedError if llama.cpp won't have it."""
        working_bytes = 8 * self.windows[0].reference.logits.nbytes
        return self._scratch.loaded(fault, working_bytes=working_bytes, vocabulary_only=vocabulary_only)

    @cached_property
    def _scratch(self) -> ScratchCopy:
        return ScratchCopy(self.model, self.loaded.settings)

    def tokens(self) -> list[list[int]]:
        """Each window's tokens."""
        return [window.tokens for window in self.windows]

    def tensors_read(self) -> frozenset[str]:
        """The names of the tensors that the graph reads."""
        return frozenset(weight.tensor.name for weight in self.weights.all)

    def device_scorer(self) -> DeviceScorer:
        """A scorer that works where the logits lie. On a GPU it is the one that trials use."""
        return self._scorer or DeviceScorer(
            self.nodes[-1].address, [window.reference for window in self.windows], self.backend
        )

    def trial(self, hits: Hits) -> tuple[list[TokenScores | None], Method]:
        """Each window's scores, and the costliest method that any of them needed."""
        self._prove_if_it_repays(hits)
        done: list[tuple[Method, TokenScores | None]] = []
        pending = {}
        for index, window in enumerate(self.windows):
            first = self.first_changed(window, hits)
            if first == self.head_index and self._takes_shortcut(hits):
                done.append(("head", self._by_shortcut(window, hits)))
            else:
                done.append(("unread", window.reference.clean))
                if first < len(self.nodes):
                    pending[index] = first
        with self.weights.patched(hits if pending else ()):
            for index, first in pending.items():
                done[index] = self._recompute(index, first)
        return [scores for _, scores in done], max((method for method, _ in done), key=_BY_COST.index)

    def count_saving(self, n_passes: float) -> None:
        """Note what replay would save the next trial, and prove it once that adds up to a pass."""
        self._passes_forgone += n_passes
        if self._passes_forgone >= 1:
            self.prove_replay()

    def _prove_if_it_repays(self, hits: Hits) -> None:
        """Prove replay once it would have saved a pass, or at once if the head shortcut may apply."""
        if not (self._unrecorded and hits):
            return
        firsts = [min(self._first_reader(window, *hit) for hit in hits) for window in self.windows]
        past_layers = max(firsts) >= (self.head_index or len(self.nodes))
        self.count_saving(1 if past_layers else sum(firsts) / len(firsts) / len(self.nodes))

    def logits(self, hits: Hits) -> list[NDArray[np.float32]]:
        """A copy of each window's logits with a fault."""
        self._prove_if_it_repays(hits)
        with self.weights.patched(hits):
            return [self._logits_from(window, self.first_changed(window, hits)) for window in self.windows]

    def _logits_from(self, window: Window, first_node: int) -> NDArray[np.float32]:
        if first_node == len(self.nodes):
            return window.reference.logits.copy()
        if not self._replayed(window, first_node):
            return self.context.decode_window(window.tokens).copy()
        return read_bytes(self.nodes[-1].address).view(np.float32).reshape(window.reference.logits.shape)

    def _replayed(self, window: Window, first_node: int) -> bool:
        """Recompute the graph from before a node, and say whether replay could."""
        cut = self.replay.cut_before(first_node) if self.replays else None
        if cut is None or window.recording is None:
            return False
        self.replay.run(window.recording, cut)
        return True

    def first_changed(self, window: Window, hits: Hits) -> int:
        """The first node whose result a fault can change, or the number of nodes if there is none."""
        firsts = (
            self._first_reader(window, weight, fault) if self.replays else weight.readers[0]
            for weight, fault in hits
        )
        return min(firsts, default=len(self.nodes))

    def _first_reader(self, window: Window, weight: Weight, fault: Fault) -> int:
        """The first node that reads a weight's faulty part. A lookup reads only the rows that it fetches."""
        for index in weight.readers:
            node = self.nodes[index]
            if not (node.op == "GET_ROWS" and node.sources[0] in weight.copies):
                return index
            ids = node.sources[1].address
            if (
                ids not in window.inputs
                or np.isin(weight.rows(fault), as_array(ids, window.inputs[ids])).any()
            ):
                return index
        return len(self.nodes)

    def _recompute(self, index: int, first_node: int) -> tuple[Method, TokenScores | None]:
        window = self.windows[index]
        if not self._replayed(window, first_node):
            logits = self.context.decode_window(window.tokens)
            return "full_pass", self._scorer.score(index) if self._scorer else window.reference.score(logits)
        if self._scorer:
            return "replay", self._scorer.score(index)
        return "replay", window.reference.score(self.logits_in_place(window))

    def logits_in_place(self, window: Window) -> NDArray[np.float32]:
        """What a replay on the host has just produced, valid until the next."""
        memory = np.ctypeslib.as_ctypes_type(np.float32) * window.reference.logits.size
        in_place = np.ctypeslib.as_array(memory.from_address(self.nodes[-1].struct.data))
        return in_place.reshape(window.reference.logits.shape)

    def head_input(self, window: Window) -> NDArray[np.uint8] | None:
        if self.head_index not in self.replay.cuts or window.recording is None:
            return None
        live = window.recording[self.replay.cuts.index(self.head_index)]
        return live.get(self.nodes[self.head_index].sources[1].address)

    def _proven_head(self) -> HeadShortcut | None:
        if not self.replays or self.head_index is None or self.model.head is None:
            return None
        activations, tail = self.head_input(self.windows[0]), self.nodes[self.head_index :]
        if activations is None or not is_columnwise(tail):
            return None
        head = HeadShortcut(self.model, self.model.head, tail, self.backend)
        return head if head.agrees(activations, self.windows[0].reference.logits) else None

    def _takes_shortcut(self, hits: Hits) -> bool:
        in_head = (weight.rows(fault) for weight, fault in hits if weight.tensor is self.model.head)
        return self._head is not None and len(next(in_head)) <= MAX_ROWS

    def _by_shortcut(self, window: Window, hits: Hits) -> TokenScores | None:
        weight, fault = next(hit for hit in hits if hit[0].tensor is self.model.head)
        activations, rows = self.head_input(window), weight.rows(fault)
        assert self._head is not None and activations is not None
        return window.reference.score_columns(rows, self._head.change(activations, rows, fault))

    def baseline(self) -> Baseline:
        digest = hashlib.sha256()
        for window in self.windows:
            digest.update(window.reference.logits.data)
        nll = pooled([window.reference.clean for window in self.windows], "unread").nll
        assert nll is not None
        experts, experts_used = self._count_experts()
        text_used = probe_use(self.loaded, self.probe)
        notes = text_used.notes
        if self._set_aside:
            notes.append(
                f"This build's {' and '.join(self._set_aside)} was set aside: faults run on ggml's own "
                "kernels, as generation does."
            )
        if not self.replays and not self._unrecorded:
            notes.append("Replay does not reproduce this model's logits, so every trial takes a full pass.")
        if self.probe.tokens > (self.model.hyperparameter("context_length") or self.probe.tokens):
            notes.append("The probe is longer than the context that the model was trained on.")
        return Baseline(
            nll=nll,
            tokens_scored=len(self.windows) * (self.probe.tokens - 1),
            logits_sha256=digest.hexdigest(),
            backend=describe_device(self.backend.device)[0],
            device=describe_device(self.backend.device)[1],
            cpu_features=llama().llama_print_system_info().decode().strip(" |"),
            versions=versions(),
            llama_cpp=loaded_build(),
            replay=self.replays,
            head_shortcut=self._head is not None,
            pass_s=self._pass_s,
            vocabulary_size=self.loaded.vocabulary_size,
            tokens_used=len({token for window in self.windows for token in window.tokens}),
            experts=experts,
            experts_used=experts_used,
            notes=notes,
            text_used=text_used,
        )

    def _count_experts(self) -> tuple[int, int]:
        """How many experts there are, and how many the probe uses. A layer's products share one choice."""
        routed = {node.sources[2]: node for node in self.nodes if node.computed and node.op == "MUL_MAT_ID"}
        if not routed:
            return 0, 0
        used: set[tuple[int, int]] = set()

        def see(node: Node) -> None:
            used.update(
                (node.address, expert) for expert in read_array(node.sources[2].address).ravel().tolist()
            )

        for window in self.windows:
            self.context.observe(window.tokens, list(routed.values()), see)
        return sum(node.sources[0].shape[2] for node in routed.values()), len(used)
