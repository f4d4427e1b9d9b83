"""`inject` in the terminal."""

import itertools
import textwrap

from faultscope.engine import Continuation, Outcome, saturating_exp
from faultscope.engine.injection import Answered, Generated, Hit, Injection
from faultscope.engine.types import Readings
from faultscope.faults.running import Strike, TimedFault
from faultscope.report.layout import bit_name, describe_site, stored_value
from faultscope.report.tasks import shown_answer
from faultscope.report.text import (
    Line,
    Lines,
    counted,
    headline,
    note_lines,
    number,
    percent,
    printable,
    table,
)
from faultscope.report.version import ran_on

SHOWN_SITES = 20
_COLUMN_WIDTH = 46
_WITHOUT_NUMBERS = {
    Outcome.NON_FINITE: "the logits hold NaN or infinity",
    Outcome.REJECTED: "llama.cpp refuses the faulty file",
    Outcome.CRASHED: "llama.cpp crashes with this fault",
    Outcome.TIMEOUT: "llama.cpp hangs with this fault",
}


def injection_lines(result: Injection) -> Lines:
    yield _verdict(result)
    yield from (f"  {_hit(site)}" for site in result.sites[:SHOWN_SITES])
    yield from (f"  {describe_strike(strike)}" for strike in result.strikes[:SHOWN_SITES])
    n_hits = len(result.bits) + len(result.strikes)
    if n_hits > SHOWN_SITES:
        yield f"  and {n_hits - SHOWN_SITES:,} more bits, which --json lists"
    if not result.bits and not any(strike.n_bits_changed for strike in result.strikes):
        yield "  the fault changes no bit"
    if isinstance(timed := result.running_fault, TimedFault):
        lasting = "to the end" if timed.duration is None else f"for {counted(timed.duration, 'token')}"
        yield f"  in the weights from step {timed.step:,} on, {lasting}"
    if result.kl_mean is not None and result.outcome is not Outcome.MASKED:
        among = "the answer's" if result.tokens_scored is None else result.tokens_scored
        drift = f"  KL {number(result.kl_mean)} nats, {result.top1_changed} of {among} top tokens changed"
        if floor := result.noise_floor:
            drift += (
                f" (noise floor {number(result.floor_kl)}, from {counted(floor.controls, 'harmless flip')} "
                f"that changed up to {floor.top1_changed})"
            )
        yield drift
    if result.lanes > 1:
        yield f"  run {ran_on(result.backend, result.llama_cpp)} in {result.lanes} lanes"
    elif result.backend and result.llama_cpp and not result.llama_cpp.is_packaged:
        yield f"  run {ran_on(result.backend, result.llama_cpp)}"
    if result.defended:
        yield f"  with the defence: {_defended(result.defended)}"
    if result.retokenized:
        yield "  the faulty file splits the probe into other tokens; it was scored on the clean ones"
    yield from note_lines(result.notes)
    if result.answers:
        yield from _answer_lines(result.answers)
    if result.generated:
        yield from _side_by_side(result.generated)
    yield from (f"wrote {file}" for file in result.files)


def _verdict(result: Injection) -> Line:
    outcome = result.outcome
    if outcome is None:
        return headline(f"flipped {counted(len(result.bits), 'bit')}, not evaluated")
    if outcome is Outcome.MASKED:
        return headline(
            f"masked: the logits are identical (perplexity {number(result.ppl_clean, 4)})", good=True
        )
    if result.ppl_ratio is None:
        return headline(f"{outcome}: {_WITHOUT_NUMBERS[outcome]}", good=False)
    # Perplexities stop at the largest float.
    beyond = result.ppl_ratio >= 1e300
    asides = [] if beyond else [f"x{number(result.ppl_ratio, 4)}"]
    if result.noise_floor:
        asides.append(f"harmless flips moved it by up to {percent(result.noise_floor.ppl_change, 2)}")
    after = "over 1e300" if beyond else number(result.ppl, 4)
    if asides:
        after += f" ({'; '.join(asides)})"
    return headline(
        f"{outcome}: perplexity {number(result.ppl_clean, 4)} -> {after}",
        good=None if outcome is Outcome.DEGRADED else not outcome.hard,
    )


def _hit(site: Hit) -> str:
    change = ""
    if site.value is not None:
        change = (
            f": {stored_value(site.value)} -> {stored_value(site.value_after)}, "
            f"reaching {counted(site.weights_reached, 'weight')}"
        )
    return f"{describe_site(site)}{change}  (bit {site.bit})"


def describe_strike(strike: Strike) -> str:
    if strike.at == "activation":
        where = f"the product of {strike.tensor}  position {strike.position:,}"
    else:
        where = f"layer {strike.layer}'s cached {strike.at}  position {strike.position:,}"
        where += f" at step {strike.step:,}"
    owner = f" (KV head {strike.head})" if strike.head is not None else ""
    if strike.expert is not None:
        owner = f" (expert {strike.expert})"
    bit = bit_name(strike.bit_class, strike.field, strike.rank)
    return (
        f"{where}, element {strike.element:,}{owner}, {strike.type} {bit}: "
        f"{stored_value(strike.value_before)} -> {stored_value(strike.value_after)}"
    )


def _defended(readings: Readings) -> str:
    rise, parts = readings["log_ppl_ratio"], [str(readings["outcome"])]
    if isinstance(rise, float):
        parts.append(f"perplexity x{number(saturating_exp(rise), 4)}")
    if "answer_changed" in readings:
        parts.append("an answer changes" if readings["answer_changed"] else "no answer changes")
    return ", ".join(parts)


def _answer_lines(answers: list[Answered]) -> Lines:
    changed = [each for each in answers if each.clean != each.faulty]
    n_spoiled = sum(each.clean_correct and not each.faulty_correct for each in answers)
    yield ""
    asked = counted(len(answers), "answer")
    yield f"  {len(changed):,} of {asked} changed, {n_spoiled:,} from right to wrong"
    rows = [
        (f"{each.item:,}", *map(shown_answer, (each.expected, each.clean, each.faulty)))
        for each in (changed if len(answers) > 1 else answers)[:SHOWN_SITES]
    ]
    if rows:
        yield from table(("item", "expected", "clean", "faulty"), rows, align="rlll")


def _side_by_side(generated: Generated) -> Lines:
    yield ""
    yield f"  {generated.prompt}..."
    columns = (textwrap.wrap(_text(side), _COLUMN_WIDTH) for side in (generated.clean, generated.faulty))
    yield from table(("clean", "faulty"), itertools.zip_longest(*columns, fillvalue=""), align="ll")


def _text(continuation: Continuation) -> str:
    if continuation.status != "ran":
        return f"[{continuation.status}]"
    return (
        printable(continuation.text.strip()) + (" [logits not finite]" if continuation.non_finite else "")
        or "[nothing]"
    )
