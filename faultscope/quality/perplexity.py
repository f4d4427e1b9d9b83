"""Perplexity of a whole file, its divergence from another, and limits on both."""

import math
from collections.abc import Mapping
from typing import Literal

import msgspec
import numpy as np

from faultscope.base.arrays import Floats
from faultscope.engine.types import TextUse, saturating_exp
from faultscope.llamacpp.builds import Build
from faultscope.quality.scoring import Scored
from faultscope.stats.interval import Interval
from faultscope.stats.serial import positive_interval, share_interval, standard_error

GatedKey = Literal["kl_mean", "ppl_ratio", "accuracy"]


class Gate(msgspec.Struct, frozen=True, kw_only=True):
    """A limit on one figure: lower for accuracy, upper otherwise. One that is not finite fails it."""

    key: GatedKey
    limit: float
    value: float | None
    passed: bool


class Evaluation(msgspec.Struct, frozen=True, kw_only=True):
    model: str
    ppl: float | None
    """None if the logits are not finite."""
    ppl_error: float | None
    """One standard error, treating tokens as independent, as llama-perplexity does."""
    tokens_scored: int
    chunks: int
    text_used: TextUse | None = None
    chat: bool = False
    """Whether replies in conversations were scored. Each is one of the `chunks`."""
    template_error: str | None = None
    """Why the model has no figures, if its chat template fails where the base's works."""
    backend: str
    base: str | None = None
    ppl_base: float | None = None
    ppl_ratio: float | None = None
    ppl_ratio_error: float | None = None
    kl_mean: float | None = None
    """KL(base || model) in nats, over the whole vocabulary."""
    top1_changed: int | None = None
    kl_error: float | None = None
    """One standard error, allowing for neighbouring tokens being alike."""
    kl_low: float | None = None
    kl_high: float | None = None
    """With `kl_low`, the 95% interval of `kl_mean`."""
    kl_median: float | None = None
    kl_p90: float | None = None
    kl_p99: float | None = None
    kl_p999: float | None = None
    kl_max: float | None = None
    top1_agreement: Interval | None = None
    """The share of positions where the base's top token is still the top one."""
    bits_per_byte: float | None = None
    """The log-loss for each byte of text, which unlike perplexity doesn't depend on the size of a token."""
    gates: list[Gate] = []
    passed: bool = True
    """False if any gate failed."""
    notes: list[str] = []
    llama_cpp: Build | None = None


def summarize(model: str, base: str | None, scored: Scored) -> Evaluation:
    nll, base_nll, kl, top_changed = scored.tokens
    ppl, ppl_error = _exp_of_mean(nll)
    ratio, ratio_error = _exp_of_mean(nll - base_nll)
    has_bytes = ppl is not None and scored.n_text_bytes
    result = Evaluation(
        model=model,
        ppl=ppl,
        ppl_error=ppl_error,
        tokens_scored=len(nll),
        chunks=scored.n_windows,
        text_used=scored.text_used,
        chat=scored.chat,
        template_error=scored.template_error,
        backend=scored.backend,
        llama_cpp=scored.llama_cpp,
        base=base,
        ppl_base=_exp_of_mean(base_nll)[0],
        ppl_ratio=ratio,
        ppl_ratio_error=ratio_error,
        bits_per_byte=float(nll.sum()) / math.log(2) / scored.n_text_bytes if has_bytes else None,
        notes=scored.text_used.notes + scored.notes,
    )
    if not np.isfinite(kl).all():
        return result
    interval = positive_interval(kl)
    median, p90, p99, p999 = np.quantile(kl, [0.5, 0.9, 0.99, 0.999]).tolist()
    return msgspec.structs.replace(
        result,
        kl_mean=interval.estimate,
        kl_error=standard_error(kl),
        kl_low=interval.low,
        kl_high=interval.high,
        kl_median=median,
        kl_p90=p90,
        kl_p99=p99,
        kl_p999=p999,
        kl_max=float(kl.max()),
        top1_changed=int(top_changed.sum()),
        top1_agreement=share_interval(1 - top_changed),
    )


def gated(result: Evaluation, limits: Mapping[GatedKey, float]) -> Evaluation:
    gates = []
    for key, limit in limits.items():
        value = getattr(result, key)
        gates.append(Gate(key=key, limit=limit, value=value, passed=value is not None and value <= limit))
    return msgspec.structs.replace(result, gates=gates, passed=all(gate.passed for gate in gates))


def _exp_of_mean(values: Floats) -> tuple[float | None, float | None]:
    if not np.isfinite(values).all():
        return None, None
    value = saturating_exp(float(values.mean()))
    error = value * math.sqrt(values.var() / (len(values) - 1)) if len(values) > 1 else math.inf
    return value, error if math.isfinite(error) else None
