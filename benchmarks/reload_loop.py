"""The usual way to run a fault, and the baseline of the speed benchmarks.

Flip the bits in a copy of the file, load it with `Llama`, decode the probe, and score it in float64.
`python -m benchmarks.reload_loop [MODEL]` times it alone.
"""

import argparse
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from faultscope.engine import probe_text, saturating_exp
from faultscope.llamacpp.machine import usable_cores
from faultscope.llamacpp.process import Worker, WorkerDiedError
from faultscope.zoo import build_file

TOKENS = 97
_TIMEOUT_S = 120


class Reloaded(NamedTuple):
    seconds: float
    ran: bool
    """False if llama.cpp refused the file, aborted or hung."""
    ppl_ratio: float | None = None
    """None unless it ran and its logits are finite."""
    flat: bool = False

    @property
    def hard(self) -> bool:
        return self.ran and (self.ppl_ratio is None or self.flat or self.ppl_ratio >= 2)


def _load(path: Path, threads: int, gpu_layers: int):
    from llama_cpp import Llama

    return Llama(
        str(path),
        use_mmap=False,
        logits_all=True,
        n_threads=threads,
        n_threads_batch=threads,
        n_gpu_layers=gpu_layers,
        verbose=False,
    )


def tokenize(path: Path, n_tokens: int) -> list[int]:
    from llama_cpp import Llama

    return Llama(str(path), vocab_only=True, verbose=False).tokenize(probe_text(None).encode())[:n_tokens]


def score(path: Path, tokens: list[int], threads: int, gpu_layers: int) -> tuple[float, bool] | None:
    """The mean log-loss and whether the logits are flat, or None if llama.cpp refuses the file."""
    try:
        model = _load(path, threads, gpu_layers)
        model.eval(tokens)
    except (ValueError, RuntimeError):
        return None
    logits = model.scores[: len(tokens) - 1].astype(np.float64)
    model.close()
    with np.errstate(all="ignore"):
        logits -= logits.max(axis=1, keepdims=True)
        logits -= np.log(np.exp(logits).sum(axis=1, keepdims=True))
        return -logits[np.arange(len(logits)), tokens[1:]].mean(), not np.ptp(logits[0])


def _flip(path: Path, bits: Sequence[int]) -> None:
    with path.open("r+b") as file:
        for bit in bits:
            file.seek(bit // 8)
            byte = file.read(1)[0]
            file.seek(bit // 8)
            file.write(bytes([byte ^ 1 << bit % 8]))


def reload_loop(
    model: Path,
    faults: Iterable[Sequence[int]],
    *,
    n_tokens: int = TOKENS,
    threads: int | None = None,
    gpu_layers: int = 0,
) -> list[Reloaded]:
    """Run each fault, a list of bit addresses. Copying the file and starting a process are not timed."""
    threads = threads or usable_cores()
    results, worker = [], None
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(shutil.copyfile(model, Path(folder) / "copy.gguf"))
        try:
            for bits in faults:
                if worker is None:
                    # A flip in the header can abort the process, so the loop runs in one that is replaced.
                    worker = Worker()
                    tokens = worker.call(tokenize, copy, n_tokens)
                    clean_nll, _ = worker.call(score, copy, tokens, threads, gpu_layers)
                started = time.perf_counter()
                _flip(copy, bits)
                try:
                    scored = worker.call(score, copy, tokens, threads, gpu_layers, timeout_s=_TIMEOUT_S)
                except WorkerDiedError:
                    worker.close()
                    scored = worker = None
                _flip(copy, bits)
                seconds = time.perf_counter() - started
                if scored is None or not np.isfinite(scored[0]):
                    results.append(Reloaded(seconds, ran=scored is not None))
                else:
                    results.append(Reloaded(seconds, True, saturating_exp(scored[0] - clean_nll), scored[1]))
        finally:
            if worker:
                worker.close()
    return results


def mean_seconds(results: Sequence[Reloaded]) -> float:
    return statistics.fmean(result.seconds for result in results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", type=Path, help="default: SmolLM2-135M in Q4_0")
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--gpu-layers", type=int, default=0)
    options = parser.parse_args()
    model = options.model or build_file("smollm2-135m", "Q4_0")
    faults = np.random.default_rng(0).integers(8 * model.stat().st_size, size=(options.trials, 1)).tolist()
    results = reload_loop(model, faults, threads=options.threads, gpu_layers=options.gpu_layers)
    print(f"{model.name}, {TOKENS} tokens: {1000 * mean_seconds(results):.0f} ms a reload")


if __name__ == "__main__":
    # Under its own name, so that the worker process can import the functions that it is sent.
    from benchmarks import reload_loop as module

    module.main()
