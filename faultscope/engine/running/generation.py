"""Generating with a fault that strikes on the way."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from faultscope.engine.resident import Resident
from faultscope.engine.running.sequence import Logits, StruckSequence
from faultscope.engine.running.sites import find_sites
from faultscope.engine.running.striker import Striker
from faultscope.faults.running import RunningFault, single_faults


@contextlib.contextmanager
def struck_decoder(
    resident: Resident, fault: RunningFault, struck: bool, n_tokens: int
) -> Iterator[Callable[[Sequence[int]], Logits]]:
    """Yields a function that decodes the next tokens and gives the last one's logits.

    `n_tokens` is the length of the prompt and its continuation, whose last token is never decoded.
    """
    for each in single_faults(fault):
        find_sites(resident).check(each, n_tokens - 1)
    with Striker(resident, n_tokens) as striker:
        sequence = StruckSequence(striker, single_faults(fault), struck=struck)
        yield lambda tokens: sequence.feed(tokens, len(tokens) - 1)[0]


def prompt_length(resident: Resident, prompt: str) -> int:
    return len(resident.loaded.tokenize(prompt, special=True))
