"""What a converter did, in words."""

from collections import defaultdict
from collections.abc import Mapping

from faultscope.compare.causes.records import Converted
from faultscope.compare.conversions import records
from faultscope.compare.conversions.records import ChangedSlices, ConversionStep
from faultscope.report.lists import some, tensor_list
from faultscope.report.text import counted

_GROUPS_NAMED = 6


def converted_message(reason: Converted) -> str:
    """What a converter did. Tensors to which the same happened share a sentence."""
    groups = defaultdict(list)
    for step in reason.steps:
        groups[_predicate(step, reason.tokens)].append(step.tensor)
    sentences = [f"In {tensor_list(names)}, {predicate}." for predicate, names in groups.items()]
    if len(sentences) > _GROUPS_NAMED:
        sentences[_GROUPS_NAMED:] = [f"The table of tensors lists all {len(reason.tensors):,}."]
    if explanation := _explanation(reason.steps):
        sentences.append(explanation)
    return " ".join(sentences)


def _predicate(step: ConversionStep, tokens: Mapping[int, str]) -> str:
    match step:
        case records.Permuted(interleaved=str(side)):
            return f"the rows are permuted within each head: {side.upper()} interleaves the head's two halves"
        case records.Permuted(within_heads=True):
            return "the rows are permuted within each head"
        case records.Permuted():
            return "the rows are the same but permuted"
        case records.Shifted():
            sign = "plus" if step.offset > 0 else "minus"
            return f"the values are shifted by a constant offset: B's are A's {sign} {abs(step.offset):.3g}"
        case records.Rescaled():
            return f"the weights are rescaled: B's are A's times {step.factor:.3g}"
        case records.Overflowed():
            return _overflow_predicate(step)
        case records.ChangedExperts():
            return _experts_predicate(step)
        case records.ChangedTokenRows():
            return _token_rows_predicate(step, tokens)
    return "B holds A's weights transposed"


def _overflow_predicate(step: records.Overflowed) -> str:
    fates = []
    if step.n_infinite:
        fates.append(f"{counted(step.n_infinite, 'weight')} became infinite")
    if step.n_clamped:
        fates.append(f"{counted(step.n_clamped, 'weight')} got clipped to the limit")
    return f"{' and '.join(fates)} in {step.side.upper()}, where the other file has up to {step.largest:,.0f}"


def _experts_predicate(step: ChangedSlices) -> str:
    experts = some([f"expert {index}" for index in step.indices if index != step.original], 4)
    side, one = (step.side or "").upper(), len(step.indices) == 1
    match step.state:
        case "zero":
            return f"{side} has only zeros for {experts}"
        case "copy":
            return f"{side} has {'a duplicate' if one else 'copies'} of expert {step.original} for {experts}"
        case "moved":
            return f"the experts are in another order, which moves {experts}"
    return f"only {experts} {'holds' if one else 'hold'} other weights"


def _token_rows_predicate(step: ChangedSlices, tokens: Mapping[int, str]) -> str:
    names = [f"{index} {tokens[index]!r}" if index in tokens else str(index) for index in step.indices]
    named = f"{'token' if len(names) == 1 else 'tokens'} {some(names, 8)}"
    side = (step.side or "").upper()
    match step.state:
        case "zero":
            return f"{side} has only zeros for {named}"
        case "copy":
            return f"{side} has one and the same row for {named}"
        case "moved":
            return f"the rows of {named} have changed places"
    return f"only the rows of {named} differ"


def _explanation(steps: list[ConversionStep]) -> str | None:
    """What is known to bring this about."""
    for step in steps:
        match step:
            case records.Permuted(interleaved=str()):
                return (
                    "A converter reorders them so for some architectures' rotary embedding, such as Llama's. "
                    "If both files name one architecture, one of them attends wrongly."
                )
            case records.Shifted() if "norm" in step.tensor and round(abs(step.offset), 2) == 1:
                return (
                    "A converter must add 1 to the norms of some architectures, such as Gemma, exactly once."
                )
            case records.Overflowed():
                return "F16 overflows past 65,504, so convert such a model to BF16 or F32."
            case records.ChangedTokenRows(state="zero" | "copy"):
                return "Such rows are untrained, so the model can't tell these tokens apart."
    return None
