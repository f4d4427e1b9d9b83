"""One fault in a real model: its measurement must give what a fresh load of the faulty copy does."""

import json
import math
import platform
import subprocess
import sys
import tempfile
from pathlib import Path

from faultscope.zoo import build_file

# Short and late in the model, since an emulator runs it.
PROBE = ("--tokens", "8", "--threads", "2")
SITE = ("--tensor", "blk.28.ffn_down.weight", "--block", "7", "--field", "d", "--field-bit", "14")


def faultscope(*arguments):
    command = [sys.executable, "-m", "faultscope", *arguments, *PROBE, "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


with tempfile.TemporaryDirectory() as folder:
    copy = Path(folder, "faulty.gguf")
    injected = faultscope("inject", build_file("smollm2-135m", "Q4_0"), *SITE, "--output", copy)
    loaded = faultscope("eval", copy)

print(
    f"{platform.system()} {platform.machine()}: {injected['outcome']}, by {injected['method']}. Perplexity "
    f"goes from {injected['ppl_clean']:.6g} to {injected['ppl']:.9g}; a fresh load gives {loaded['ppl']:.9g}."
)
assert injected["outcome"] == "collapsed"
assert math.isclose(injected["ppl"], loaded["ppl"], rel_tol=1e-9)
