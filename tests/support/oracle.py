"""The slow, plain way to run a fault, which the engine is held against."""

import os

import numpy as np

from faultscope.engine import Settings
from faultscope.engine.metrics.device import DeviceScorer
from faultscope.faults import write_copy
from faultscope.llamacpp.backend import F32, Backend, Workspace
from faultscope.llamacpp.graph import read_array, write_bytes
from faultscope.llamacpp.machine import drop_accelerators, gpu_devices
from faultscope.llamacpp.runtime import Context, LoadedModel

SETTINGS = Settings(threads=1, gpu_layers=int(os.environ.get("FAULTSCOPE_TEST_GPU_LAYERS", "0")))


def _decode(paths, windows, settings):
    drop_accelerators()
    with LoadedModel(paths, settings) as model:
        logits = []
        for tokens in windows:
            with Context(model, len(tokens)) as context:
                logits.append(context.decode(tokens).copy())
        return logits


def fresh_logits(model, fault, windows, settings, folder, worker):
    """Each window's logits from a new load of a written copy."""
    paths = write_copy(model, fault, folder / "faulty", force=True)
    return worker.call(_decode, paths, windows, settings)


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def plain_scores(logits, clean_logits, tokens):
    """Log-loss, KL and changed top tokens for each scored position, in float64."""
    faulty, clean = log_softmax(logits[:-1]), log_softmax(clean_logits[:-1])
    rows = np.arange(len(faulty))
    changed = faulty[rows, clean.argmax(axis=1)] < faulty.max(axis=1)
    return -faulty[rows, tokens[1:]], (np.exp(clean) * (clean - faulty)).sum(axis=1), changed


def assert_close(actual, expected):
    assert np.all(np.abs(actual - expected) <= 1e-4 * np.maximum(1, np.abs(expected)))


def windows_of(resident):
    return [window.tokens for window in resident.windows]


def trial_logits(resident, fault):
    """The method and scores of a trial, and the logits that its last window left in the graph."""
    scores, method = resident.trial(resident.weights.hit_by(fault))
    return method, scores, read_array(resident.nodes[-1].address)[0, 0]


def scored_both_ways(resident, faults):
    """For each fault and window: the device's scores, then numpy's."""
    scorer, pairs = resident.device_scorer(), []
    for fault in faults:
        with resident.weights.patched(resident.weights.hit_by(fault)):
            for index, window in enumerate(resident.windows):
                resident.context.decode_window(window.tokens)
                logits = read_array(resident.nodes[-1].address)[0, 0]
                pairs.append((scorer.score(index), window.reference.score(logits)))
    return pairs


def scored_on_device(logits, reference):
    backend, space = Backend(gpu_devices()[0] if SETTINGS.gpu_layers else None, 1), Workspace()
    address = space.matrix(F32, *logits.shape[::-1])
    space.allocate(backend.buffer_type)
    write_bytes(address, logits)
    return DeviceScorer(address, [reference], backend).score(0)
