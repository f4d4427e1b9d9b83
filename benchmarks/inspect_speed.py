"""Whole-process `inspect` against the gguf package's reader, on a vocabulary of 262,144 tokens."""

import os
import statistics
import tempfile
from pathlib import Path

import gguf
import numpy as np

from benchmarks.process import timed, timed_python
from benchmarks.random_qwen import add_vocabulary

TOKENS = 1 << 18
TENSORS = 400
REPEATS = 5


def sparse_model(path: Path, n_rows: int) -> Path:
    """The tensor area is a hole in the file, so it takes no room on the disk."""
    writer = gguf.GGUFWriter(path, "llama")
    add_vocabulary(writer, TOKENS)
    writer.add_token_scores([0.0] * TOKENS)
    shape, n_bytes = (n_rows, 2304), n_rows * 2304
    for index in range(TENSORS):
        name = f"blk.{index}.ffn_up.weight"
        writer.add_tensor_info(name, shape, np.dtype(np.uint8), n_bytes, gguf.GGMLQuantizationType.Q4_K)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, writer.ggml_pad(path.stat().st_size, writer.data_alignment) + TENSORS * n_bytes)
    return path


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        models = [sparse_model(Path(folder) / f"{n_rows}.gguf", n_rows) for n_rows in (8, 1 << 19)]
        theirs = timed_python("-c", "import gguf, sys; gguf.GGUFReader(sys.argv[1])", models[0])
        print(f"gguf.GGUFReader: {theirs.seconds:.1f} s, {theirs.peak_bytes / 1e6:,.0f} MB")
        for model in models:
            runs = [timed("inspect", model) for _ in range(REPEATS)]
            seconds = statistics.median(run.seconds for run in runs)
            print(
                f"inspect, {runs[0].json['tensor_bytes'] / 1e6:,.0f} MB of tensors: {seconds:.2f} s, "
                f"{theirs.seconds / seconds:.0f} times faster (target: 20), "
                f"{max(run.peak_bytes for run in runs) / 1e6:.0f} MB (target: under 200)"
            )


if __name__ == "__main__":
    main()
