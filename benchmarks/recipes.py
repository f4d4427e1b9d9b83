"""`blame --suggest` against llama-quantize's own mixes, at no larger size, with the same importance matrix.

The matrix comes from the zoo's calibration text and Python's built-in help, and the search fits texts of its
own, so neither has seen the text of `eval --long`. The files are judged on all of that, even where its start
would settle the contest. One search gives every size. With --time, the command is timed instead, for the
first size and for all of them, each with an empty cache.
"""

import argparse
import os
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from unittest import mock

from benchmarks.process import timed
from faultscope import blame
from faultscope.attribution import judge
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


def plain_sizes(options: argparse.Namespace, imatrix: Path) -> list[int]:
    source = open_model(options.source)
    mixes = PlainMixes(source, quantizable_names(source), read_imatrix(imatrix, source).importance).mixes
    n_bytes = {mix.label.name: mix.n_bytes for mix in mixes}
    return [n_bytes[label] for label in options.labels]


def race(options: argparse.Namespace, model: Path, imatrix: Path, recipe: Path) -> None:
    with mock.patch.object(judge, "_EARLY_ENDS", ()):
        result = blame(
            model,
            source=options.source,
            imatrix=imatrix,
            suggest=recipe,
            size=plain_sizes(options, imatrix),
            force=True,
            threads=options.threads,
            gpu_layers=options.gpu_layers,
        )
    for found in result.suggestions:
        plain = found.plain
        kl, difference = plain.scores.kl_mean, plain.kl_difference
        print(
            f"{plain.label:7} {plain.n_bytes:,} bytes, KL {kl:.4f}; "
            f"written {found.n_bytes:,} bytes, KL {found.recipe.kl_mean:.4f}; "
            f"the search's KL is {difference.estimate / kl:+.0%} "
            f"({difference.low / kl:+.0%} to {difference.high / kl:+.0%}) "
            f"on {plain.scores.tokens_scored:,} tokens; target -35%"
        )


def time_ladder(options: argparse.Namespace, model: Path, imatrix: Path, recipe: Path) -> None:
    sizes = [f"--size={n_bytes}" for n_bytes in plain_sizes(options, imatrix)]
    command = [
        "blame",
        model,
        "--source",
        options.source,
        "--imatrix",
        imatrix,
        "--suggest",
        recipe,
        "--force",
    ]
    command += [f"--gpu-layers={options.gpu_layers}"]
    command += [f"--threads={options.threads}"] if options.threads else []
    one, ladder = (timed(*command, *some).cpu_seconds for some in (sizes[:1], sizes))
    print(
        f"one size: {one:.0f} CPU seconds; {len(sizes)} sizes: {ladder:.0f}, "
        f"or {ladder / one:.2f} x that; target 1.5 for five"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="an F16 or BF16 file")
    parser.add_argument("--labels", nargs="+", default=["Q4_K_M", "IQ4_XS", "Q3_K_M"])
    parser.add_argument("--imatrix-characters", type=int, default=10_000)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--keep", type=Path, help="a folder to work in, so that a stopped run resumes")
    parser.add_argument("--gpu-layers", type=int, default=0)
    parser.add_argument("--time", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.keep or Path(temporary)
        os.environ["FAULTSCOPE_CACHE"] = str(folder / "cache")
        measure = time_ladder if options.time else race
        measure(options, *plain_file(options, folder), folder / "recipe")


if __name__ == "__main__":
    main()
