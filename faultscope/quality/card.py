"""What a model card says of each file: its size and digest beside its figures."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from faultscope.layout.container import Model
from faultscope.layout.container.model import bits_per_weight, sha256_of, sha256_of_chunks
from faultscope.quality.perplexity import Evaluation
from faultscope.quality.ranking import PairVerdict


class CardFile(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    """Without its folder, unless another file has the same name."""
    n_bytes: int
    bits_per_weight: float
    sha256: list[str]
    """Of each shard."""


class CardRow(NamedTuple):
    file: CardFile
    scores: Evaluation
    beaten_by: str | None
    """The smallest file that is no larger than this one and measurably closer to the base."""


class Card(msgspec.Struct, frozen=True, kw_only=True):
    base: CardFile | None
    rows: list[CardRow]
    """The smallest file first."""
    text_name: str
    text_sha256: str
    """Of the text as a file in UTF-8, with every line ended by LF."""
    paths: list[str]
    """Those that notes may quote, and that a page must not."""


def card_of(
    models: Sequence[Model],
    base: Model | None,
    results: Sequence[Evaluation],
    pairs: Sequence[PairVerdict],
    *,
    text_name: str,
    text: str,
) -> Card:
    everyone = {each.name: each for each in (*models, base) if each}
    n_named = Counter(each.paths[0].name for each in everyone.values())
    files = {}
    for name, each in everyone.items():
        path = each.paths[0]
        files[name] = CardFile(
            name=Path(name).name if n_named[path.name] == 1 else f"{path.parent.name}/{path.name}",
            n_bytes=each.n_bytes,
            bits_per_weight=bits_per_weight(each.tensors),
            sha256=list(map(sha256_of, each.sources)),
        )
    wins = {(pair.a, pair.b) if pair.better == "a" else (pair.b, pair.a) for pair in pairs if pair.better}
    ordered = sorted(results, key=lambda result: files[result.model].n_bytes)
    rows = []
    for result in ordered:
        file = files[result.model]
        better = (files[other.model] for other in ordered if (other.model, result.model) in wins)
        rows.append(CardRow(file, result, next((b.name for b in better if b.n_bytes <= file.n_bytes), None)))
    return Card(
        base=files[base.name] if base else None,
        rows=rows,
        text_name=text_name,
        text_sha256=sha256_of_chunks([f"{text}\n".encode(errors="replace")]),
        paths=list(everyone),
    )
