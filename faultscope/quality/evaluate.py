"""Perplexity, divergence from another file, and which of several files is closest to it."""

import itertools
import os
import re
import sys
from collections.abc import Sequence
from typing import Annotated, Any, Unpack, overload

from msgspec import Meta

from faultscope.base.arguments import as_list, checked, given_among
from faultscope.base.errors import EngineError, InputError, option
from faultscope.base.files import StrPath, atomic_outputs, write_draft
from faultscope.base.system import system
from faultscope.engine.options import ProbeOptions, TaskOptions
from faultscope.layout.container import open_model
from faultscope.llamacpp.builds import on_build
from faultscope.llamacpp.settings import Settings, settings_of
from faultscope.quality.accuracy import TaskEvaluation, evaluate_tasks, gated_on_accuracy
from faultscope.quality.card import card_of
from faultscope.quality.perplexity import Evaluation, GatedKey, gated, summarize
from faultscope.quality.protocol import Protocol, ScoringOptions, text_name
from faultscope.quality.ranking import Ranking, rank
from faultscope.quality.scoring import score_models
from faultscope.report.card import card_markdown, card_page
from faultscope.tasks import TaskSet, load_tasks

MAX_MODELS = 256
MIN_GATED_TOKENS = 100
"""llama-perplexity sums up no fewer either."""

Nats = Annotated[float, Meta(ge=0, le=sys.float_info.max, description="nats, 0 or more, such as 0.05")]
PplRatio = Annotated[
    float, Meta(gt=0, le=sys.float_info.max, description="a ratio, such as 1.05 for 5% more")
]
Accuracy = Annotated[float, Meta(ge=0, le=1, description="a share, such as 0.8 for 80%")]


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
    max_kl: Nats | None = None,
    max_ppl_ratio: PplRatio | None = None,
    min_accuracy: Accuracy | None = None,
    markdown: StrPath | None = None,
    html: StrPath | None = None,
    force: bool = False,
    **options: Unpack[EvaluateOptions],
) -> Evaluation | Ranking | TaskEvaluation:
    """Score a model, or rank a list of models by their KL divergence from `against`, which is run once.

    All of a `text` or `passage` is scored, in windows, unless `tokens` or `windows` limits it. Without one,
    the built-in probe is, or with `long` 16 windows of a longer text. `ctx` follows llama-perplexity's
    protocol. With `chat`, the text is conversations, and their replies are scored in each file's own
    template. A result's `passed` is False if it is above `max_kl` or `max_ppl_ratio`. `markdown` and `html`
    are where to write a model card's table and a plot. With `tasks`, one model answers those instead, and
    must reach `min_accuracy`.
    """
    settings, chat = settings_of(options), bool(options.get("chat"))
    gates: dict[GatedKey, float | None] = {"kl_mean": max_kl, "ppl_ratio": max_ppl_ratio}
    limits = {key: limit for key, limit in gates.items() if limit is not None}
    several = not isinstance(model, str | os.PathLike)
    names: list[StrPath] = as_list(model)
    writers = [
        (path, write) for path, write in ((markdown, card_markdown), (html, card_page)) if path is not None
    ]
    if not 1 <= len(names) <= MAX_MODELS:
        raise InputError(f"One to {MAX_MODELS} models can be evaluated together, not {len(names):,}.")
    if (tasks := options.get("tasks")) is not None:
        if several or limits or long or writers or given_among(options, ProbeOptions) or options.get("ctx"):
            raise InputError(
                f"{option('tasks')} scores the answers of one model, with no text and no page. "
                f"Its gate is {option('min_accuracy')}."
            )
        return _answered(names[0], against, load_tasks(tasks, chat=chat), settings, min_accuracy)
    if min_accuracy is not None:
        raise InputError(f"{option('min_accuracy')} is a gate on answers, so give {option('tasks')} too.")
    protocol = Protocol.of(options, long=long, chat=chat)
    if against is None:
        _require_no_base_needed(several, bool(limits), html is not None)

    base = None if against is None else open_model(against)
    models = [open_model(name) for name in names]
    inputs = [path for each in (*models, base) if each for path in each.paths]
    outputs = [path for path, _ in writers]
    # The drafts are made first, so that an output which can't be written stops the work before it starts.
    with atomic_outputs(
        outputs, force=force, inputs=[*inputs, *filter(None, [options.get("text")])]
    ) as drafts:
        scores = score_models(models, base, protocol, settings)
        if limits:
            _require_enough_for_a_gate(len(scores[0].tokens.kl), protocol.text)
        elif not several and scores[0].template_error:
            raise InputError(scores[0].template_error)
        results = [
            gated(summarize(each.name, base.name if base else None, scored), limits)
            for each, scored in zip(models, scores, strict=True)
        ]
        if base and results[0].ppl_base is None and (several or limits or writers):
            raise EngineError(
                f"The logits of the base {base.name} are not finite, so nothing can be held against it. "
                f"Look for damage with: faultscope check {system.quote(base.name)}"
            )
        ranking = rank(base.name, results, [each.tokens.kl for each in scores]) if base and several else None
        if writers:
            pairs, called = ranking.pairs if ranking else [], text_name(options, long=long, chat=chat)
            card = card_of(models, base, results, pairs, text_name=called, text=protocol.text)
            for draft, (_, write) in zip(drafts, writers, strict=True):
                write_draft(draft, write(card))
    return ranking or results[0]


def _answered(
    model: StrPath, against: StrPath | None, tasks: TaskSet, settings: Settings, min_accuracy: float | None
) -> TaskEvaluation:
    result = evaluate_tasks(
        open_model(model), None if against is None else open_model(against), tasks, settings
    )
    return result if min_accuracy is None else gated_on_accuracy(result, min_accuracy)


def _require_no_base_needed(several: bool, has_gate: bool, has_plot: bool) -> None:
    if several:
        raise InputError(
            f"Several models are ranked by the divergence from a base, so give {option('against')} too: "
            "their F16 or BF16 file, or else a Q8_0 one. Without any, evaluate each alone with "
            f"{option('long')}, and compare their perplexities, which is rougher."
        )
    if has_gate or has_plot:
        what = "A gate limits" if has_gate else f"{option('html')} plots"
        raise InputError(f"{what} the divergence from a base, so give {option('against')} too.")


def _require_enough_for_a_gate(n_scored: int, text: str) -> None:
    """Refuse a gate on too little text. Blanks can be many tokens, and any model predicts them."""
    n_visible = sum(1 for _ in itertools.islice(re.finditer(r"\S", text), MIN_GATED_TOKENS))
    if min(n_scored, n_visible) < MIN_GATED_TOKENS:
        found = f"{n_scored:,} were scored" if n_scored < MIN_GATED_TOKENS else "this one is nearly blank"
        raise InputError(
            f"A gate needs a text of at least {MIN_GATED_TOKENS} scored tokens, and {found}. "
            f"Score more of a longer {option('text')}, or the built-in one with {option('long')}."
        )
