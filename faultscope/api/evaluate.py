"""Perplexity, and divergence from another file."""

from faultscope.container import open_model
from faultscope.engine import Probe, Settings, probe_text
from faultscope.engine.metrics.perplexity import Evaluation, Protocol, evaluate_models
from faultscope.engine.types import DEFAULT_TOKENS
from faultscope.errors import InputError
from faultscope.files import StrPath


def evaluate(
    model: StrPath,
    *,
    against: StrPath | None = None,
    text: StrPath | None = None,
    tokens: int = DEFAULT_TOKENS,
    ctx: int | None = None,
    chunks: int | None = None,
    threads: int | None = None,
    gpu_layers: int = 0,
) -> Evaluation:
    """Score a model on the probe or, with `ctx`, by llama-perplexity's protocol on `chunks` of the text."""
    probe = Probe(text=probe_text(text), tokens=tokens)
    if ctx is None and chunks is not None:
        raise InputError("--chunks counts chunks of --ctx tokens, so give --ctx too.")
    if ctx is not None and tokens != DEFAULT_TOKENS:
        raise InputError("--ctx replaces the probe, so give either --ctx or --tokens.")
    protocol = Protocol.of_probe(tokens) if ctx is None else Protocol.of_chunks(ctx, chunks)
    settings = Settings(threads=threads, gpu_layers=gpu_layers)
    base = None if against is None else open_model(against)
    return evaluate_models(open_model(model), base, probe.text, protocol, settings)
