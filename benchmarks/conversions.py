"""The zoo's F16 files against llama.cpp's converter and llama-perplexity, if that is on PATH.

python -m benchmarks.conversions [NAME...]
"""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import faultscope
from faultscope.engine import probe_text
from faultscope.zoo import build_file
from tests.support.checkpoints import CONVERTER_DIGESTS, CONVERTER_SPLITTERS, content_digest

CTX, CHUNKS = 256, 2


def llama_perplexity(model: Path) -> float:
    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder) / "text"
        text.write_text(probe_text(None))
        command = ["llama-perplexity", "-m", model, "-f", text, "-c", CTX, "-b", CTX, "--chunks", CHUNKS]
        ran = subprocess.run([*map(str, command)], capture_output=True, text=True, check=True)
    return float(re.findall(r"Final estimate: PPL = ([\d.]+)", ran.stdout + ran.stderr)[0])


def main(names: list[str]) -> None:
    for name in names or CONVERTER_DIGESTS:
        model = build_file(name, "F16")
        digest = content_digest(model, CONVERTER_SPLITTERS.get(name))
        verdict = "the same as" if digest == CONVERTER_DIGESTS[name] else "DIFFERENT FROM"
        print(f"{name}: tensors and vocabulary are {verdict} those of llama.cpp's converter")
        if shutil.which("llama-perplexity"):
            ours, theirs = faultscope.evaluate(model, ctx=CTX, chunks=CHUNKS).ppl, llama_perplexity(model)
            gap = ours / theirs - 1
            print(f"  perplexity {ours:.4f} against {theirs:.4f}: {gap:+.3%} (target: within 0.2%)")


if __name__ == "__main__":
    main(sys.argv[1:])
