"""The census of a head on built models with ever larger vocabularies: its time and its memory.

With `--gpu-layers`, the device's census is timed beside the host's, and their counts are compared.
"""

import argparse
import tempfile
import time
import tracemalloc
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.reload_loop import TOKENS
from faultscope.base.errors import EngineError
from faultscope.campaign.design.construction import map_bytes
from faultscope.campaign.run.census.logits import UnprovenError
from faultscope.campaign.run.census.tally import Scope, tally_rows
from faultscope.engine import Probe, Settings, probe_text
from faultscope.engine.client import Engine
from faultscope.engine.resident import Resident
from faultscope.engine.types import long_passage
from faultscope.layout.container import open_model
from tests.support.every_flip import hard_flips
from tests.support.models import build_model

VOCABULARIES = (1 << 15, 1 << 17, 1 << 19)
WIDTH = 512


class Counted(NamedTuple):
    seconds: float
    hard: list[int]
    """By position in a block, with the doubtful flips as the engine judges them."""
    n_doubtful: int


def _scope(resident: Resident) -> Scope:
    n_positions = len(resident.model.head.type.layout.bits)
    return Scope(np.ones(n_positions, bool), map_bytes(resident).head_rows_read, seed=0)


def measure_census(resident: Resident, on_device: bool) -> Counted:
    """In the worker."""
    scope, rows = _scope(resident), range(resident.model.head.n_rows)
    # The first call also builds the tables of the head's type.
    try:
        tally_rows(resident, scope, rows[-1:], on_device)
    except UnprovenError as error:
        raise EngineError(f"This head has no census: {error.obstacle}.") from None
    started = time.perf_counter()
    tally, doubtful = tally_rows(resident, scope, rows, on_device)
    seconds = time.perf_counter() - started
    tally.add_failures(np.array(hard_flips(resident, doubtful), np.int64))
    return Counted(seconds, tally.hard.tolist(), len(doubtful))


def peak_bytes(resident: Resident) -> int:
    """In the worker: the most that a census allocates. Tracing slows it, so this is a run of its own."""
    scope = _scope(resident)
    tracemalloc.start()
    tally_rows(resident, scope, range(resident.model.head.n_rows))
    return tracemalloc.get_traced_memory()[1]


def show(path: Path, tokens: int, gpu_layers: int) -> None:
    model = open_model(path)
    head, n_bits = model.head, 8 * model.head.n_bytes
    print(f"{head.type.name} head, {head.n_rows:,} x {head.shape[0]:,}, {n_bits:,} bits, {tokens} tokens")

    def count(where: str, on_device: bool) -> Counted:
        counted = engine.call(measure_census, on_device)
        print(
            f"  {where}: {counted.seconds:.1f} s, {1e9 * counted.seconds / n_bits:.1f} ns a bit; "
            f"{sum(counted.hard):,} hard, {counted.n_doubtful:,} left to the engine"
        )
        return counted

    probe = Probe(text=long_passage() if tokens > TOKENS else probe_text(None), tokens=tokens)
    with Engine(model, probe, Settings(threads=1, gpu_layers=gpu_layers)) as engine:
        host = count("host", on_device=False)
        if gpu_layers:
            device = count(engine.baseline.device, on_device=True)
            same = "the same" if host.hard == device.hard else "DIFFERENT"
            print(f"  {host.seconds / device.seconds:.1f} times as fast, with {same} counts")
        else:
            print(f"  memory: {engine.call(peak_bytes) / 1e6:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vocabularies", type=int, nargs="+", default=VOCABULARIES)
    parser.add_argument("--type", default="Q8_0", help="of the head")
    parser.add_argument("--model", type=Path, help="a file, instead of the built models")
    parser.add_argument("--tokens", type=int, default=TOKENS)
    parser.add_argument("--gpu-layers", type=int, default=0)
    options = parser.parse_args()
    print("One core (target: time linear in the head's size, and flat memory)")
    if options.model:
        show(options.model, options.tokens, options.gpu_layers)
        return
    for size in options.vocabularies:
        with tempfile.TemporaryDirectory() as folder:
            path = build_model(
                Path(folder) / "m.gguf", width=WIDTH, layers=1, vocabulary=size, head_quant=options.type
            )
            show(path, options.tokens, options.gpu_layers)


if __name__ == "__main__":
    # Under its own name, so that the worker process can import the function that it is sent.
    from benchmarks import census as module

    module.main()
