"""Every bit's predicted risk, summed to the file's rate and broken down."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from faultscope.base.progress import progress_bar
from faultscope.engine.types import Baseline, TextUse
from faultscope.layout.bitmap import BitGroup, bit_groups, role_of
from faultscope.llamacpp.builds import Build
from faultscope.risk.scores import RiskMap
from faultscope.risk.threads import tensorwise
from faultscope.stats.interval import Interval

K = TypeVar("K", bound=Hashable)

_PROTECTED_SHARES = (0.5, 0.9, 0.99, 0.999)


class RiskCell(msgspec.Struct, frozen=True, kw_only=True):
    role: str
    bits: int
    hard_rate: float
    risk_share: float
    layer: int | None = None
    bit_class: str | None = None
    rank: int | None = None


class Protection(msgspec.Struct, frozen=True):
    """Protecting the riskiest bytes: the same byte of every block of a tensor, tensor by tensor."""

    n_bytes: int
    byte_share: float
    risk_removed: float


class Risk(msgspec.Struct, frozen=True, kw_only=True):
    """Predictions, all of them: no fault was run."""

    model: str
    predicted: bool = True
    hard_rate: Interval
    """Hard failures per random flip. This is no confidence interval: `low` and `high` bound the prediction
    if every flip outside the head moved the activations half, and twice, as far."""
    by_class: dict[str, Interval]
    by_role: list[RiskCell]
    by_layer: list[RiskCell]
    """For each role and layer."""
    by_bit: list[RiskCell]
    """For each role, class and rank."""
    protection: list[Protection]
    """The fewest bytes that remove half, 90%, 99% and 99.9% of the risk."""
    protection_curve: list[Protection]
    bits: list[int] | None = None
    probabilities: list[float] | None = None
    """Of `bits`, in order."""
    fitted_on: list[str]
    notes: list[str]
    fallback_tensors: list[str] = []
    """Those whose way into the residual stream is not traced, so that their risk is a rougher guess."""
    unread_tensors: list[str] = []
    text_used: TextUse | None = None
    llama_cpp: Build | None = None


class _Scored(NamedTuple):
    group: BitGroup
    expected: NDArray[np.float64]
    """Hard failures among its bits: the estimate, low and high."""


def summarize_risk(risks: RiskMap, baseline: Baseline, addresses: list[int] | None) -> Risk:
    scored = list(_score_groups(risks))
    total = sum(each.expected[0] for each in scored)

    def rate(members: Sequence[_Scored]) -> Interval:
        expected = np.sum([each.expected for each in members], axis=0)
        return Interval(*(expected / sum(each.group.run.size for each in members)).tolist())

    def cells(*by: str) -> list[RiskCell]:
        found = []
        weights = [each for each in scored if each.group.tensor]
        for key, members in _split(weights, lambda group: tuple(getattr(group, name) for name in by)).items():
            bits, hard_rate = sum(each.group.run.size for each in members), rate(members).estimate or 0.0
            share = float(bits * hard_rate / total) if total else 0.0
            found.append(
                RiskCell(bits=bits, hard_rate=hard_rate, risk_share=share, **dict(zip(by, key, strict=True)))
            )
        return found

    curve = _protection_curve(scored, risks.model.n_bytes) if total else []
    return Risk(
        model=risks.model.name,
        hard_rate=rate(scored),
        by_class={
            name: rate(members) for name, members in _split(scored, lambda g: g.bit_class.value).items()
        },
        by_role=sorted(cells("role"), key=lambda cell: -cell.risk_share),
        by_layer=cells("role", "layer"),
        by_bit=cells("role", "bit_class", "rank"),
        protection=[
            next(p for p in curve if p.risk_removed >= share) for share in _PROTECTED_SHARES if curve
        ],
        protection_curve=curve,
        bits=addresses,
        probabilities=None if addresses is None else risks.of_bits(addresses).tolist(),
        fitted_on=risks.coefficients.fitted_on,
        notes=list(_notes(risks, baseline)),
        fallback_tensors=risks.fallback_tensors,
        unread_tensors=risks.unread_tensors,
        text_used=baseline.text_used,
    )


def _score_groups(risks: RiskMap) -> Iterator[_Scored]:
    doubling = risks.coefficients.doubling

    def scored(group: BitGroup) -> Iterator[_Scored]:
        scores = risks.group_scores(group)
        means = [scores.mean(shift) for shift in (0.0, -doubling, doubling)]
        yield _Scored(group, np.array(means) * group.run.size)

    with progress_bar("scoring bits", total=risks.model.n_bytes, unit="B") as bar:
        for each in tensorwise(scored, bit_groups(risks.model), lambda group: group.tensor, risks.threads):
            yield each
            bar.update(each.group.run.size / 8)


def _split(scored: Sequence[_Scored], key: Callable[[BitGroup], K]) -> dict[K, list[_Scored]]:
    parts = defaultdict(list)
    for each in scored:
        parts[key(each.group)].append(each)
    return parts


def _protection_curve(scored: Sequence[_Scored], file_bytes: int) -> list[Protection]:
    # The same byte of every block of a tensor: its risk, and how many bytes that is.
    columns: list[tuple[float, int]] = []
    for tensor, members in _split(scored, lambda group: group.tensor).items():
        if tensor and tensor.type.known:
            risk = np.zeros(tensor.type.layout.n_bytes)
            for group, expected in members:
                np.add.at(risk, np.array(group.run.positions) // 8, expected[0] / len(group.run.positions))
            columns += [(each, tensor.n_blocks) for each in risk[risk > 0].tolist()]
    columns.sort(key=lambda column: -column[0] / column[1])
    removed, spent = np.cumsum(columns, axis=0).T
    removed /= removed[-1]
    last = np.searchsorted(removed, 0.9999) + 1
    points = zip(spent[:last].tolist(), removed[:last].tolist(), strict=True)
    return [Protection(int(n_bytes), n_bytes / file_bytes, share) for n_bytes, share in points]


def _notes(risks: RiskMap, baseline: Baseline) -> Iterator[str]:
    yield from baseline.notes
    if untraced := risks.fallback_tensors:
        roles = ", ".join(dict.fromkeys(map(role_of, untraced)))
        yield (
            f"No path into the residual stream is traced for {roles}. As a fallback, a flip "
            "there is taken to change what follows by the same fraction as its own output."
        )
    if unread := risks.unread_tensors:
        yield f"The graph never reads {len(unread):,} of the tensors, such as {unread[0]}. They count as 0."
    yield "Header bits are not predicted and count as 0: a flip there is nearly always harmless or loud."
    unused = (
        f"{baseline.vocabulary_size - baseline.tokens_used:,} of {baseline.vocabulary_size:,} embedding rows"
    )
    if baseline.experts:
        unused += f" and {baseline.experts - baseline.experts_used:,} of {baseline.experts:,} experts"
    yield f"The probe never reads {unused}, so damage that only they would show is not counted."
