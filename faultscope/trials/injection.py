"""Running the one fault of `inject`, and gathering all that came of it."""

from collections.abc import Iterator

from faultscope.base.progress import waiting
from faultscope.engine import NoiseFloor, saturating_exp
from faultscope.engine.client import Engine
from faultscope.engine.continuation import TOKEN_PASSES, prompt_length
from faultscope.engine.defence import Defence
from faultscope.engine.injection import Answered, Generated, Injection
from faultscope.engine.metrics.tasks import AnswerPairs, all_answers, answer_pairs, sound_answers
from faultscope.engine.running.answers import clean_answer
from faultscope.engine.types import COLLAPSE_RATIO
from faultscope.faults import Intervention
from faultscope.trials.runner import TrialRunner
from faultscope.trials.trial import Trial, judged

# Most of them learn the ranges.
_DEFENDED_PASSES = 11


def n_positions(engine: Engine, item: int | None, prompt: str | None, n_generated: int) -> int:
    """How many positions a fault can be drawn from, if it is to strike every sequence that is run."""
    n_tokens = engine.probe.tokens if item is None else engine.call(clean_answer, item, None).n_positions
    if prompt is None:
        return n_tokens
    return min(n_tokens, engine.call(prompt_length, prompt) + n_generated - 1)


def run_injection(
    runner: TrialRunner,
    fault: Intervention,
    prompt: str | None,
    n_generated: int,
    defence: Defence | None,
    floor: NoiseFloor | None,
) -> Injection:
    """Run one fault. `defence` is the runner's, and `floor` the whole floor if it is at hand."""
    engine, baseline, generated = runner.engine, runner.engine.baseline, None
    if prompt is not None:
        token_s = TOKEN_PASSES * baseline.pass_s / engine.probe.windows
        with waiting("generating", 2 * n_generated * token_s):
            (clean,), (faulty,) = (
                engine.generate(fault, [prompt], n_generated, struck=on) for on in (False, True)
            )
        generated = Generated(prompt, clean, faulty)
    with waiting("running the fault", baseline.pass_s * (_DEFENDED_PASSES if defence else 1)):
        (result,) = runner.run([fault])
    floor = floor or engine.floor_for(result.measured)
    trial = judged(fault, result, baseline, floor, COLLAPSE_RATIO)
    on_probe = fault.item is None
    return Injection(
        model=engine.model.name,
        bits=[],
        sites=[],
        outcome=trial.outcome,
        ppl_clean=saturating_exp(trial.clean_nll),
        ppl=None if trial.nll is None else saturating_exp(trial.nll),
        ppl_ratio=trial.ppl_ratio,
        kl_mean=trial.kl_mean,
        top1_changed=trial.top1_changed,
        tokens_scored=baseline.tokens_scored if on_probe else None,
        text_used=baseline.text_used if on_probe else None,
        noise_floor=floor,
        floor_kl=trial.floor_kl,
        retokenized=trial.retokenized,
        method=trial.method,
        backend=baseline.backend,
        notes=[*baseline.notes, *_notes(engine, trial)],
        generated=generated,
        running_fault=trial.running_fault,
        strikes=trial.strikes,
        answers=[] if trial.outcome.loud else list(_answers(engine, fault)),
        defended=trial.metrics.get(defence.name) if defence else None,
        lanes=trial.lanes,
    )


def _notes(engine: Engine, trial: Trial) -> Iterator[str]:
    if trial.detail:
        yield trial.detail
    kv_type = engine.settings.kv_type.upper()
    if any(strike.at == "value" and strike.type != kv_type for strike in trial.strikes):
        yield f"llama.cpp keeps values in {kv_type} only with flash attention, so here they are F16."


def _answers(engine: Engine, fault: Intervention) -> Iterator[Answered]:
    tasks = engine.probe.tasks
    if tasks is None:
        return
    pairs = (
        answer_pairs(engine, fault, [])
        if fault.upsets
        else AnswerPairs(sound_answers(engine), all_answers(engine, fault.in_file))
    )
    if pairs is None:
        return
    items = range(len(pairs.clean)) if fault.item is None else [fault.item]
    for index, clean, faulty in zip(items, pairs.clean, pairs.faulty, strict=True):
        yield Answered(
            item=index,
            prompt=tasks.items[index].question,
            expected=tasks.items[index].expected,
            clean=clean.said,
            faulty=faulty.said,
            clean_correct=clean.correct,
            faulty_correct=faulty.correct,
        )
