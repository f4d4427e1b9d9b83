"""`blame --suggest` against llama-quantize's own mixes, at no larger size, with the same importance matrix.

The matrix comes from the zoo's calibration text and Python's built-in help, and the search fits the probe, so
neither has seen the text of `eval --long`, on which the files are judged. One search gives every size. With
--time-one, a second search for the first size alone shows what the further sizes cost.
"""

import argparse
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

from benchmarks.process import timed
from faultscope.attribution.blame import DEFAULT_BUDGET
from faultscope.attribution.plain import PlainMixes
from faultscope.base.files import atomic_output
from faultscope.engine import Settings
from faultscope.layout.container import open_model
from faultscope.layout.quants.labels import label_by_name
from faultscope.llamacpp.imatrix import read_imatrix, write_imatrix
from faultscope.llamacpp.process import run_isolated
from faultscope.llamacpp.quantize import QuantizeJob, quantize
from faultscope.llamacpp.recipe import quantizable_names
from faultscope.zoo.recipe import Calibration


def plain_file(options: argparse.Namespace, folder: Path) -> tuple[Path, Path]:
    """The first label's file as llama.cpp's quantizer makes it, and its importance matrix."""
    model, imatrix = folder / f"{options.labels[0]}.gguf", folder / "imatrix.gguf"
    if model.exists():
        return model, imatrix
    text = "\n".join([Calibration.of().text, "", *dict.fromkeys(topics.values())])[
        : options.imatrix_characters
    ]
    settings = Settings(threads=options.threads, gpu_layers=options.gpu_layers)
    run_isolated(write_imatrix, options.source, imatrix, text, "help", settings)
    with atomic_output(model, force=False) as draft:
        job = QuantizeJob(
            source=options.source,
            output=draft,
            label=label_by_name(options.labels[0]),
            pure=False,
            tensor_types={},
            imatrix=imatrix,
            threads=options.threads,
        )
        run_isolated(quantize, job)
    return model, imatrix


def race(options: argparse.Namespace, folder: Path) -> None:
    source, (model, imatrix) = open_model(options.source), plain_file(options, folder)
    mixes = PlainMixes(source, quantizable_names(source), read_imatrix(imatrix, source).importance).mixes
    n_bytes = {mix.label.name: mix.n_bytes for mix in mixes}
    sizes = [f"--size={n_bytes[label]}" for label in options.labels]
    command = ["blame", model, "--source", source.name, "--imatrix", imatrix, "--suggest", folder / "recipe"]
    command += [f"--budget={options.budget}", f"--gpu-layers={options.gpu_layers}", "--force"]
    command += [f"--threads={options.threads}"] if options.threads else []
    run = timed(*command, *sizes, cache=folder / "cache")
    (folder / "blame.json").write_text(run.output)
    for found in run.json["suggestions"]:
        plain = found["plain"]
        kl, difference = plain["scores"]["kl_mean"], plain["kl_difference"]
        print(
            f"{plain['label']:7} {plain['n_bytes']:,} bytes, KL {kl:.4f}; "
            f"written {found['n_bytes']:,} bytes, KL {found['recipe']['kl_mean']:.4f}; "
            f"the search's KL is {difference['estimate'] / kl:+.0%} "
            f"({difference['low'] / kl:+.0%} to {difference['high'] / kl:+.0%}) "
            f"on {plain['scores']['tokens_scored']:,} tokens; target -35%"
        )
    n_runs = run.json["n_runs"] + run.json["suggestion"]["n_runs"]
    print(f"{len(sizes)} sizes from {n_runs} runs: {run.cpu_seconds:.0f} CPU seconds, {run.seconds:.0f} s")
    if options.time_one:
        one = timed(*command, sizes[0])
        ratio = run.cpu_seconds / one.cpu_seconds
        print(
            f"one size: {one.cpu_seconds:.0f} CPU seconds; all take {ratio:.2f} x that; target 1.5 for five"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="an F16 or BF16 file")
    parser.add_argument("--labels", nargs="+", default=["Q4_K_M", "IQ4_XS", "Q3_K_M"])
    parser.add_argument("--budget", type=int, default=DEFAULT_BUDGET)
    parser.add_argument("--imatrix-characters", type=int, default=10_000)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--keep", type=Path, help="a folder to work in, so that a stopped run resumes")
    parser.add_argument("--gpu-layers", type=int, default=0)
    parser.add_argument("--time-one", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        race(options, options.keep or Path(folder))


if __name__ == "__main__":
    main()
