"""Swapped tensors beside real files, both run in one worker."""

import contextlib
from unittest.mock import patch

from faultscope.attribution.shelf import Shelf
from faultscope.attribution.swap import Swapper
from faultscope.engine.metrics.logits import Reference
from faultscope.engine.types import make_probe
from faultscope.engine.windows import token_windows
from faultscope.layout.container import open_model
from faultscope.llamacpp.runtime import Context, LoadedModel
from tests.support.oracle import SETTINGS, plain_scores

PROBE = make_probe(tokens=24, windows=2)


def swapped_and_real(model, source, files, on_device=False):
    """For each real file and the names changed in it: each token's KL by swapping, and by loading it."""
    swapper = Swapper(open_model(model), open_model(source), PROBE, SETTINGS, on_device=on_device)
    clean = _logits(source)
    off_limits = patch.object(Reference, "score", side_effect=AssertionError("Scored on the host."))
    with off_limits if on_device else contextlib.nullcontext():
        return [(swapper.kl_swapped(names), _real_kl(path, clean)) for path, names in files.items()]


def requantized_and_real(source, files, name):
    """The same for one tensor of the source, tried in turn in the type that each real file has it in."""
    swapper = Swapper(open_model(source), open_model(source), PROBE, SETTINGS)
    kinds, clean = [open_model(path).by_name[name].type for path in files], _logits(source)
    shelf = Shelf.of(open_model(source), open_model(source), {}, SETTINGS)
    tried = [swapper.kl_requantized([name], kind, shelf) for kind in kinds]
    return [(kl, _real_kl(path, clean)) for kl, path in zip(tried, files, strict=True)]


def _real_kl(path, source_logits):
    pairs = zip(_logits(path), source_logits, strict=True)
    return [kl for (logits, tokens), (clean, _) in pairs for kl in plain_scores(logits, clean, tokens)[1]]


def _logits(path):
    with LoadedModel([path], SETTINGS) as loaded:
        found = []
        for tokens in token_windows(loaded, PROBE, at_least=1):
            with Context(loaded, len(tokens)) as context:
                found.append((context.decode(tokens).copy(), tokens))
        return found
