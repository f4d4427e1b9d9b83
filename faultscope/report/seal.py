"""Seals and repairs as text."""

from collections import Counter
from collections.abc import Callable
from typing import TypeVar

from faultscope.integrity.batch import Batch
from faultscope.integrity.repair.records import Repaired
from faultscope.integrity.seal.sealing import Sealed
from faultscope.report.check.summary import SHOWN_OF_A_KIND, finding_lines, skipped_lines
from faultscope.report.text import Line, Lines, counted, headline, more_line, percent, quoted_command, size

T = TypeVar("T")


def sealed_lines(result: Sealed | Batch[Sealed], *, everything: bool = False, quiet: bool = False) -> Lines:
    if quiet:
        yield from _refusal_lines(result)
        return
    if isinstance(result, Batch):
        yield from _batch_lines(
            result, f"{len(result.models):,} sealed", lambda one: _seal_head(one, everything), everything
        )
        return
    yield from _seal_head(result, everything)
    yield (
        f"  It mends one flip in every sector of {result.sector_bytes:,} bytes, "
        f"and besides that any one lost run of up to {size(result.burst_bytes)}."
    )
    yield from (f"  SHA-256 {digest}" for digest in result.sha256)


def _seal_head(result: Sealed, everything: bool) -> Lines:
    share = percent(result.seal_bytes / result.model_bytes, 2)
    made = f"{result.seal}, {size(result.seal_bytes)} ({share} of the model)"
    yield headline(f"sealed: {result.model} in {made}", good=not result.findings)
    if result.proof:
        yield f"  The model is verified by {result.proof}."
    if result.old_seal:
        yield f"  The seal that it replaces is kept as {result.old_seal}."
    if result.findings:
        yield f"  warning: it is sealed as it is, damaged, with {counted(len(result.findings), 'finding')}:"
        yield from finding_lines(result.findings, everything=everything)


def repaired_lines(
    result: Repaired | Batch[Repaired], *, everything: bool = False, quiet: bool = False
) -> Lines:
    """A repair's report. `quiet` leaves out the models that needed nothing."""
    if quiet:
        yield from _refusal_lines(result)
        for one in result.models if isinstance(result, Batch) else [result]:
            if _outcome(one) not in ("verified", "sound"):
                yield from _repair_lines(one, everything)
        return
    if isinstance(result, Batch):
        counts = {"mended": 0} | Counter(map(_outcome, result.models))
        tally = ", ".join(f"{count:,} {outcome}" for outcome, count in counts.items())
        yield from _batch_lines(result, tally, lambda one: _repair_lines(one, everything), everything)
        return
    yield from _repair_lines(result, everything)
    if result.verified:
        yield from (f"  SHA-256 {digest}" for digest in result.sha256)


def _outcome(result: Repaired) -> str:
    if result.undone:
        return "undone"
    if result.guesses and not result.verified:
        return "guessed"
    if result.remaining:
        return "still damaged"
    if result.files:
        return "mended"
    return "verified" if result.verified else "sound"


def _repair_lines(result: Repaired, everything: bool) -> Lines:
    where: object = f"{result.model}, in place,"
    if result.files and not result.replaced:
        where = result.files[0] if len(result.sha256) == 1 else result.files[0].parent
    match _outcome(result):
        case "verified" | "sound" as outcome:
            found = f"matches {result.proof}" if result.verified else "shows no damage"
            yield headline(f"{outcome}: {result.model} {found}, and is left as it is", good=True)
        case "undone":
            yield headline(f"undone: {result.model} is as it was before its last repair")
        case "mended":
            yield headline(f"mended: {where} is verified by {result.proof} ({_work(result)})", good=True)
        case "guessed":
            yield headline(f"guessed: {where} has {counted(result.bits_changed, 'likely flip')} undone")
            yield from _guess_lines(result, everything)
        case _:
            yield f"{where if result.files else result.model} matches {result.proof}, which has damage too."
    if result.bytes_fetched and result.files:
        yield f"  {size(result.bytes_fetched)} of the reference were read."
    if result.undo_file:
        command = quoted_command("faultscope", "repair", result.model, "--undo")
        yield f"  The bytes that it replaced are kept in {result.undo_file}, for {command}."
    if result.holders:
        names = ", ".join(f"{holder.name} (pid {holder.pid})" for holder in result.holders)
        yield Line(f"  Restart these, which go on with the old file until then: {names}.", "bold yellow")
    elif result.replaced:
        yield "  Restart any program that has loaded it, or it goes on with the old bytes."
    if result.disproof:
        yield headline(f"still damaged: the copy fails {result.disproof}", good=False)
    if result.remaining:
        yield headline(f"still damaged: {counted(len(result.remaining), 'finding')}", good=False)
        yield from finding_lines(result.remaining, everything=everything)


def _guess_lines(result: Repaired, everything: bool) -> Lines:
    if not result.disproof:
        yield "  This is a guess. Only a seal, a digest or a reference can prove the copy right."
    shown = result.guesses if everything else result.guesses[:SHOWN_OF_A_KIND]
    yield from (f"  {guess.tensor} block {guess.block:,}: bit {guess.likely_bit}" for guess in shown)
    yield from more_line(len(result.guesses) - len(shown), "--all or --json")


def _work(result: Repaired) -> str:
    work = (
        (result.bits_changed, "bit", "put right"),
        (result.bytes_added, "missing byte", "restored"),
        (result.bytes_removed, "extra byte", "dropped"),
    )
    return ", ".join(f"{counted(count, noun)} {verb}" for count, noun, verb in work if count) or (
        "written anew" if result.replaced else "nothing was wrong"
    )


def _refusal_lines(result: object) -> Lines:
    if isinstance(result, Batch):
        yield from (headline(f"refused: {refusal.error}", good=False) for refusal in result.refused)


def _batch_lines(batch: Batch[T], tally: str, lines_of: Callable[[T], Lines], everything: bool) -> Lines:
    yield headline(
        f"{tally}, {len(batch.refused):,} refused, {len(batch.skipped):,} skipped", good=not batch.refused
    )
    yield from _refusal_lines(batch)
    for result in batch.models:
        yield from lines_of(result)
    yield from skipped_lines(batch.skipped, everything=everything)
