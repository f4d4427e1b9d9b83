"""Which steps are worth trying on a pair of tensors, and in what order."""

from faultscope.compare.conversions import arithmetic, order
from faultscope.compare.conversions.records import ConversionStep
from faultscope.compare.conversions.slices import changed_slices
from faultscope.compare.sample import TensorPair
from faultscope.compare.values import Gap


def steps_between_shapes(pair: TensorPair) -> list[ConversionStep]:
    step = order.transposed(pair)
    return [step] if step else []


def steps_between_values(pair: TensorPair, gap: Gap) -> list[ConversionStep]:
    """The converter's steps that account for the whole difference of two tensors of one shape, if any do."""
    samples = gap.samples
    if samples is None:
        return []
    retyped = pair.ours.type != pair.theirs.type
    widespread = retyped or gap.n_blocks >= pair.ours.n_blocks / 2
    if retyped and (overflowed := arithmetic.overflowed(pair, gap)):
        return [overflowed]
    if widespread and (step := arithmetic.shifted(pair, samples) or arithmetic.rescaled(pair, samples)):
        return [step]
    # Doubling or negating can change one bit of every number, but moving weights can't.
    if gap.lone_bits:
        return []
    if slices := changed_slices(pair, gap, widespread=widespread):
        return list(slices)
    if gap.same_origin:
        return []
    moved = order.transposed(pair) or order.permuted(pair, samples)
    return [moved] if moved else []
