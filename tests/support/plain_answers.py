"""Answering a task by decoding every candidate text from its start."""

import numpy as np

from tests.support.oracle import log_softmax
from tests.support.plain_decode import PlainDecoder


def plain_answer(resident, task, fault):
    """The answer's text, or None if the logits are not finite."""
    loaded, decoder = resident.loaded, PlainDecoder(resident.loaded, 256)

    def logits_of(tokens):
        due = fault and getattr(fault, "step", fault.position) < len(tokens)
        return decoder.logits(tokens, *([fault] if due else []))

    if hasattr(task, "choices"):
        start, likelihoods = len(loaded.tokenize(f"{task.prompt} ")), []
        for choice in task.choices:
            tokens = loaded.tokenize(f"{task.prompt} {choice}")
            logits = logits_of(tokens)[start - 1 : -1]
            if not np.isfinite(logits).all():
                return None
            likelihoods.append(log_softmax(logits)[np.arange(len(logits)), tokens[start:]].mean())
        return task.choices[np.argmax(likelihoods)]
    prompt, made = loaded.tokenize(task.prompt), []
    for _ in range(task.max_tokens):
        logits = logits_of(prompt + made)[-1]
        if not np.isfinite(logits).all():
            return None
        if loaded.ends_generation(int(logits.argmax())):
            break
        made.append(int(logits.argmax()))
    return loaded.detokenize(made).strip().partition("\n")[0].strip()
