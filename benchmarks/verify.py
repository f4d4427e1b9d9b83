"""`verify --checkpoint` beside one plain load and pass on each side.

python -m benchmarks.verify [NAME [QUANT]]
"""

import sys

from benchmarks.process import timed, timed_python
from faultscope.verification.checkpoint.folder import checkpoint_folder
from faultscope.verification.samples import DEFAULT_TOKENS
from faultscope.zoo import build_file, read_manifests

_LLAMA_CPP = """
import sys, llama_cpp
n_tokens = int(sys.argv[2])
model = llama_cpp.Llama(sys.argv[1], n_ctx=n_tokens, logits_all=True, verbose=False)
model.eval(model.tokenize(b"The wren sang twice. " * n_tokens)[:n_tokens])
"""
_TRANSFORMERS = """
import sys, torch, transformers
transformers.logging.disable_progress_bar()
n_tokens = int(sys.argv[2])
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
tokens = tokenizer("The wren sang twice. " * n_tokens, verbose=False)
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
with torch.no_grad():
    model(torch.tensor([tokens["input_ids"][:n_tokens]]))
"""


def main(name: str = "smollm2-135m", quant: str = "Q4_0") -> None:
    model, entry = build_file(name, quant), read_manifests()[name]
    folder = checkpoint_folder(f"hf:{entry.repo}@{entry.revision}")
    plain = {
        "llama.cpp": timed_python("-c", _LLAMA_CPP, model, DEFAULT_TOKENS),
        "transformers": timed_python("-c", _TRANSFORMERS, folder, DEFAULT_TOKENS),
    }
    whole = timed("verify", model, "--checkpoint", folder)
    print(f"{name} in {quant}, {DEFAULT_TOKENS} tokens")
    for label, run in {**plain, "verify": whole}.items():
        print(
            f"{label:14}{run.seconds:7.1f} s {run.cpu_seconds:7.1f} s of CPU {run.peak_bytes / 1e9:6.2f} GB"
        )
    ratio = whole.seconds / sum(run.seconds for run in plain.values())
    cpu_ratio = whole.cpu_seconds / sum(run.cpu_seconds for run in plain.values())
    print(f"verify takes {ratio:.2f} times their time, and {cpu_ratio:.2f} times their CPU time (target: 3)")


if __name__ == "__main__":
    main(*sys.argv[1:])
