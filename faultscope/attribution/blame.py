"""Which tensors cause a quantized file's drift, and a recipe that would drift less."""

import re
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from typing import Unpack

from faultscope.attribution.recipe import RecipeRequest, Rung
from faultscope.attribution.records import Blame
from faultscope.attribution.run import attribute
from faultscope.base.arguments import Count, checked
from faultscope.base.errors import InputError, option
from faultscope.base.files import StrPath, atomic_outputs, expanded, write_draft
from faultscope.engine.options import RunOptions, probe_of
from faultscope.engine.types import DEFAULT_TOKENS
from faultscope.layout.container import open_model
from faultscope.layout.sources import LocalFile
from faultscope.llamacpp.builds import on_build
from faultscope.llamacpp.settings import settings_of
from faultscope.report.blame import blame_page

DEFAULT_BUDGET = 300
MAX_SIZES = 32

_SIZE = re.compile(
    r"(?P<number>\d{1,3}(,\d{3}){2,5}|\d{1,18}(\.\d{1,9})?) *((?P<prefix>[kmgt])(?P<binary>i)?)?b?"
)


@checked
@on_build
def blame(
    model: StrPath,
    *,
    source: StrPath,
    suggest: StrPath | None = None,
    size: int | str | Sequence[int | str] | None = None,
    imatrix: StrPath | None = None,
    budget: Count = DEFAULT_BUDGET,
    html: StrPath | None = None,
    force: bool = False,
    **options: Unpack[RunOptions],
) -> Blame:
    """Measure the KL divergence that each tensor of a model causes alone, by swapping it into the `source`.

    With more tensors than `budget` runs, whole roles are measured and the worst are split. `suggest` is where
    to write a recipe for llama-quantize, of at most `size` bytes (by default the model's own), to be built
    with `imatrix` if that is given. A list of sizes gives a recipe for each, named after its size.
    """
    if suggest is None and (size is not None or imatrix is not None):
        raise InputError(
            f"{option('size')} and {option('imatrix')} shape a recipe, so give {option('suggest')} too."
        )
    if options.get("tokens") is None and options.get("windows") not in (None, 1):
        # Otherwise a short text would be cut into ever shorter windows.
        options["tokens"] = DEFAULT_TOKENS
    probe, settings = probe_of(options), settings_of(options)
    quantized, original = open_model(model), open_model(source)
    request = None
    if suggest is not None:
        request = RecipeRequest(
            rungs=_rungs(expanded(suggest), quantized.n_bytes if size is None else size),
            imatrix=None if imatrix is None else LocalFile.open(imatrix),
        )
    outputs: list[StrPath] = [rung.path for rung in request.rungs] if request else []
    if html is not None:
        outputs.append(html)
    inputs = [*quantized.paths, *original.paths, *filter(None, (options.get("text"), imatrix))]

    # The drafts are made first, so that an output which can't be written stops the work before it starts.
    with atomic_outputs(outputs, force=force, inputs=inputs) as drafts:
        result, recipes = attribute(quantized, original, probe, settings, budget=budget, request=request)
        for draft, recipe in zip(drafts, recipes, strict=False):
            draft.write_text(recipe, "ascii")
        if html is not None:
            write_draft(drafts[-1], blame_page(result))
    return result


def _rungs(path: Path, size: int | str | Sequence[int | str]) -> list[Rung]:
    """One size is written to `path` itself, and each of several to a name such as recipe-90MB.txt."""
    sizes = {_size_in_bytes(each): each for each in ([size] if isinstance(size, int | str) else size)}
    if not 1 <= len(sizes) <= MAX_SIZES:
        raise InputError(f"{option('size')} takes 1 to {MAX_SIZES} sizes, not {len(sizes):,}.")
    if len(sizes) == 1:
        return [Rung(path, *sizes)]
    words = {n_bytes: re.sub(r"[\s,]", "", str(typed)) for n_bytes, typed in sizes.items()}
    return [
        Rung(path.parent / f"{path.stem}-{word}{path.suffix}", n_bytes) for n_bytes, word in words.items()
    ]


def _size_in_bytes(size: int | str) -> int:
    if isinstance(size, int):
        return size
    match = _SIZE.fullmatch(size.strip().lower())
    if not match:
        raise InputError(f"{option('size')} takes bytes, such as 90000000, 90MB or 4.5GiB, not {size!r}.")
    power = "kmgt".index(match["prefix"]) + 1 if match["prefix"] else 0
    return int(Decimal(match["number"].replace(",", "")) * (1024 if match["binary"] else 1000) ** power)
