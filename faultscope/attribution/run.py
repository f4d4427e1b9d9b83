"""One run of `blame`, from two opened files to the report's record."""

from collections.abc import Mapping

from faultscope.attribution.client import SwapClient
from faultscope.attribution.harm import harm_of
from faultscope.attribution.judge import RecipeJudge
from faultscope.attribution.origin import (
    ChangedTensor,
    changed_tensors,
    differing_settings,
    first_few,
    is_quantized,
)
from faultscope.attribution.recipe import RecipeRequest, TensorTypes, recipe_text
from faultscope.attribution.records import Blame, Suggestion
from faultscope.attribution.search import Group, badness, coarse_to_fine
from faultscope.attribution.suggest import RecipeSearch
from faultscope.attribution.summary import Attribution, finite_mean, same_kl
from faultscope.attribution.variety import carried_over, varied_probe
from faultscope.base.arrays import Floats
from faultscope.base.errors import option
from faultscope.engine.runnable import require_runnable
from faultscope.engine.types import Probe
from faultscope.layout.container import Model
from faultscope.llamacpp.settings import Settings


def attribute(
    model: Model,
    source: Model,
    probe: Probe,
    settings: Settings,
    *,
    budget: int,
    request: RecipeRequest | None,
) -> tuple[Blame, list[str]]:
    """The blame, and the text of each recipe that is requested."""
    for each in (model, source):
        require_runnable(each, probe.tokens)
    changed = changed_tensors(model, source)
    with SwapClient(model, source, probe, settings, keeps=bool(request)) as client:
        overview = client.overview
        search = RecipeSearch(model, source, request, overview.retypable_names, settings) if request else None
        names = [name for name in changed if name in overview.read_names]
        all_swapped = client.kl_swapped(names)
        measured, n_runs = coarse_to_fine(names, budget, client.kl_swapped)
        judged = _suggestions(request, search, client, measured, budget) if request and search else []

    notes = overview.text_used.notes + _notes_on_files(model, source, changed, request)
    if unread := [name for name in changed if name not in overview.read_names]:
        notes.append(f"Scoring a text never reads {first_few(unread)}, so the figures say nothing of that.")
    if overview.retokenized:
        notes.append(
            "The model splits the text otherwise than the source. Both were given the source's tokens."
        )
    if not same_kl(finite_mean(all_swapped), finite_mean(overview.kl)):
        keys = differing_settings(model, source)
        notes.append(
            f"With all tensors swapped in, KL is {badness(all_swapped):.3g} and not the file's own "
            f"{badness(overview.kl):.3g}, so the files differ in more than their tensors"
            + (f": in {first_few(keys)}." if keys else ".")
        )
    parts = Attribution(overview.kl, measured, changed)
    whole = parts.whole()
    blame = Blame(
        model=model.name,
        source=source.name,
        n_bytes=model.n_bytes,
        kl_mean=whole.kl_mean,
        kl_error=whole.kl_error,
        kl_all_swapped=finite_mean(all_swapped),
        kl_floor=overview.kl_floor,
        tensors=parts.tensors(),
        groups=parts.groups(),
        by_role=parts.by_role(),
        by_layer=parts.by_layer(),
        remainder=parts.remainder(),
        tokens_scored=len(overview.kl),
        text_used=overview.text_used,
        n_runs=n_runs,
        backend=overview.backend,
        suggestion=judged[0][0] if judged else None,
        suggestions=[suggestion for suggestion, _ in judged],
        notes=notes,
    )
    return blame, [recipe_text(recipe) for _, recipe in judged]


def _suggestions(
    request: RecipeRequest, search: RecipeSearch, blamer: SwapClient, kls: Mapping[Group, Floats], budget: int
) -> list[tuple[Suggestion, TensorTypes]]:
    """Search for a recipe of each size, and judge it. Only one worker holds a model at a time."""
    harms, n_runs = {group: harm_of(kl, blamer.overview) for group, kl in kls.items()}, 0
    varied = varied_probe(blamer.probe)
    with blamer.moved_to(varied) if varied else blamer as client:
        if varied:
            harms, n_runs = carried_over(
                harms, budget // 2, lambda names: harm_of(client.kl_swapped(names), client.overview)
            )
        found, n_trials = search.fit(harms, client, budget - n_runs)
    with RecipeJudge(request, search, client) as judge:
        judged = [
            judge.suggestion(*each, n_runs + n_trials) for each in zip(request.rungs, found, strict=True)
        ]
    search.shelf.clear()
    return judged


def _notes_on_files(
    model: Model, source: Model, changed: dict[str, ChangedTensor], request: RecipeRequest | None
) -> list[str]:
    notes = []
    if is_quantized(source):
        notes.append(
            "The source is itself quantized, so KL is measured from it and not from the original weights. "
            "An F16 or BF16 source gives sharper figures and better recipes."
        )
    if foreign := [name for name, each in changed.items() if not each.is_rounding]:
        notes.append(
            f"Rounding the source doesn't give {first_few(foreign)}. Those weights were edited or damaged."
        )
    if request and not request.imatrix and "quantize.imatrix.file" in model.metadata:
        notes.append(
            f"The model says that it was made with an importance matrix, and the recipe has none. "
            f"Give that file as {option('imatrix')} for a fair contest."
        )
    return notes
