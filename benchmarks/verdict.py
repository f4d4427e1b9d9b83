"""How often two equally good files are told apart: python -m benchmarks.verdict [N_TEXTS] [WINDOWS_A_TEXT]

The files are Pythia-70M in Q4_0, each rounded after its own faint noise was added. The texts are consecutive
stretches of Python's built-in help, in which prose, code and tables alternate.
"""

import shutil
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from faultscope.container import Model, open_model
from faultscope.engine import Settings
from faultscope.engine.metrics.protocol import Protocol
from faultscope.engine.metrics.ranking import paired_verdict
from faultscope.engine.metrics.scoring import score_models
from faultscope.engine.metrics.serial import standard_error
from faultscope.llamacpp.codec import decode, encode
from faultscope.zoo import build_file

NOISE = 0.05
"""As a share of the weights' spread. It is about half of Q4_0's own error."""


def _rounded_anew(source: Model, model: Model, path: Path, seed: int) -> Model:
    rng = np.random.default_rng(seed)
    with Path(shutil.copyfile(model.name, path)).open("r+b") as file:
        for tensor in model.tensors:
            if tensor.type.name == "Q4_0":
                original = source.by_name[tensor.name]
                rows = decode(original.type, source.read_blocks(original)).reshape(tensor.n_rows, -1)
                rows += NOISE * rows.std() * rng.standard_normal(rows.shape, np.float32)
                file.seek(tensor.byte_offset)
                file.write(encode(tensor.type, rows).data)
    return open_model(path)


def main(n_texts: int = 64, n_windows: int = 2) -> None:
    source, model = (open_model(build_file("pythia-70m", quant)) for quant in ("F16", "Q4_0"))
    protocol = Protocol.of_long_probe("\n".join(dict.fromkeys(topics.values())), n_texts * n_windows)
    with tempfile.TemporaryDirectory() as folder:
        twins = [_rounded_anew(source, model, Path(folder) / f"{seed}.gguf", seed) for seed in (1, 2)]
        a, b = (scored.tokens.kl for scored in score_models(twins, source, protocol, Settings()))
    print(f"KL over all {len(a):,} tokens: {a.mean():.4f} and {b.mean():.4f}")
    for what, scale in (("as they are", 1.0), ("with those two scaled to be equal", a.mean() / b.mean())):
        texts = zip(np.array_split(a, n_texts), np.array_split(b * scale, n_texts), strict=True)
        n_apart = sum(paired_verdict("a", "b", *text).better is not None for text in texts)
        print(f"  {what}: told apart on {n_apart} of {n_texts} texts; target at most about 5%")
    pieces = np.array_split(a - b, n_texts)
    stated = np.sqrt(np.mean([standard_error(piece) ** 2 for piece in pieces]))
    independent = np.sqrt(np.mean([piece.var(ddof=1) / len(piece) for piece in pieces]))
    print(
        f"the difference scatters between texts by {np.std([piece.mean() for piece in pieces], ddof=1):.4f}; "
        f"its stated error is {stated:.4f}, and would be {independent:.4f} for independent tokens"
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
