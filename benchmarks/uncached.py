"""`check` and `seal` of a file that is not in the page cache, against the same commands of another checkout.

A proof reads the disk a second time only where the file is cached, so this should cost nothing extra.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TARGET = 1.2


def seconds(checkout: Path, model: Path, *words: str) -> float:
    with model.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    command = [sys.executable, "-m", "faultscope", words[0], str(model), *words[1:]]
    # An installed package is compiled once, which the first round does here.
    compiled = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(model.parent / "compiled")}
    start = time.perf_counter()
    subprocess.run(command, cwd=checkout, env=os.environ | compiled, check=True, capture_output=True)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("checkout", type=Path, help="the root of the other checkout")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    checkouts = Path(__file__).parent.parent, options.checkout
    with tempfile.TemporaryDirectory() as folder:
        copies = [shutil.copy(options.model, Path(folder, f"{side}.gguf")) for side in ("ours", "theirs")]
        for words in (("seal", "--force"), ("check",)):
            rounds = [
                [seconds(checkout, copy, *words) for checkout, copy in zip(checkouts, copies, strict=True)]
                for _ in range(options.rounds)
            ]
            ours, theirs = map(min, zip(*rounds, strict=True))
            print(f"{words[0]:6}{ours:.2f} s against {theirs:.2f} s: {ours / theirs:.2f} (target {TARGET})")


if __name__ == "__main__":
    main()
