"""How often two equally good files are told apart: python -m benchmarks.verdict [N_WINDOWS]

The files are SmolLM2-135M in Q4_0, each rounded after its own faint noise was added. That alone doesn't make
them equally good, so one's KLs are scaled to the other's mean. Texts are drawn at random from windows of
Python's built-in help, in which prose, code and tables alternate.
"""

import shutil
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from faultscope.engine import Settings
from faultscope.layout.container import Model, open_model
from faultscope.llamacpp.codec import decode, encode
from faultscope.quality.protocol import Protocol
from faultscope.quality.ranking import paired_verdict
from faultscope.quality.scoring import score_models
from faultscope.zoo import build_file

N_TEXTS = 300
NOISE = 0.04
"""As a share of each weight. It is about half of Q4_0's own error."""


def _rounded_anew(source: Model, model: Model, path: Path, seed: int) -> Model:
    rng = np.random.default_rng(seed)
    with Path(shutil.copyfile(model.name, path)).open("r+b") as file:
        for tensor in model.tensors:
            if tensor.type.name == "Q4_0":
                original = source.by_name[tensor.name]
                rows = decode(original.type, source.read_blocks(original)).reshape(tensor.n_rows, -1)
                rows *= 1 + NOISE * rng.standard_normal(rows.shape, np.float32)
                file.seek(tensor.byte_offset)
                file.write(encode(tensor.type, rows).data)
    return open_model(path)


def main(n_windows: int = 40) -> None:
    source, model = (open_model(build_file("smollm2-135m", quant)) for quant in ("F16", "Q4_0"))
    protocol = replace(Protocol.of_long_probe("\n".join(dict.fromkeys(topics.values()))), count=n_windows)
    with tempfile.TemporaryDirectory() as folder:
        twins = [_rounded_anew(source, model, Path(folder) / f"{seed}.gguf", seed) for seed in (1, 2)]
        scores = score_models(twins, source, protocol, Settings())
    a, b = (scored.tokens.kl.reshape(scored.n_windows, -1) for scored in scores)
    print(f"KL over {len(a)} windows, before scaling: {a.mean():.4f} and {b.mean():.4f}")
    b = b * a.mean() / b.mean()
    print("windows a text  told apart (target about 5%)  found when one is 10% worse  20% worse")
    for length in (1, 4, 16):
        texts = np.random.default_rng(0).integers(len(a), size=(N_TEXTS, length))
        equal, *worse = (
            [paired_verdict("a", "b", a[text].ravel(), factor * b[text].ravel()).better for text in texts]
            for factor in (1.0, 1.1, 1.2)
        )
        found = [verdicts.count("a") / N_TEXTS for verdicts in worse]
        print(f"{length:14} {1 - equal.count(None) / N_TEXTS:29.1%} {found[0]:28.0%} {found[1]:10.0%}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
