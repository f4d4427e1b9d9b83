"""The census of a head on built models with ever larger vocabularies: its time and its memory."""

import argparse
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np

from benchmarks.reload_loop import TOKENS
from faultscope.campaign.evidence.census.tally import Scope, tally_rows
from faultscope.campaign.evidence.construction import map_bytes
from faultscope.container import open_model
from faultscope.engine import Probe, Settings, probe_text
from faultscope.engine.client import Engine
from faultscope.engine.resident import Resident
from tests.support.models import build_model

VOCABULARIES = (1 << 15, 1 << 17, 1 << 19)
WIDTH = 512


def measure_census(resident: Resident) -> tuple[float, int, int]:
    """In the worker: seconds of CPU, the peak of the bytes that it allocates, and the hard failures."""
    head = resident.model.head
    scope = Scope(np.ones(len(head.type.layout.bits), bool), map_bytes(resident).head_rows_read, seed=0)
    # The first call also builds the tables of the head's type.
    tally_rows(resident, scope, range(1000, 1001))
    tracemalloc.start()
    started = time.process_time()
    tally, _ = tally_rows(resident, scope, range(head.n_rows))
    return time.process_time() - started, tracemalloc.get_traced_memory()[1], int(tally.hard.sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vocabularies", type=int, nargs="+", default=VOCABULARIES)
    parser.add_argument("--type", default="Q8_0", help="of the head")
    options = parser.parse_args()
    print(f"A tied {options.type} head of width {WIDTH}, {TOKENS} tokens, one core (target: linear, flat)")
    for size in options.vocabularies:
        with tempfile.TemporaryDirectory() as folder:
            path = build_model(
                Path(folder) / "m.gguf", width=WIDTH, layers=1, vocabulary=size, head_quant=options.type
            )
            model = open_model(path)
            with Engine(model, Probe(text=probe_text(None), tokens=TOKENS), Settings(threads=1)) as engine:
                seconds, peak_bytes, n_hard = engine.call(measure_census)
        n_bits = 8 * model.head.n_bytes
        print(
            f"  {size:>9,} tokens, {n_bits:>13,} bits: {seconds:5.1f} s, "
            f"{1e9 * seconds / n_bits:.1f} ns a bit, {peak_bytes / 1e6:.0f} MB; {n_hard / n_bits:.3%} hard"
        )


if __name__ == "__main__":
    # Under its own name, so that the worker process can import the function that it is sent.
    from benchmarks import census as module

    module.main()
