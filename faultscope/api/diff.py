"""How two files differ, why, and what it costs."""

from collections.abc import Callable
from typing import TypeVar

import msgspec

from faultscope.api.bench import bench as run_bench
from faultscope.api.evaluate import evaluate as run_evaluation
from faultscope.compare.comparison import compare
from faultscope.compare.records import Comparison
from faultscope.compare.scan import Pair, pair_up
from faultscope.container import open_model
from faultscope.engine import Probe, Settings, probe_text
from faultscope.engine.types import DEFAULT_TOKENS
from faultscope.errors import EngineError, FormatError, InputError
from faultscope.files import StrPath, check_output, write_text
from faultscope.report.diff_page import diff_page
from faultscope.sources import open_source

T = TypeVar("T")


def diff(
    a: StrPath,
    b: StrPath,
    *,
    layout_only: bool = False,
    source: StrPath | None = None,
    evaluate: bool = False,
    bench: bool = False,
    text: StrPath | None = None,
    tokens: int = DEFAULT_TOKENS,
    threads: int | None = None,
    gpu_layers: int = 0,
    html: StrPath | None = None,
    force: bool = False,
) -> Comparison:
    """Compare two models and name the causes of their differences.

    `layout_only` reads just the headers, so URLs will do. `source` is the unquantized model, from which the
    routes to both files are tried. `evaluate` and `bench` run both; if they can't be run, `notes` says why.
    """
    if layout_only and (source is not None or evaluate or bench):
        raise InputError("--layout-only reads only headers, so it can't go with --source, --eval or --bench.")
    if not evaluate and (text is not None or tokens != DEFAULT_TOKENS):
        raise InputError("--text and --tokens set the probe of --eval, so give --eval too.")
    # A mistake in these should stop the command now, and not turn into a note at its end.
    Probe(text=probe_text(text), tokens=tokens)
    Settings(threads=threads, gpu_layers=gpu_layers)
    inputs = [name for name in (a, b, source, text) if name is not None]
    if html is not None:
        check_output(html, force=force, inputs=inputs)

    if layout_only:
        pair = Pair(open_model(a, header_only=True), open_model(b, header_only=True))
    else:
        pair = pair_up(open_source(a), open_source(b))
    original = None if source is None else open_model(source)
    # An `hf:` name has a path only now.
    models = filter(None, (pair.a, pair.b, original))
    inputs += [shard.source.path for model in models for shard in model.shards if shard.source.path]
    result = compare(pair, layout_only=layout_only, source=original)

    notes: list[str] = []

    def attempt(what: str, job: Callable[[], T]) -> T | None:
        try:
            return job()
        except (EngineError, FormatError, InputError) as error:
            notes.append(f"{what} was not measured: {error}")
            return None

    evaluation = benchmark = None
    if evaluate:
        evaluation = attempt(
            "Perplexity",
            lambda: run_evaluation(
                b, against=a, text=text, tokens=tokens, threads=threads, gpu_layers=gpu_layers
            ),
        )
    if bench:
        benchmark = attempt("Speed", lambda: run_bench([a, b], threads=threads, gpu_layers=gpu_layers))
    result = msgspec.structs.replace(result, evaluation=evaluation, benchmark=benchmark, notes=notes)
    if html is not None:
        write_text(html, diff_page(result), force=force, inputs=inputs)
    return result
