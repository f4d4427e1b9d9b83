"""`verify --runtime` beside one plain load and pass on each build.

python -m benchmarks.verify_runtime DIR [MODEL]
"""

import sys

from benchmarks.process import timed, timed_python
from faultscope.llamacpp.builds import library_folder, proved
from faultscope.verification.runtime.compare import DEFAULT_TOKENS
from faultscope.zoo import build_file

_PLAIN_PASS = """
import sys
from pathlib import Path
from faultscope.llamacpp.bindings import adopt
from faultscope.llamacpp.runtime import Context, LoadedModel
from faultscope.llamacpp.settings import Settings
adopt(Path(sys.argv[1]))
model = LoadedModel([sys.argv[2]], Settings(threads=1, flash_attention=True), mapped=True)
n_tokens = int(sys.argv[3])
Context(model, n_tokens).decode(model.tokenize("The wren sang twice. " * n_tokens)[:n_tokens])
"""


def main(runtime: str, model: str | None = None) -> None:
    path = model or build_file("smollm2-135m", "Q4_K_M")
    plain = {
        proved(folder).build: timed_python("-c", _PLAIN_PASS, folder, path, DEFAULT_TOKENS)
        for folder in (library_folder(), library_folder(runtime))
    }
    whole = timed("verify", path, "--runtime", runtime, "--threads", 1)
    for label, run in {**plain, "verify": whole}.items():
        print(f"{label:26}{run.seconds:7.1f} s {run.cpu_seconds:7.1f} s of CPU")
    ratio = whole.cpu_seconds / sum(run.cpu_seconds for run in plain.values())
    print(f"verify takes {ratio:.2f} times their CPU time (target: 3)")


if __name__ == "__main__":
    main(*sys.argv[1:])
