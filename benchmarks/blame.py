"""`blame` against making and scoring a file for each tensor.

The files are made for a few evenly spread tensors, and their time is scaled up to all. Each holds one tensor
in the model's type and copies the rest, which is the least work that llama.cpp's quantizer can be given.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.process import timed
from faultscope.attribution.recipe import patterns
from faultscope.layout.container import Model, open_model
from faultscope.layout.quants.labels import label_by_name
from faultscope.llamacpp.process import run_isolated
from faultscope.llamacpp.quantize import QuantizeJob, quantize
from faultscope.zoo import build_file


def _quantize_one(source: Model, model: Model, name: str, output: Path) -> None:
    types = {tensor.name: tensor.type for tensor in source.tensors if tensor.n_rows > 1}
    job = QuantizeJob(
        source=source.paths[0],
        output=output,
        label=label_by_name("Q8_0"),
        pure=False,
        tensor_types=patterns(types | {name: model.by_name[name].type}),
        imatrix=None,
        threads=None,
    )
    run_isolated(quantize, job)


def race(source: Model, model: Model, n_sampled: int, gpu_layers: int) -> None:
    offload = f"--gpu-layers={gpu_layers}"
    run = timed("blame", model.name, "--source", source.name, offload)
    blamed = {tensor["name"]: tensor["kl_mean"] for tensor in run.json["tensors"]}
    backend = run.json["backend"]
    print(f"blame of {len(blamed)} tensors of {model.paths[0].name} on {backend}: {run.seconds:.1f} s")
    peak_mb = max(run.peak_bytes, *map(sum, run.samples)) / 1e6
    print(f"  memory {peak_mb:,.0f} MB; target under {(source.n_bytes + model.n_bytes) / 1e6 + 1000:,.0f} MB")

    in_order = [tensor.name for tensor in model.tensors if tensor.name in blamed]
    names = [in_order[int(place)] for place in np.linspace(0, len(in_order) - 1, n_sampled)]
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder) / f"{name}.gguf" for name in names]
        started = time.perf_counter()
        for name, file in zip(names, files, strict=True):
            _quantize_one(source, model, name, file)
        quantize_s = time.perf_counter() - started
        alone = [timed("eval", file, "--against", source.name, offload) for file in files]
        together = timed("eval", *files, "--against", source.name, offload)
    gap = max(abs(each.json["kl_mean"] / blamed[name] - 1) for name, each in zip(names, alone, strict=True))
    print(f"a file for each, from {n_sampled} of them, whose KLs differ from blame's by at most {gap:.1e}:")
    ways = {
        "an eval for each file": sum(each.seconds for each in alone),
        "one eval for all": together.seconds,
    }
    for way, score_s in ways.items():
        total_s = (quantize_s + score_s) / n_sampled * len(blamed)
        print(f"  {way:22} {total_s:6.0f} s  {total_s / run.seconds:5.1f} x blame's time")
    print("target: 10 x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("n_sampled", nargs="?", type=int, default=5, help="tensors that get a file")
    parser.add_argument("zoo_name", nargs="?", default="smollm2-135m", help="its Q4_K_M is blamed")
    parser.add_argument(
        "--files", nargs=2, type=Path, metavar=("MODEL", "SOURCE"), help="instead of the zoo's"
    )
    parser.add_argument("--gpu-layers", type=int, default=0)
    options = parser.parse_args()
    paths = options.files or [build_file(options.zoo_name, quant) for quant in ("Q4_K_M", "F16")]
    model, source = map(open_model, paths)
    race(source, model, options.n_sampled, options.gpu_layers)


if __name__ == "__main__":
    main()
