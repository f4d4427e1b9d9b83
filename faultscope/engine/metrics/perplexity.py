"""Perplexity of a whole file, and its divergence from another, one window at a time in a worker."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
import numpy as np

from faultscope.container import Model
from faultscope.engine.metrics.logits import Floats, Reference
from faultscope.engine.runnable import require_runnable, start_timeout_s
from faultscope.engine.types import saturating_exp
from faultscope.engine.windows import token_windows
from faultscope.errors import EngineError, InputError
from faultscope.llamacpp.bindings import ggml
from faultscope.llamacpp.machine import CPU_DEVICE, describe_device, gpu_devices
from faultscope.llamacpp.process import Worker
from faultscope.llamacpp.runtime import Context, LoadedModel, RefusedError
from faultscope.llamacpp.settings import Settings
from faultscope.progress import progress_bar

MAX_CONTEXT = 1 << 18
_CHUNK_BATCH = 512


class Evaluation(msgspec.Struct, frozen=True, kw_only=True):
    model: str
    ppl: float | None
    """None if the logits are not finite."""
    ppl_error: float | None
    """One standard error, treating tokens as independent, as llama-perplexity does."""
    tokens_scored: int
    chunks: int
    backend: str
    base: str | None = None
    ppl_base: float | None = None
    ppl_ratio: float | None = None
    ppl_ratio_error: float | None = None
    kl_mean: float | None = None
    """KL(base || model) in nats, over the whole vocabulary."""
    top1_changed: int | None = None


@dataclass(frozen=True)
class Protocol:
    length: int
    count: int | None
    first_scored: int
    """The first position whose prediction counts."""
    n_batch: int

    @staticmethod
    def of_probe(tokens: int) -> "Protocol":
        return Protocol(tokens, 1, 0, tokens)

    @staticmethod
    def of_chunks(ctx: int, chunks: int | None) -> "Protocol":
        """llama-perplexity's: the second half of each chunk is scored."""
        if not 4 <= ctx <= MAX_CONTEXT:
            raise InputError(f"--ctx must be from 4 to {MAX_CONTEXT:,}, not {ctx:,}.")
        if chunks is not None and chunks < 1:
            raise InputError(f"--chunks must be at least 1, not {chunks}.")
        return Protocol(ctx, chunks, ctx // 2, min(ctx, _CHUNK_BATCH))


def evaluate_models(
    model: Model, base: Model | None, text: str, protocol: Protocol, settings: Settings
) -> Evaluation:
    models = [model] if base is None else [model, base]
    for each in models:
        require_runnable(each, protocol.length)
    timeout_s = sum(start_timeout_s(each, protocol.length) for each in models)
    with Worker() as worker:
        windows, backend = worker.call(
            _load, models, text, protocol, settings, timeout_s=timeout_s + len(text) / 1e4
        )
        parts = []
        with progress_bar("evaluating", total=len(windows), unit="chunk") as bar:
            for tokens in windows:
                parts.append(worker.call(_score, tokens, protocol, timeout_s=timeout_s))
                bar.update()
    nll, base_nll, kl, top_changed = np.hstack(parts)
    ppl, ppl_error = _exp_of_mean(nll)
    alone = Evaluation(
        model=model.name,
        ppl=ppl,
        ppl_error=ppl_error,
        tokens_scored=len(nll),
        chunks=len(parts),
        backend=backend,
    )
    if base is None:
        return alone
    ratio, ratio_error = _exp_of_mean(nll - base_nll)
    return msgspec.structs.replace(
        alone,
        base=base.name,
        ppl_base=_exp_of_mean(base_nll)[0],
        ppl_ratio=ratio,
        ppl_ratio_error=ratio_error,
        kl_mean=None if ratio is None else float(kl.mean()),
        top1_changed=None if ratio is None else int(top_changed.sum()),
    )


def _exp_of_mean(values: Floats) -> tuple[float | None, float | None]:
    if not np.isfinite(values).all():
        return None, None
    value = saturating_exp(float(values.mean()))
    error = value * math.sqrt(values.var() / (len(values) - 1)) if len(values) > 1 else math.inf
    return value, error if math.isfinite(error) else None


_contexts: list[Context] = []


def _load(
    models: Sequence[Model], text: str, protocol: Protocol, settings: Settings
) -> tuple[list[list[int]], str]:
    seen = []
    for model in models:
        try:
            loaded = LoadedModel(model.paths, settings, mapped=True)
            windows = token_windows(loaded, text, protocol.length, protocol.count, at_least=1)
            _contexts.append(Context(loaded, protocol.length, n_batch=protocol.n_batch))
        except RefusedError as error:
            raise EngineError(f"{model.name} can't be run: {error}") from None
        seen.append((loaded.vocabulary_size, windows))
    if seen[0] != seen[-1]:
        raise InputError(
            f"{models[0].name} and {models[-1].name} have different vocabularies or split the text into "
            "different tokens, so their predictions can't be compared. Evaluate each alone."
        )
    device = gpu_devices()[0] if settings.gpu_layers else ggml().backend_dev_by_type(CPU_DEVICE)
    return windows, describe_device(device)[0]


def _score(tokens: list[int], protocol: Protocol) -> Floats:
    """Four rows: the model's and the base's log-loss, KL, and changed top tokens. NaN where unknown."""
    for context in _contexts:
        context.clear()
    scores = np.full((4, len(tokens) - 1), np.nan)
    for start in range(0, len(tokens), protocol.n_batch):
        batch = tokens[start : start + protocol.n_batch]
        first = min(max(protocol.first_scored - start, 0), len(batch) - 1)
        targets = tokens[start + first + 1 : start + len(batch) + 1]
        place = slice(start + first, start + first + len(targets))
        logits = [context.decode(batch, position=start, logits_from=first) for context in _contexts]
        for row, values in enumerate(logits):
            if np.isfinite(values).all():
                reference = Reference(values, targets)
                scores[row, place] = reference.clean.nll
                if row and (against := reference.score(logits[0])):
                    scores[2:, place] = against.kl, against.top_changed
    return scores[:, protocol.first_scored :]
