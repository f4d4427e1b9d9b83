"""The session in which `inject` runs its one fault."""

from collections.abc import Iterator

from faultscope.engine import NoiseFloor, Probe, Settings, saturating_exp
from faultscope.engine.injection import Answered, Generated, Injection
from faultscope.engine.metrics.range_defence import RangeDefence
from faultscope.engine.metrics.tasks import answer_pairs, sound_answers
from faultscope.engine.running.answers import clean_answer
from faultscope.engine.running.generation import prompt_length
from faultscope.engine.running.sites import find_sites
from faultscope.faults import AnyFault, Fault
from faultscope.faults.running_sites import Sites
from faultscope.layout.container import Model
from faultscope.trials.session import Session
from faultscope.trials.trial import Trial


class InjectionSession(Session):
    """It starts from a model that is open already, and may be given a campaign's probe and noise floor."""

    def __init__(
        self,
        model: Model,
        probe: Probe,
        settings: Settings,
        defence: RangeDefence | None,
        floor: NoiseFloor | None,
    ) -> None:
        self._start(model, probe, settings, [defence] if defence else [])
        if floor:
            self.noise_floor = floor
        self._engine, self._defence = self._runner.engine, defence

    def sites(self) -> Sites:
        return self._engine.call(find_sites)

    def n_positions(self, item: int | None, prompt: str | None, n_generated: int) -> int:
        """How many positions a fault can be drawn from, if it is to strike every sequence that is run."""
        n_tokens = (
            len(self.tokens) if item is None else self._engine.call(clean_answer, item, None).n_positions
        )
        if prompt is None:
            return n_tokens
        return min(n_tokens, self._engine.call(prompt_length, prompt) + n_generated - 1)

    def inject(self, fault: AnyFault, prompt: str | None, n_generated: int) -> Injection:
        generated = None
        if prompt is not None:
            baseline = Fault.of([]) if isinstance(fault, Fault) else fault
            clean = self._engine.generate(baseline, [prompt], n_generated, struck=False)[0]
            generated = Generated(prompt, clean, self.generate(prompt, fault, tokens=n_generated))
        (trial,) = self.measure([fault])
        in_item = trial.running_fault is not None and trial.running_fault.item is not None
        return Injection(
            model=self.model.name,
            bits=[],
            sites=[],
            outcome=trial.outcome,
            ppl_clean=saturating_exp(trial.clean_nll),
            ppl=None if trial.nll is None else saturating_exp(trial.nll),
            ppl_ratio=trial.ppl_ratio,
            kl_mean=trial.kl_mean,
            top1_changed=trial.top1_changed,
            tokens_scored=None if in_item else self.baseline.tokens_scored,
            text_used=None if in_item else self.baseline.text_used,
            noise_floor=self.noise_floor,
            floor_kl=trial.floor_kl,
            retokenized=trial.retokenized,
            method=trial.method,
            backend=self.baseline.backend,
            notes=[*self.baseline.notes, *self._notes(trial)],
            generated=generated,
            running_fault=trial.running_fault,
            strikes=trial.strikes,
            answers=[] if trial.outcome.loud else list(self._answers(fault)),
            defended=trial.metrics.get(self._defence.name) if self._defence else None,
            lanes=trial.lanes,
        )

    def _notes(self, trial: Trial) -> Iterator[str]:
        if trial.detail:
            yield trial.detail
        kv_type = self._engine.settings.kv_type.upper()
        if any(strike.at == "value" and strike.type != kv_type for strike in trial.strikes):
            yield f"llama.cpp keeps values in {kv_type} only with flash attention, so here they are F16."

    def _answers(self, fault: AnyFault) -> Iterator[Answered]:
        tasks = self._engine.probe.tasks
        if tasks is None:
            return
        item = None if isinstance(fault, Fault) else fault.item
        pairs = answer_pairs(self._engine, fault, sound_answers(self._engine) if item is None else [])
        if pairs is None:
            return
        items = range(len(pairs.clean)) if item is None else [item]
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
