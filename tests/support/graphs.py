"""What llama.cpp's graph really reads and does, beside what we expect. These run in a worker."""

from collections import defaultdict

import numpy as np

from faultscope.engine import Probe, probe_text
from faultscope.engine.resident import Resident
from faultscope.faults import Fault
from faultscope.layout.bitmap import BitSet, bit_groups
from faultscope.layout.container import open_model
from faultscope.llamacpp.graph import read_array
from faultscope.risk import RiskMap, load_coefficients
from faultscope.risk.body import FEATURES
from faultscope.risk.survey import survey


def _resident(path, settings, windows=1):
    return Resident(open_model(path), Probe(text=probe_text(None), tokens=24, windows=windows), settings)


def bytes_read_for_a_token(path, settings):
    """By tensor, from the operations that read it."""
    resident = _resident(path, settings)
    read = dict.fromkeys(resident.model.by_name, 0)
    for weight in resident.weights.all:
        for node in (resident.nodes[index] for index in weight.readers):
            n_bytes = 0 if node.op == "GET_ROWS" else weight.tensor.n_bytes
            if node.op in ("MUL_MAT_ID", "ADD_ID"):
                n_bytes = n_bytes * node.sources[2].shape[0] // weight.tensor.shape[-1]
            read[weight.tensor.name] = max(read[weight.tensor.name], n_bytes)
    return read


def least_probabilities(path, settings):
    """By tensor, the least of its groups' mean probabilities; and the tensors that fall back."""
    resident = _resident(path, settings)
    risks, least = RiskMap(resident.model, survey(resident), load_coefficients()), {}
    for group in (group for group in bit_groups(resident.model) if group.tensor):
        mean = float(np.mean(risks.probabilities(group)))
        least[group.tensor.name] = np.minimum(mean, least.get(group.tensor.name, 1))
    return least, risks.fallback_tensors


def _last_stream(resident, fault):
    norm = next(node for node in reversed(resident.nodes) if node.op in ("NORM", "RMS_NORM"))
    seen = []
    with resident.weights.patched(resident.weights.hit_by(fault)):
        for window in resident.windows:
            resident.context.observe(
                window.tokens, norm.sources, lambda node: seen.append(read_array(node.address))
            )
    return np.concatenate(seen).astype(np.float64)


def expected_over_measured_moves(path, settings, rank, windows=1):
    """By role, for flips of one bit of the scales' exponents in the last layer that has that role."""
    resident, rng = _resident(path, settings, windows), np.random.default_rng(0)
    risks = RiskMap(resident.model, survey(resident), load_coefficients())
    groups = {
        group.role: group
        for group in bit_groups(resident.model)
        if group.bit_class == "scale_exponent" and group.rank == rank and group.layer is not None
        if group.tensor.name not in risks.unread_tensors
    }
    clean, ratios = _last_stream(resident, Fault.of([])), defaultdict(list)
    for role, group in groups.items():
        flips = risks.examples(role, dict.fromkeys(BitSet([group.run]).draw(n=7, rng=rng), False))
        for bit, features in zip(flips.bits, flips.features.T, strict=True):
            change = _last_stream(resident, Fault.of([bit])) - clean
            # A move counts twice: as it is, and as the norm's gains weigh it.
            measured = np.sqrt(2 * np.mean(np.square(change).sum(-1) / np.square(clean).sum(-1)))
            expected = np.exp(features[FEATURES.index("log_move_last")])
            if not features[FEATURES.index("overflows")] and measured > 0:
                ratios[role].append(min(expected, 100) / min(measured, 100))
    return {role: float(np.median(each)) for role, each in ratios.items()}
