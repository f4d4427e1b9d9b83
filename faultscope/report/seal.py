"""Seals and repairs as text."""

from faultscope.integrity.repair import Repaired
from faultscope.integrity.seal.file import Sealed
from faultscope.report.check import SHOWN_OF_A_KIND, finding_lines
from faultscope.report.text import Line, Lines, counted, headline, percent, size


def sealed_lines(result: Sealed) -> Lines:
    share = percent(result.seal_bytes / result.model_bytes, 2)
    yield headline(f"sealed: {result.seal}, {size(result.seal_bytes)} ({share} of the model)", good=True)
    yield (
        f"  It mends one flip in every sector of {result.sector_bytes:,} bytes, "
        f"and besides that any one lost run of up to {size(result.burst_bytes)}."
    )
    yield from (f"  SHA-256 {digest}" for digest in result.sha256)


def repaired_lines(result: Repaired, *, every: bool = False) -> Lines:
    where = result.files[0] if len(result.files) == 1 else result.files[0].parent
    if result.verified:
        work = {"bit": (result.bits_changed, "put right"), "missing byte": (result.bytes_added, "restored")}
        work["extra byte"] = result.bytes_removed, "dropped"
        done = ", ".join(f"{counted(count, noun)} {verb}" for noun, (count, verb) in work.items() if count)
        yield headline(f"mended: {where} has the sealed SHA-256 ({done or 'nothing was wrong'})", good=True)
        yield from (f"  SHA-256 {digest}" for digest in result.sha256)
        return
    yield headline(f"guessed: {where} has {counted(result.bits_changed, 'likely flip')} undone")
    yield "  This is a guess. Nothing proves that the copy is the original; only a seal or a reference can."
    shown = result.guesses if every else result.guesses[:SHOWN_OF_A_KIND]
    yield from (f"  {guess.tensor} block {guess.block:,}: bit {guess.likely_bit}" for guess in shown)
    if len(shown) < len(result.guesses):
        yield Line(f"  and {len(result.guesses) - len(shown):,} more; --all or --json lists them", "dim")
    if result.remaining:
        yield headline(f"still damaged: {counted(len(result.remaining), 'finding')}", good=False)
        yield from finding_lines(result.remaining, every=every)
