"""Every command once on a zoo model, with small options: python -m benchmarks.commands [NAME [GROUP...]]

Prints each one's wall time, CPU time and peak memory, and exits with 1 if any failed. Memory is that of the
command and its workers together, mapped files included. `demo` is left out, since it has a model of its own.
"""

import contextlib
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.process import timed_python
from faultscope.zoo import build_file

QUANTS = ("F16", "Q8_0", "Q4_0")
PROBE = "--tokens 32"
CAMPAIGN = "--workers 1 --tokens 16"
FAULT = "--tensor blk.1.attn_output.weight --block 7 --field d --field-bit 14"
EXPONENTS = "--only scale_exponent --role ffn_down --no-defences"
VALUE = "--position 2 --element 5 --value-bit"
TASK = '{"prompt": "The capital of France is", "answer": "Paris"}'


class Step(NamedTuple):
    label: str
    arguments: str
    """Those that follow the label's words."""
    status: int = 0


# A step may use what an earlier one of its group wrote.
GROUPS = {
    "zoo": [Step("zoo list", ""), Step("zoo build", "{name} --quant Q4_0")],
    "inspect": [
        Step("inspect", "Q4_0.gguf"),
        Step("inspect --provenance", "Q4_0.gguf"),
        Step("locate", "Q4_0.gguf --bit 200000000"),
    ],
    "check": [Step("check", "Q4_0.gguf"), Step("check --run", f"Q4_0.gguf {PROBE}")],
    "repair": [
        Step("seal", "Q4_0.gguf -o model.seal"),
        Step("inject --no-eval", f"Q4_0.gguf {FAULT} -o faulty.gguf"),
        Step("check --seal", "model.seal faulty.gguf", status=1),
        Step("repair --seal", "model.seal faulty.gguf -o mended.gguf"),
        Step("repair --guess", "faulty.gguf -o mended.gguf --force"),
    ],
    "inject": [
        Step("inject", f"Q4_0.gguf {FAULT} {PROBE}"),
        Step("inject --at activation", f"Q4_0.gguf --tensor blk.1.ffn_up.weight {VALUE} 30 {PROBE}"),
        Step("inject --at key", f"Q4_0.gguf --layer 1 --step 10 {VALUE} 14 {PROBE}"),
    ],
    "eval": [
        Step("eval", f"Q4_0.gguf {PROBE}"),
        Step("eval --against", f"F16.gguf Q4_0.gguf {PROBE}"),
        Step("eval --tasks", "tasks.jsonl Q4_0.gguf"),
    ],
    "risk": [Step("risk", f"Q4_0.gguf {PROBE}")],
    "diff": [
        Step("diff", "Q4_0.gguf Q8_0.gguf", status=1),
        Step("diff --eval", f"Q4_0.gguf Q8_0.gguf --source F16.gguf {PROBE}", status=1),
    ],
    "blame": [Step("blame", f"Q4_0.gguf --source F16.gguf --budget 16 {PROBE}")],
    "bench": [Step("bench", "Q4_0.gguf --rounds 3 --prompt-tokens 16 --decode-tokens 4")],
    "campaign": [
        Step("campaign plan", f"Q4_0.gguf --trials 20 {CAMPAIGN}"),
        Step("campaign run", f"Q4_0.gguf Q8_0.gguf --out run.db --trials 20 {CAMPAIGN}"),
        Step("campaign report", "run.db --html run.html"),
        Step("campaign export", "run.db"),
        Step("campaign compare", "run.db"),
        Step("campaign run --at", f"activation Q4_0.gguf --out running.db --trials 10 {CAMPAIGN}"),
    ],
    "precision": [Step("campaign run --precision", f"0.5 Q4_0.gguf --out precise.db --trials 60 {CAMPAIGN}")],
    "fit-risk": [
        # A fit needs 20 hard failures and 20 other flips.
        Step("campaign run --field-bit", f"10,14 {EXPONENTS} Q4_0.gguf --out fit.db --trials 100 {CAMPAIGN}"),
        Step("fit-risk", "fit.db --output coefficients.json"),
    ],
}


def main(name: str = "smollm2-135m", *groups: str) -> int:
    files = {f"{quant}.gguf": build_file(name, quant) for quant in QUANTS}
    print(
        f"{name}: " + ", ".join(f"{link} {file.stat().st_size / 1e6:,.0f} MB" for link, file in files.items())
    )
    print(f"{'command':28}{'wall s':>8}{'CPU s':>8}{'peak MB':>9}")
    n_failed = 0
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("tasks.jsonl").write_text(TASK)
        for link, file in files.items():
            Path(link).symlink_to(file)
        for step in (step for group in groups or GROUPS for step in GROUPS[group]):
            words = [word.format(name=name) for word in f"{step.label} {step.arguments}".split()]
            ran = timed_python("-m", "faultscope", *words, check=False)
            row = f"{step.label:28}{ran.seconds:8.1f}{ran.cpu_seconds:8.1f}{ran.total_peak_bytes / 1e6:9,.0f}"
            if ran.status != step.status:
                n_failed += 1
                row += f"  FAILED with status {ran.status}"
            print(row, flush=True)
    return 1 if n_failed else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
