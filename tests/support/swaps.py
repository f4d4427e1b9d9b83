"""Swapped tensors beside real files, both run in one worker."""

from faultscope.attribution.swap import Swapper
from faultscope.container import open_model
from faultscope.engine.types import make_probe
from faultscope.engine.windows import token_windows
from faultscope.llamacpp.runtime import Context, LoadedModel
from faultscope.quants import type_by_name
from tests.support.oracle import SETTINGS, plain_scores

PROBE = make_probe(tokens=24, windows=2)


def swapped_and_real(model, source, files):
    """For each real file and the names changed in it: each token's KL by swapping, and by loading it."""
    swapper = Swapper(open_model(model), open_model(source), PROBE, SETTINGS)
    clean = _logits(source)
    return [(swapper.kl_swapped(names), _real_kl(path, clean)) for path, names in files.items()]


def requantized_and_real(source, path, name, kind):
    swapper = Swapper(open_model(source), open_model(source), PROBE, SETTINGS)
    return swapper.kl_requantized([name], type_by_name(kind), {}), _real_kl(path, _logits(source))


def _real_kl(path, source_logits):
    pairs = zip(_logits(path), source_logits, strict=True)
    return [kl for (logits, tokens), (clean, _) in pairs for kl in plain_scores(logits, clean, tokens)[1]]


def _logits(path):
    with LoadedModel([path], SETTINGS) as loaded:
        found = []
        for tokens in token_windows(loaded, PROBE.text, PROBE.tokens, PROBE.windows, at_least=1):
            with Context(loaded, len(tokens)) as context:
                found.append((context.decode(tokens).copy(), tokens))
        return found
