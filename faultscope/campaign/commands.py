"""Campaigns: many faults, drawn so that their rates hold for the whole file."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Unpack, overload

from faultscope.base.arguments import as_list, checked
from faultscope.base.errors import InputError, OutputError, option
from faultscope.base.files import StrPath, check_output, check_outputs, expanded, write_text
from faultscope.base.progress import log
from faultscope.campaign.analysis.results import CampaignComparison, CampaignReport, CampaignReports
from faultscope.campaign.design.populations import population_of
from faultscope.campaign.options import CampaignOptions, read_options
from faultscope.campaign.results import CampaignResults, open_run
from faultscope.campaign.run.campaign import Campaign, run_model
from faultscope.campaign.run.plan import CampaignPlan, plan_campaign
from faultscope.campaign.run.recheck import require_same_functions
from faultscope.campaign.run.resume import begin
from faultscope.campaign.run.targets import list_targets, nothing_ran, require_one_model
from faultscope.campaign.run.workers.local import LocalPool, MakePool
from faultscope.campaign.spec import read_table
from faultscope.campaign.store.export import evidence_rows
from faultscope.campaign.store.opening import holds_results, read_store, scratch_copy, write_store
from faultscope.campaign.store.rows import EvidenceRow, TrialRow
from faultscope.engine.types import COLLAPSE_RATIO
from faultscope.layout.container.discover import is_gguf
from faultscope.llamacpp.builds import on_build


@checked
@on_build
def campaign_plan(
    source: StrPath | Sequence[StrPath],
    *,
    out: StrPath | None = None,
    cluster: str | None = None,
    force: bool = False,
    **options: Unpack[CampaignOptions],
) -> CampaignPlan:
    """Work out a campaign's strata and time, without running any of its trials.

    `out` keeps them for the run. One that holds results is never changed: they are allowed for, or with
    `force` ignored. Without `out`, the sizes of the risk bands are estimated from a sample, which is quicker.
    """
    with _opened(source, out, cluster, force, options, planning=True) as campaign:
        plan = plan_campaign(campaign)
    if not plan.models:
        raise nothing_ran([failure.error for failure in plan.failed])
    return plan


@checked
@on_build
def campaign_run(
    source: StrPath | Sequence[StrPath],
    *,
    out: StrPath,
    html: StrPath | None = None,
    cluster: str | None = None,
    force: bool = False,
    salvage: bool = False,
    **options: Unpack[CampaignOptions],
) -> CampaignReport:
    """Run or resume a campaign into the results file `out`. `source` is a spec file, or models.

    A model that can't be run is listed in the report's `failed`. It is an error only if no model could be.
    `salvage` keeps what is intact of a damaged results file, and measures the rest again. `force` starts
    again, and keeps the results so far as `OUT.replaced`.
    """
    if html is not None:
        from faultscope.report.campaign.page import is_campaign_page

        if os.path.realpath(expanded(html)) == os.path.realpath(expanded(out)):
            raise InputError(f"{option('html')} and {option('out')} name one file.")
        # The same command resumes a run, and then renews its own page.
        if not force and os.path.lexists(expanded(html)) and not is_campaign_page(expanded(html)):
            raise OutputError(f"{html} exists, and is no campaign's page. Name another file for the page.")
    with _opened(source, out, cluster, force, options, salvage=salvage, page=html) as campaign:
        campaign.each_model(run_model)
    results = open_run(out)
    if html is not None:
        results.write_page(html, force=True)
    report = results.report()
    if not any(model.trials for model in report.models):
        raise nothing_ran([failure.error for failure in report.failed])
    return report


# The overloads only tell a type checker that one run gives one report.
@overload
def campaign_report(run: StrPath, **options: Any) -> CampaignReport: ...
@overload
def campaign_report(run: Sequence[StrPath], **options: Any) -> CampaignReport | CampaignReports: ...
@checked  # type: ignore[misc]
def campaign_report(
    run: StrPath | Sequence[StrPath],
    *,
    html: StrPath | None = None,
    figures: StrPath | None = None,
    markdown: StrPath | None = None,
    latex: StrPath | None = None,
    collapse_ratio: float = COLLAPSE_RATIO,
    upset_rate: float | None = None,
    force: bool = False,
) -> CampaignReport | CampaignReports:
    """Estimate a run's rates, finished or not. Several runs give `CampaignReports`.

    `figures` is a folder, which gets each chart as SVG and PDF, with its numbers as CSV. `markdown` and
    `latex` are files for the tables that compare files, fault models and defences. `upset_rate` is in FIT
    per Mbit.
    """
    first, *others = runs = _open_runs(run, collapse_ratio)
    if html is not None and others:
        raise InputError(f"{option('html')} writes the page of one run. Report each by itself for that.")
    reports = [each.report(upset_rate=upset_rate) for each in runs]
    result = CampaignReports(runs=reports, comparison=first.compare(*others)) if others else reports[0]
    files = [path for path in (html, markdown, latex) if path is not None]
    inputs = [path for each in runs for path in each.inputs]
    check_outputs(files, force=force, inputs=inputs)
    if figures is not None:
        log.info("Wrote %d files to %s.", len(first.write_figures(figures, *others, force=force)), figures)
    if markdown is not None:
        write_text(markdown, first.markdown(*others), force=force, inputs=inputs)
    if latex is not None:
        write_text(latex, first.latex(*others), force=force, inputs=inputs)
    if html is not None:
        first.write_page(html, upset_rate=upset_rate, force=force)
    return result


@checked
def campaign_compare(
    runs: StrPath | Sequence[StrPath], *, on: str = "hard", collapse_ratio: float = COLLAPSE_RATIO
) -> CampaignComparison:
    """Compare the files, fault models and defences in one or several results files on an event or a value."""
    first, *others = _open_runs(runs, collapse_ratio)
    return first.compare(*others, on=on)


def _open_runs(runs: StrPath | Sequence[StrPath], collapse_ratio: float) -> list[CampaignResults]:
    given: list[StrPath] = as_list(runs)
    if not given:
        raise InputError("Name at least one results file.")
    distinct = {os.path.realpath(expanded(run)): run for run in given}
    if len(distinct) == 1 < len(given):
        raise InputError(f"{given[0]} and {given[1]} are one file. Name it once, or name another run.")
    return [open_run(run, collapse_ratio=collapse_ratio) for run in distinct.values()]


@checked
def campaign_export(run: StrPath, *, collapse_ratio: float = COLLAPSE_RATIO) -> Iterator[TrialRow]:
    """Every trial of a run, with its population weight. Rows are read as they are asked for."""
    return open_run(run, collapse_ratio=collapse_ratio).rows()


@checked
def campaign_evidence(run: StrPath) -> Iterator[EvidenceRow]:
    """What a run to a precision rests on besides its single trials: proofs, the census and screens."""
    with read_store(run) as store:
        if not store.info().spec.uses_screens:
            raise InputError(f"{run} holds single trials only. A run with a {option('precision')} has more.")
    return evidence_rows(run)


def _is_spec(name: str) -> bool:
    """Whether a file is a spec: by its name, unless its content is a model's."""
    path = expanded(name)
    return (
        ".toml" in map(str.lower, path.suffixes)
        and not path.is_dir()
        and not (path.is_file() and is_gguf(path))
    )


@contextlib.contextmanager
def _opened(
    source: StrPath | Sequence[StrPath],
    out: StrPath | None,
    cluster: str | None,
    force: bool,
    options: CampaignOptions,
    *,
    planning: bool = False,
    salvage: bool = False,
    page: StrPath | None = None,
) -> Iterator[Campaign]:
    given: list[StrPath] = as_list(source)
    names = [os.fspath(name) for name in given]
    spec_file = next(filter(_is_spec, names), None)
    if spec_file and len(names) > 1:
        raise InputError(f"Give either one spec or models. {spec_file} is a spec, and came with other names.")
    table = read_table(spec_file) if spec_file else {"models": names}
    spec, supplied = read_options(table, options, spec_file)
    probe = spec.probe.load()
    targets = list_targets(spec, expanded(spec_file).parent if spec_file else Path())
    inputs = [
        *filter(None, (spec_file, spec.probe.text, spec.probe.tasks, spec.coefficients)),
        *(t.source for t in targets),
    ]
    if page is not None:
        check_output(page, force=True, inputs=inputs)
    if planning and force and out is not None and holds_results(out):
        log.warning("%s holds results, so it stays as it is. This plan starts afresh, and is not kept.", out)
        out = None
    # Results are about to be set aside, so one more load is cheap. A cluster's models may not run here.
    load = force and cluster is None and out is not None and expanded(out).exists()
    require_one_model(targets, spec, probe, check=population_of(spec).require_selection, load=load)
    with contextlib.ExitStack() as stack:
        rough = planning and out is None and cluster is None
        make_pool: MakePool = partial(LocalPool, workers=spec.workers, rough=rough)
        if cluster is not None:
            from faultscope.campaign.run.workers.dask import connect

            make_pool = stack.enter_context(connect(cluster, workers=spec.workers))
        if out is None:
            out = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="faultscope-"))) / "plan"
        store = stack.enter_context(write_store(out, force=force, inputs=inputs, salvage=salvage))
        if planning and store.has_results():
            store = stack.enter_context(scratch_copy(out))
        before = store.info() if store.has_results() else None
        # A run that is refused for its functions stays as it was.
        with store.database.transaction(writing=True):
            store, info = begin(store, spec, probe, targets, supplied.functions_sha256)
            campaign = Campaign(store, info, supplied, make_pool)
            if before and info.functions_sha256 and not planning:
                require_same_functions(campaign, before)
        yield campaign
