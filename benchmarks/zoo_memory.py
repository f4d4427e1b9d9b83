"""The memory of a build from an empty cache, beside llama.cpp's quantizer alone.

python -m benchmarks.zoo_memory [NAME]
"""

import sys
import tempfile
from pathlib import Path

from benchmarks.process import timed, timed_python

_QUANTIZE = """
import ctypes, sys, llama_cpp
quiet = llama_cpp.llama_log_callback(lambda *_: None)
llama_cpp.llama_log_set(quiet, None)
params = llama_cpp.llama_model_quantize_default_params()
params.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0
sys.exit(llama_cpp.llama_model_quantize(sys.argv[1].encode(), sys.argv[2].encode(), ctypes.byref(params)))
"""


def main(name: str = "smollm2-1.7b") -> None:
    with tempfile.TemporaryDirectory() as folder:
        built = timed("zoo", "build", name, "--quant", "F16,Q4_0", "--out", folder)
        alone = timed_python("-c", _QUANTIZE, built.json["files"][0], Path(folder) / "alone.gguf")
    built_gb, alone_gb = built.total_peak_bytes / 1e9, alone.total_peak_bytes / 1e9
    # The command converts in its own process, which is the first of each sample.
    converting_gb = max(sample[0] for sample in built.samples if sample) / 1e9
    print(f"zoo build {name}, F16 and Q4_0: {built_gb:.2f} GB ({converting_gb:.2f} GB while converting)")
    print(f"llama.cpp's quantizer alone: {alone_gb:.2f} GB")
    print(f"beyond the quantizer: {built_gb - alone_gb:.2f} GB (target: under 2 GB)")


if __name__ == "__main__":
    main(*sys.argv[1:])
