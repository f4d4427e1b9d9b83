"""A plain llama.cpp decode with one value changed by hand. It shares only the loader with the engine."""

import ctypes

import numpy as np

from faultscope.llamacpp.bindings import GgmlTensor, ggml, llama
from faultscope.llamacpp.structs import EvalCallback

GGML_TYPES = {"f32": 0, "f16": 1, "q4_0": 2, "q4_1": 3, "q5_0": 6, "q5_1": 7, "q8_0": 8, "iq4_nl": 20}
GGML_TYPES |= {"bf16": 30, "f8_e4m3": 43}
# From ggml-common.h: a block's bytes, and where its codes start.
BLOCKS = {
    "q8_0": (34, 2),
    "q4_0": (18, 2),
    "iq4_nl": (18, 2),
    "q4_1": (20, 4),
    "q5_0": (22, 6),
    "q5_1": (24, 8),
}


def flip(address, byte, bit):
    data = ctypes.c_uint8()
    ggml().backend_tensor_get(address, ctypes.addressof(data), byte + bit // 8, 1)
    data.value ^= 1 << bit % 8
    ggml().backend_tensor_set(address, ctypes.addressof(data), byte + bit // 8, 1)


class PlainDecoder:
    def __init__(self, loaded, n_tokens):
        self.settings, self.width = loaded.settings, loaded.vocabulary_size
        params = llama().llama_context_default_params()
        params.n_ctx = params.n_batch = params.n_ubatch = n_tokens
        params.n_threads = params.n_threads_batch = self.settings.threads
        params.flash_attn_type = int(self.settings.flash_attention)
        params.op_offload = False
        params.type_k = GGML_TYPES[self.settings.kv_type]
        if self.settings.flash_attention or self.settings.kv_type not in BLOCKS:
            params.type_v = params.type_k
        self.on_node, self.caches = None, {}
        self.callback = params.cb_eval = EvalCallback(
            lambda node, ask, _: self.on_node(node, ask) if self.on_node else False
        )
        self.context = llama().llama_init_from_model(loaded.handle, params)
        self.batch = llama().llama_batch_init(n_tokens, 0, 1)
        self.decode([0], 0, self.note_caches)
        self.clear()

    def note_caches(self, address, _):
        if owner := GgmlTensor.from_address(address).view_src:
            self.caches[GgmlTensor.from_address(owner).name.decode()] = owner
        return False

    def clear(self):
        llama().llama_memory_clear(llama().llama_get_memory(self.context), True)

    def decode(self, tokens, start, on_node=None):
        if not tokens:
            return np.empty((0, self.width), np.float32)
        batch, self.on_node = self.batch, on_node
        batch.n_tokens = len(tokens)
        for i, token in enumerate(tokens):
            batch.token[i], batch.pos[i], batch.n_seq_id[i], batch.logits[i] = token, start + i, 1, True
            batch.seq_id[i][0] = 0
        assert llama().llama_decode(self.context, batch) == 0
        return np.ctypeslib.as_array(llama().llama_get_logits(self.context), (len(tokens), self.width)).copy()

    def flipping_activation(self, fault):
        """A callback for a batch that starts with the token to strike. It strikes the first product."""
        done = []

        def on_node(address, asking):
            node = GgmlTensor.from_address(address)
            if asking:
                reads_it = node.src[0] and GgmlTensor.from_address(node.src[0]).name == fault.tensor.encode()
                return bool(reads_it) and not done and ggml().op_desc(address).startswith(b"MUL_MAT")
            part, index = divmod(fault.element, node.ne[0])
            flip(address, 4 * index + part * node.nb[1 if node.src[2] else 2], fault.bit)
            done.append(True)
            return True

        return on_node

    def flip_cached(self, fault):
        address = self.caches[f"cache_{fault.part[0]}_l{fault.layer}"]
        cache = GgmlTensor.from_address(address)
        row, kind = fault.position * cache.nb[1], self.settings.kv_type
        if fault.part == "value" and not self.settings.flash_attention:
            flip(address, (fault.element * cache.ne[1] + fault.position) * cache.nb[0], fault.bit)
        elif kind not in BLOCKS:
            flip(address, row + fault.element * cache.nb[0], fault.bit)
        else:
            (n_bytes, codes), (block, index) = BLOCKS[kind], divmod(fault.element, 32)
            start = row + block * n_bytes
            if fault.field:
                flip(address, start + {"d": 0, "m": 2}[fault.field], fault.bit)
            elif kind == "q8_0":
                flip(address, start + codes + index, fault.bit)
            elif fault.bit == 4:
                flip(address, start + codes - 4, index)
            else:
                flip(address, start + codes + index % 16, 4 * (index // 16) + fault.bit)

    def logits(self, tokens, *faults, struck=True):
        """For faults at different steps, in order."""
        self.clear()
        starts = [0, *(getattr(fault, "step", fault.position) for fault in faults), len(tokens)]
        pieces = [self.decode(tokens[: starts[1]], 0)]
        for fault, start, end in zip(faults, starts[1:], starts[2:], strict=False):
            cached = hasattr(fault, "part")
            if struck and cached:
                self.flip_cached(fault)
            on_node = self.flipping_activation(fault) if struck and not cached else None
            pieces.append(self.decode(tokens[start:end], start, on_node))
        return np.concatenate(pieces)


def both_ways(resident, faults):
    """For each fault: the measurement, and the logits and baseline of the engine and a plain decode."""
    from faultscope.engine.running import probe

    plain, results = PlainDecoder(resident.loaded, resident.probe.tokens), []
    for fault in faults:
        tokens = resident.windows[fault.window].tokens
        ours = [probe.logits(resident, fault, struck)[fault.window] for struck in (True, False)]
        theirs = [plain.logits(tokens, *fault.upsets, struck=struck) for struck in (True, False)]
        results.append((probe.measure(resident, fault), *ours, *theirs))
    return results


def timed_logits(resident, fault):
    """With the weights patched for one batch alone."""
    from faultscope.faults import Fault

    tokens, plain = resident.windows[0].tokens, PlainDecoder(resident.loaded, resident.probe.tokens)
    start, end = fault.step, fault.step + (fault.duration or len(tokens))
    before = plain.decode(tokens[:start], 0)
    with resident.weights.patched(resident.weights.hit_by(Fault.of(fault.bits))):
        during = plain.decode(tokens[start:end], start)
    return np.concatenate([before, during, plain.decode(tokens[end:], end)])
