"""`inject` in the terminal."""

import itertools
import textwrap

from faultscope.engine import Continuation, Outcome
from faultscope.engine.injection import Generated, Hit, Injection
from faultscope.report.layout import describe_site, stored_value
from faultscope.report.text import Line, Lines, counted, headline, number, percent, printable, table

_SHOWN_SITES = 20
_COLUMN_WIDTH = 46
_WITHOUT_NUMBERS = {
    Outcome.NON_FINITE: "the logits hold NaN or infinity",
    Outcome.REJECTED: "llama.cpp refuses the faulty file",
    Outcome.CRASHED: "llama.cpp crashes on the faulty file",
    Outcome.TIMEOUT: "llama.cpp hangs on the faulty file",
}


def injection_lines(result: Injection) -> Lines:
    yield _verdict(result)
    yield from (f"  {_hit(site)}" for site in result.sites[:_SHOWN_SITES])
    if len(result.sites) > _SHOWN_SITES:
        yield f"  and {len(result.sites) - _SHOWN_SITES:,} more bits, which --json lists"
    if not result.sites:
        yield "  the fault changes no bit"
    if result.noise_floor and result.kl_mean is not None and result.outcome is not Outcome.MASKED:
        floor = result.noise_floor
        yield (
            f"  KL {number(result.kl_mean)} nats, {result.top1_changed} of {result.tokens_scored} top tokens "
            f"changed (harmless flips: up to {number(floor.kl_mean)} and {floor.top1_changed})"
        )
    if result.retokenized:
        yield "  the faulty file splits the probe into other tokens; it was scored on the clean ones"
    yield from (Line(f"note: {note}", "yellow") for note in result.notes)
    if result.generated:
        yield from _side_by_side(result.generated)
    yield from (f"wrote {file}" for file in result.files)


def _verdict(result: Injection) -> Line:
    outcome = result.outcome
    if outcome is None or result.noise_floor is None:
        return headline(f"flipped {counted(len(result.bits), 'bit')}, not evaluated")
    if outcome is Outcome.MASKED:
        return headline(
            f"masked: the logits are identical (perplexity {number(result.ppl_clean, 4)})", good=True
        )
    if result.ppl_ratio is None:
        return headline(f"{outcome}: {_WITHOUT_NUMBERS[outcome]}", good=False)
    # Perplexities stop at the largest float.
    after = (
        f"{number(result.ppl, 4)} (x{number(result.ppl_ratio, 4)}; "
        if result.ppl_ratio < 1e300
        else "over 1e300 ("
    )
    return headline(
        f"{outcome}: perplexity {number(result.ppl_clean, 4)} -> {after}"
        f"harmless flips move it by up to {percent(result.noise_floor.ppl_change, 2)})",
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
