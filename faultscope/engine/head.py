"""The output head's arithmetic in numpy, by which risk is predicted and a census is counted.

A flip in a row of the head moves one column of logits, and the loss follows from that exactly.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from faultscope.layout.container import Model
from faultscope.llamacpp.codec import decode
from faultscope.llamacpp.graph import Node

Values = NDArray[np.float32]

# exp() of anything lower is denormal, which slows the processor. Anything higher is all that counts in a sum.
_LOG_BOUNDS = (-87, 30)


class HeadTail:
    """What the graph does to the head's product: any order of scaling, a bias, a soft cap and a clamp."""

    def __init__(self, model: Model, nodes: Sequence[Node]) -> None:
        self.steps: list[tuple[str, Values]] = []
        for before, node in itertools.pairwise(nodes):
            bias = model.by_name.get(node.sources[-1].name) if node.op == "ADD" else None
            if bias and node.sources[0] is before and bias.shape == before.shape[:1]:
                self.steps.append((node.op, decode(bias.type, model.read_blocks(bias)).reshape(-1, 1)))
            elif node.op in ("SCALE", "TANH", "CLAMP") and node.sources == (before,):
                parameters = np.array(node.struct.op_params[:2], np.int32)
                self.steps.append((node.op, parameters.view(np.float32)))
        self.is_whole = len(self.steps) == len(nodes) - 1
        """False if some node is none of those, and was left out."""
        ops = [op for op, _ in self.steps]
        self.gain = self._scaling(0)
        """The most that a logit moves when the product moves by 1."""
        self.cap = self._scaling(ops.index("TANH")) if "TANH" in ops else None
        """The size that a soft cap keeps logits within."""
        self.saturates = "TANH" in ops or "CLAMP" in ops

    def _scaling(self, first_step: int) -> float:
        return math.prod(
            (float(values[0]) for op, values in self.steps[first_step:] if op == "SCALE"), start=1.0
        )

    def logits(self, products: Values, rows: NDArray[np.int64]) -> Values:
        for op, values in self.steps:
            if op == "ADD":
                products = products + values[rows]
            elif op == "SCALE":
                products = products * values[0] + values[1]
            elif op == "CLAMP":
                products = np.clip(products, values[0], values[1])
            else:
                products = np.tanh(products)
        return products


def loss_rises(
    rows: NDArray[np.int64],
    log_shares: Values,
    rests: Values,
    moves: Values,
    next_tokens: NDArray[np.int64],
    mean: Values,
) -> Values:
    """The rise in the mean log-loss for each flip, which moves the logit of one of `rows`.

    It is log(rest + share * exp(move)), less the move where that token is the next one. `log_shares` of the
    token, `rests` of all others and `moves` are flips x positions, and a product with `mean` averages them.
    """
    risen = log_shares + moves
    bounded = np.clip(risen, *_LOG_BOUNDS)
    excess = np.maximum(np.subtract(risen, bounded, out=risen), 0, out=risen)
    totals = np.add(np.exp(bounded, out=bounded), rests, out=bounded)
    rises: Values = np.log(totals, out=totals) @ mean + excess @ mean
    is_next = rows[:, None] == next_tokens
    targeted = np.flatnonzero(is_next.any(axis=1))
    rises[targeted] -= np.where(is_next[targeted], moves[targeted], 0) @ mean
    return rises
