"""Long lists in few words."""

from collections import Counter
from collections.abc import Iterable, Sequence

from faultscope.layout.bitmap import role_of


def some(items: Sequence[str], limit: int = 3, separator: str = ", ") -> str:
    shown = separator.join(item[:300] for item in items[:limit])
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit:,} more"


def first_of(shown: Sequence[object], n_all: int) -> str:
    """The beginning of a list, with dots if it goes on: `3, 4, ...`."""
    return ", ".join(map(str, shown)) + (", ..." if n_all > len(shown) else "")


def tally(items: Iterable[str]) -> str:
    """Count the items, the commonest first: `Q4_K to Q5_0 (166), Q6_K to Q8_0 (15)`."""
    return some([f"{item} ({count:,})" for item, count in Counter(items).most_common()], 4)


def tensor_list(names: Sequence[str]) -> str:
    """List tensors by name, or by role where a role has many: `attn_q (30), blk.3.ffn_up.weight`."""
    counts = Counter(map(role_of, names))
    if len(names) <= 4:
        return some(names, 4)
    parts = (
        name if counts[role_of(name)] == 1 else f"{role_of(name)} ({counts[role_of(name)]:,})"
        for name in names
    )
    return some(list(dict.fromkeys(parts)), 8)
