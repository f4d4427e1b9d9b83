"""What a model expects after a few prompts, which is all that a server shows of its arithmetic.

Each prompt is asked for one token. So no answer depends on an earlier one, and a near tie can't send two
sound sides down different texts.
"""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import msgspec
import numpy as np
from scipy.special import softmax

from faultscope.layout.container import Model
from faultscope.llamacpp.runtime import LoadedModel, batch_of
from faultscope.llamacpp.settings import Settings
from faultscope.llamacpp.watched import WatchedContext, Watcher
from faultscope.verification.checkpoint.unrounded import FloatWeights

N_CANDIDATES = 20
"""The most that Ollama gives."""
MAX_DRIFT = 2.0

# No two begin alike, so that a server has nothing of one in its cache for the next.
PROMPTS = (
    "When the ferry reached the island, most of the passengers went",
    "Photosynthesis is the process by which green plants turn sunlight into",
    "def mean(values):\n    total = sum(values)\n    return",
    "In 1969, two astronauts landed on the Moon and spent",
    "Dear neighbours,\n\nThank you all for your kind",
    "She opened the door, looked down the empty street and",
    "To make bread, mix flour, water and salt, and then",
    "The three largest cities of Spain are Madrid, Barcelona and",
    "Q: Why is the sky blue?\nA: Because the",
    "SELECT name, price FROM products WHERE price > 100 AND",
    "Le matin, nous prenons le train pour aller",
    "After months of talks, the two companies agreed on Friday to",
    "My grandmother always said that the secret of a good life is",
    "Patients who took the drug for six weeks reported fewer",
    "Rain is expected tomorrow in the north, while the south will",
    "Under this agreement, the tenant shall not be liable for",
)

Prediction = dict[str, float]
"""The probabilities of the likeliest next tokens, by the server's names for them. Empty if it hides them."""


class Candidate(NamedTuple):
    token: int
    text: str
    ends_generation: bool
    probability: float


def prediction_of(named: Iterable[tuple[str, float]]) -> Prediction:
    """From names and probabilities, the likeliest first. Of tokens that share a name, the first counts."""
    prediction: Prediction = {}
    for name, probability in named:
        prediction.setdefault(name, probability)
    return prediction


def probability_of(logprob: float | None) -> float:
    """JSON has no NaN, so servers write null."""
    return math.nan if logprob is None else math.exp(min(logprob, 0.0))


def distance(first: Prediction, second: Prediction) -> float:
    """The sum of the squared differences of the probabilities' roots: about half of a small KL, at most 2.

    It is relative to the probability that the lists hold, so that it serves a model that is seldom sure.
    A token that only one side lists is taken to be as close on the other as that side's list allows.
    A hidden answer shows no difference.
    """
    if not all(map(math.isfinite, [*first.values(), *second.values()])):
        return MAX_DRIFT
    if not first or not second:
        return 0.0
    least_first, least_second = min(first.values()), min(second.values())
    total = 0.0
    for name in first | second:
        ours = first[name] if name in first else min(least_first, second[name])
        theirs = second[name] if name in second else min(least_second, first[name])
        total += (math.sqrt(ours) - math.sqrt(theirs)) ** 2
    return total / (max(sum(first.values()), sum(second.values())) or 1.0)


def drift(first: Sequence[Prediction], second: Sequence[Prediction]) -> float:
    """The mean distance. A near tie can hide a prompt's answer on one side, but not a quarter of them."""
    pairs = list(zip(first, second, strict=True))
    if sum(bool(ours) != bool(theirs) for ours, theirs in pairs) > len(pairs) / 4:
        return MAX_DRIFT
    return statistics.fmean([distance(ours, theirs) for ours, theirs in pairs if ours and theirs] or [0.0])


def candidates(
    model: Model, settings: Settings, changed_settings: Mapping[str, object], in_floats: bool
) -> list[list[Candidate]]:
    """What the file expects after each prompt. It runs in a worker.

    With `in_floats` it multiplies in floats, as Metal does, instead of in eight bits.
    """
    weights = FloatWeights(model, {})
    watchers = [Watcher(weights.put_in, weights.take_out)] if in_floats else []
    settings = msgspec.structs.replace(settings, **changed_settings)
    with LoadedModel(model.files, settings, mapped=True) as loaded:
        batch = []
        for sequence, prompt in enumerate(PROMPTS):
            tokens = loaded.tokenize(prompt, special=True)
            batch += [each._replace(sequence=sequence) for each in batch_of(tokens, 0, len(tokens) - 1)]
        with (
            WatchedContext(loaded, len(batch), n_sequences=len(PROMPTS)) as context,
            np.errstate(all="ignore"),
        ):
            shares = softmax(context.decode_watched(batch, watchers).astype(float), axis=1)
        return [
            [
                Candidate(token, loaded.detokenize([token]), loaded.ends_generation(token), float(row[token]))
                for token in np.argsort(-row)[:N_CANDIDATES].tolist()
            ]
            for row in shares
        ]
