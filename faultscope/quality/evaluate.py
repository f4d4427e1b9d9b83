"""Perplexity, divergence from another file, and which of several files is closest to it."""

import itertools
import math
import os
import re
from collections.abc import Sequence
from typing import Any, Unpack, overload

from faultscope.base.arguments import as_list, checked, given_among
from faultscope.base.errors import EngineError, InputError, option
from faultscope.base.files import StrPath
from faultscope.base.system import system
from faultscope.engine.options import ProbeOptions, TaskOptions
from faultscope.layout.container import open_model
from faultscope.llamacpp.builds import on_build
from faultscope.llamacpp.settings import settings_of
from faultscope.quality.accuracy import TaskEvaluation
from faultscope.quality.evaluate_tasks import evaluate_tasks
from faultscope.quality.perplexity import Evaluation, GatedKey, gated, summarize
from faultscope.quality.protocol import Protocol, ScoringOptions
from faultscope.quality.ranking import Ranking, rank
from faultscope.quality.scoring import score_models
from faultscope.tasks import optional_tasks

MAX_MODELS = 256
MIN_GATED_TOKENS = 100
"""llama-perplexity sums up no fewer either."""


class EvaluateOptions(ScoringOptions, TaskOptions, total=False):
    """What is scored, and how the models are run."""


@overload
def evaluate(model: StrPath, *, tasks: StrPath, **options: Any) -> TaskEvaluation: ...
@overload
def evaluate(model: StrPath, **options: Any) -> Evaluation: ...
@overload
def evaluate(model: Sequence[StrPath], **options: Any) -> Ranking: ...
@checked  # type: ignore[misc]
@on_build
def evaluate(
    model: StrPath | Sequence[StrPath],
    *,
    against: StrPath | None = None,
    long: bool = False,
    max_kl: float | None = None,
    max_ppl_ratio: float | None = None,
    **options: Unpack[EvaluateOptions],
) -> Evaluation | Ranking | TaskEvaluation:
    """Score a model, or rank a list of models by their KL divergence from `against`, which is run once.

    All of a `text` or `passage` is scored, in windows, unless `tokens` or `windows` limits it. Without one,
    the built-in probe is, or with `long` 16 windows of a longer text. `ctx` follows llama-perplexity's
    protocol. A result's `passed` is False if it is above `max_kl` or `max_ppl_ratio`. With `tasks`, one model
    answers those instead.
    """
    protocol, settings = Protocol.of(options, long=long), settings_of(options)
    limits = _limits(max_kl, max_ppl_ratio)
    several = not isinstance(model, str | os.PathLike)
    names: list[StrPath] = as_list(model)
    if not 1 <= len(names) <= MAX_MODELS:
        raise InputError(f"One to {MAX_MODELS} models can be evaluated together, not {len(names):,}.")
    if task_set := optional_tasks(options.get("tasks"), chat=bool(options.get("chat"))):
        if several or limits or long or given_among(options, ProbeOptions) or options.get("ctx"):
            raise InputError(f"{option('tasks')} scores the answers of one model, with no text and no gate.")
        answering = None if against is None else open_model(against)
        return evaluate_tasks(open_model(names[0]), answering, task_set, settings)
    if against is None and several:
        raise InputError(
            f"Several models are ranked by the divergence from a base, so give {option('against')} too: "
            "their F16 or BF16 file, or else a Q8_0 one. Without any, evaluate each alone with "
            f"{option('long')}, and compare their perplexities, which is rougher."
        )
    if against is None and limits:
        raise InputError(f"A gate limits the divergence from a base, so give {option('against')} too.")

    base = None if against is None else open_model(against)
    models = [open_model(name) for name in names]
    scores = score_models(models, base, protocol, settings)
    if limits:
        _require_enough_for_a_gate(len(scores[0].tokens.kl), protocol.text)
    results = [
        gated(summarize(each.name, base.name if base else None, scored), limits)
        for each, scored in zip(models, scores, strict=True)
    ]
    if base and results[0].ppl_base is None and (several or limits):
        raise EngineError(
            f"The logits of the base {base.name} are not finite, so nothing can be held against it. "
            f"Look for damage with: faultscope check {system.quote(base.name)}"
        )
    if base and several:
        return rank(base.name, results, [scored.tokens.kl for scored in scores])
    return results[0]


def _require_enough_for_a_gate(n_scored: int, text: str) -> None:
    """Refuse a gate on too little text. Blanks can be many tokens, and any model predicts them."""
    n_visible = sum(1 for _ in itertools.islice(re.finditer(r"\S", text), MIN_GATED_TOKENS))
    if min(n_scored, n_visible) < MIN_GATED_TOKENS:
        found = f"{n_scored:,} were scored" if n_scored < MIN_GATED_TOKENS else "this one is nearly blank"
        raise InputError(
            f"A gate needs a text of at least {MIN_GATED_TOKENS} scored tokens, and {found}. "
            f"Score more of a longer {option('text')}, or the built-in one with {option('long')}."
        )


def _limits(max_kl: float | None, max_ppl_ratio: float | None) -> dict[GatedKey, float]:
    limits: dict[GatedKey, float] = {}
    if max_kl is not None:
        if not 0 <= max_kl < math.inf:
            raise InputError(f"{option('max_kl')} takes nats, 0 or more, such as 0.05, not {max_kl}.")
        limits["kl_mean"] = max_kl
    if max_ppl_ratio is not None:
        if not 0 < max_ppl_ratio < math.inf:
            raise InputError(
                f"{option('max_ppl_ratio')} takes a ratio, such as 1.05 for 5% more, not {max_ppl_ratio}."
            )
        limits["ppl_ratio"] = max_ppl_ratio
    return limits
