"""The generation metric: how greedy continuations with a fault differ from the clean ones."""

from collections.abc import Sequence
from itertools import zip_longest

from faultscope.campaign.records import Generated
from faultscope.engine import Continuation

_LOOP_TOKENS = 12
_LOOP_REPEATS = 3


def loops(tokens: Sequence[int]) -> bool:
    """Whether it ends in one phrase said three times or more, over at least twelve tokens."""
    for period in range(1, len(tokens) // _LOOP_REPEATS + 1):
        length = max(_LOOP_TOKENS, _LOOP_REPEATS * period)
        if length <= len(tokens) and tokens[-length:-period] == tokens[period - length :]:
            return True
    return False


def compare(clean: Sequence[Continuation], faulty: Sequence[Continuation]) -> Generated:
    pairs = list(zip(clean, faulty, strict=True))
    differences = (
        index for a, b in pairs for index, (x, y) in enumerate(zip_longest(a.tokens, b.tokens)) if x != y
    )
    diverged_at = min(differences, default=None)
    return Generated(
        diverged_at=diverged_at,
        empty=any(a.text.strip() and not b.text.strip() for a, b in pairs),
        loops=any(loops(b.tokens) and not loops(a.tokens) for a, b in pairs),
        texts=[] if diverged_at is None else [b.text for b in faulty],
    )
