"""Scoring a short probe, to catch the model whose file is in order but whose output is garbage.

There is no baseline, so the loss is held against two things that any working model does: it beats guessing by
far, and it predicts a passage much better the second time that it sees it.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from faultscope.base.errors import EngineError, InputError
from faultscope.engine.memory import require_memory_to_map
from faultscope.engine.metrics.logits import Reference
from faultscope.engine.runnable import require_causal, require_runnable, start_timeout_s
from faultscope.engine.types import Probe, saturating_exp
from faultscope.engine.windows import fitted_probe, probe_use, token_windows
from faultscope.integrity.findings import Caution, Finding
from faultscope.integrity.rules.subject import Subject
from faultscope.layout.container import Model
from faultscope.layout.container.chat_template import TEMPLATE_KEY
from faultscope.llamacpp.loader import Tokenizer
from faultscope.llamacpp.process import WorkerDiedError, run_isolated
from faultscope.llamacpp.runtime import Context, LoadedModel, RefusedError
from faultscope.llamacpp.settings import Settings

# As shares of the loss of guessing. Among 50,000 tokens they are perplexities of about 2,000 and 130.
_GARBAGE_SHARE = 0.7
_POOR_SHARE = 0.45
_REPEATED_TOKENS = 32
# A repeat shows only after a few tokens, and a text that was easy at once leaves nothing to gain.
_LEAD_IN_TOKENS = 4
_FEWEST_COMPARED_TOKENS = 12
# Pythia-70M keeps 0.4 of its loss on a repeat, and larger models next to none.
_REPEAT_SHARE = 0.8
_EASY_NLL = 2.0
_COSTLY_BOS_NLL = 1.0
_MAX_PROMPT_TOKENS = 512


class Garbage(Finding, frozen=True, kw_only=True):
    kind: str = "garbage"
    ppl: float | None
    """None if the logits are not finite."""
    n_vocabulary: int
    learns_from_repeat: bool


class RunFailed(Finding, frozen=True, kw_only=True):
    kind: str = "garbage"
    reason: str


class PoorPredictions(Caution, frozen=True, kw_only=True):
    kind: str = "poor_predictions"
    ppl: float


class BosCostly(Caution, frozen=True, kw_only=True):
    kind: str = "bos_flag"
    adds_bos: bool
    ppl: float
    ppl_otherwise: float


class Run(NamedTuple):
    findings: list[Finding]
    ppl: float | None = None
    unchecked: str | None = None
    """What the run did not see."""


class _Score(NamedTuple):
    nll: float
    """Infinite if the logits are not finite."""
    learns_from_repeat: bool


def run_probe(subject: Subject, probe: Probe, settings: Settings) -> Run:
    model, tokenizer = subject.model, subject.tokenizer
    try:
        require_runnable(model, 0)
    except InputError as error:
        return _not_run(error)
    if not subject.computes or not tokenizer:
        return _not_run(f"llama.cpp does not load {model.name}, so it was not run.")
    require_memory_to_map(model, settings)
    chat = subject.chats.get(TEMPLATE_KEY)
    prompt = [piece.token_id for piece in subject.tokenize(chat.asked or "")] if chat else []
    timeout_s = start_timeout_s(model, (3 * probe.tokens + len(prompt)) * probe.windows)
    try:
        return run_isolated(_run, model, probe, settings, tokenizer, prompt, timeout_s=timeout_s)
    except (WorkerDiedError, RefusedError) as error:
        if isinstance(error, WorkerDiedError) and error.killed:
            raise EngineError(f"{model.name} could not be run, perhaps for lack of memory: {error}") from None
        return Run([RunFailed(reason=str(error))])


def _not_run(why: object) -> Run:
    return Run([], unchecked=f"Its output. {why}")


def _ppl(score: _Score) -> float | None:
    return saturating_exp(score.nll) if math.isfinite(score.nll) else None


def _judged(tried: Sequence[_Score], n_vocabulary: int) -> Iterator[Finding]:
    best, learns = min(tried), any(score.learns_from_repeat for score in tried)
    guessing = math.log(n_vocabulary)
    if best.nll > _GARBAGE_SHARE * guessing or not learns:
        yield Garbage(ppl=_ppl(best), n_vocabulary=n_vocabulary, learns_from_repeat=learns)
    elif best.nll > _POOR_SHARE * guessing:
        yield PoorPredictions(ppl=saturating_exp(best.nll))


def _run(model: Model, probe: Probe, settings: Settings, tokenizer: Tokenizer, prompt: list[int]) -> Run:
    """Score the probe and judge the scores, in the worker."""
    with LoadedModel(model.paths, settings, mapped=True) as loaded:
        probe = fitted_probe(loaded, probe)
        windows = token_windows(loaded, probe, at_least=probe.windows)
        start = [] if loaded.bos is None else [loaded.bos]
        texts = [window[len(start) :] for window in windows]
        positions = model.by_name.get("position_embd.weight")
        if positions or len(prompt) > _MAX_PROMPT_TOKENS:
            prompt = []
        n_tokens = len(prompt) + len(texts[0]) + _REPEATED_TOKENS + 1
        if positions and n_tokens > positions.n_rows:
            texts = [text[: max(positions.n_rows - _REPEATED_TOKENS - 1, 2)] for text in texts]
        with Context(loaded, n_tokens) as context:
            try:
                require_causal(model, context)
            except InputError as error:
                return _not_run(error)
            plain = _mean_score(context, start, texts)
            bos = tokenizer.bos
            other_bos = None if bos is None else _mean_score(context, [] if start else [bos], texts)
            tried = [plain]
            # Some chat models predict plain text very badly, and only within a conversation well.
            if prompt:
                tried.append(
                    _mean_score(context, prompt if prompt[:1] == start else [*start, *prompt], texts)
                )
        n_vocabulary, used = loaded.vocabulary_size, probe_use(loaded, probe)
    findings = list(_judged(tried, n_vocabulary))
    if other_bos and other_bos.nll < min(
        plain.nll - _COSTLY_BOS_NLL, _GARBAGE_SHARE * math.log(n_vocabulary)
    ):
        ppl, ppl_otherwise = saturating_exp(plain.nll), saturating_exp(other_bos.nll)
        findings.append(BosCostly(adds_bos=tokenizer.adds_bos, ppl=ppl, ppl_otherwise=ppl_otherwise))
    unchecked = f"Its output on the rest of the text. {used.notes[0]}" if used.is_cut else None
    return Run(findings, _ppl(plain), unchecked)


def _mean_score(context: Context, before: Sequence[int], texts: Iterable[Sequence[int]]) -> _Score:
    scores = [_score(context, before, text) for text in texts]
    return _Score(fmean(score.nll for score in scores), any(score.learns_from_repeat for score in scores))


def _score(context: Context, before: Sequence[int], text: Sequence[int]) -> _Score:
    """The text after some tokens that aren't scored, and then its beginning once more."""
    tokens = [*text, *text[:_REPEATED_TOKENS]]
    context.clear()
    logits = context.decode([*before, *tokens], logits_from=len(before))
    if not np.isfinite(logits).all():
        return _Score(math.inf, learns_from_repeat=False)
    losses = Reference(logits, tokens[1:]).clean.nll
    first, second = losses[: max(len(text) - 1, 1)], losses[len(text) + _LEAD_IN_TOKENS :]
    at_first = first[_LEAD_IN_TOKENS:][: len(second)]
    can_tell = len(second) >= _FEWEST_COMPARED_TOKENS and at_first.mean() > _EASY_NLL
    return _Score(float(first.mean()), not can_tell or bool(second.mean() < _REPEAT_SHARE * at_first.mean()))
