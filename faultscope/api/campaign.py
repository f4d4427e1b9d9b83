"""Campaigns: many faults, drawn so that their rates hold for the whole file."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypedDict, Unpack

from faultscope.campaign import TrialRow, run_rows
from faultscope.campaign.plan import CampaignPlan, plan_campaign
from faultscope.campaign.records import RunInfo
from faultscope.campaign.results import CampaignReport
from faultscope.campaign.resume import begin
from faultscope.campaign.run import MakePool, run_campaign
from faultscope.campaign.spec import make_spec, read_table, require_positive
from faultscope.campaign.store.database import Store, read_store, write_store
from faultscope.campaign.summary import summarize_run
from faultscope.campaign.targets import is_gguf, list_targets, nothing_ran, require_one_model
from faultscope.campaign.workers.local import LocalPool
from faultscope.engine.types import COLLAPSE_RATIO
from faultscope.errors import InputError
from faultscope.files import StrPath, check_output, expanded, write_text


class CampaignOptions(TypedDict, total=False):
    """Each overrides the spec's key of the same meaning; docs/campaigns.md describes them."""

    trials: int | None
    precision: float | None
    seed: int | None
    sampling: str | None
    risk: bool | None
    defences: bool | None
    upset_rate: float | None
    workers: int | None
    text: StrPath | None
    tokens: int | None
    windows: int | None
    fault: str | None
    only: str | Sequence[str] | None
    tensors: str | Sequence[str] | None
    roles: str | Sequence[str] | None
    layers: int | Sequence[int] | None
    sweep: Sequence[float] | None
    threads: int | None
    gpu_layers: int | None
    kv_type: str | None
    generate: int | None
    prompts: str | Sequence[str] | None


_SPEC_KEYS = {
    **{name: f"probe.{name}" for name in ("text", "tokens", "windows")},
    **{name: f"faults.{name}" for name in ("only", "tensors", "roles", "layers", "sweep")},
    **{name: f"engine.{name}" for name in ("threads", "gpu_layers", "kv_type")},
    "fault": "faults.model",
    "generate": "generation.tokens",
    "prompts": "generation.prompts",
}


def campaign_plan(
    source: StrPath | Sequence[StrPath],
    *,
    out: StrPath | None = None,
    cluster: str | None = None,
    force: bool = False,
    **options: Unpack[CampaignOptions],
) -> CampaignPlan:
    """Work out a campaign's strata and time without flipping anything. `out` keeps them for the run."""
    with (
        tempfile.TemporaryDirectory(prefix="faultscope-") as scratch,
        _opened(source, out or Path(scratch) / "plan", cluster, force, options) as campaign,
    ):
        plan = plan_campaign(*campaign)
    if not plan.models:
        raise nothing_ran([failure.error for failure in plan.failed])
    return plan


def campaign_run(
    source: StrPath | Sequence[StrPath],
    *,
    out: StrPath,
    cluster: str | None = None,
    force: bool = False,
    **options: Unpack[CampaignOptions],
) -> CampaignReport:
    """Run or resume a campaign into the results file `out`. `source` is a spec file, or models.

    A model that can't be run is listed in the report's `failed`. It is an error only if no model could be.
    """
    with _opened(source, out, cluster, force, options) as campaign:
        run_campaign(*campaign)
    report = campaign_report(out)
    if not any(model.trials for model in report.models):
        raise nothing_ran([failure.error for failure in report.failed])
    return report


def campaign_report(
    run: StrPath,
    *,
    html: StrPath | None = None,
    collapse_ratio: float = COLLAPSE_RATIO,
    upset_rate: float | None = None,
    force: bool = False,
) -> CampaignReport:
    """Estimate a run's rates, finished or not. `upset_rate` is in FIT per Mbit."""
    require_positive("collapse_ratio", collapse_ratio, above=1)
    require_positive("upset_rate", upset_rate)
    with read_store(run) as store:
        inputs = [run, *(target.path or target.source for target in store.targets())]
        if html is not None:
            check_output(html, force=force, inputs=inputs)
        report = summarize_run(store, collapse_ratio=collapse_ratio, upset_rate=upset_rate)
    if html is not None:
        from faultscope.report.campaign_page import campaign_page

        write_text(html, campaign_page(report), force=force, inputs=inputs)
    return report


def campaign_export(run: StrPath, *, collapse_ratio: float = COLLAPSE_RATIO) -> Iterator[TrialRow]:
    """Every trial of a run, with its population weight. Rows are read as they are asked for."""
    require_positive("collapse_ratio", collapse_ratio, above=1)
    with read_store(run):
        return run_rows(run, collapse_ratio=collapse_ratio)


def _is_spec(name: str) -> bool:
    """By its name, unless its content is a model's."""
    path = expanded(name)
    return (
        ".toml" in map(str.lower, path.suffixes)
        and not path.is_dir()
        and not (path.is_file() and is_gguf(path))
    )


@contextlib.contextmanager
def _opened(
    source: StrPath | Sequence[StrPath],
    out: StrPath,
    cluster: str | None,
    force: bool,
    options: CampaignOptions,
) -> Iterator[tuple[Store, RunInfo, MakePool]]:
    if unknown := options.keys() - CampaignOptions.__annotations__.keys():
        raise TypeError(f"A campaign has no option {min(unknown)!r}.")
    names = [os.fspath(name) for name in ([source] if isinstance(source, str | os.PathLike) else source)]
    spec_file = next(filter(_is_spec, names), None)
    if spec_file and len(names) > 1:
        raise InputError(f"Give either one spec or models. {spec_file} is a spec, and came with other names.")
    overrides = {
        _SPEC_KEYS.get(name, name): os.fspath(value) if isinstance(value, os.PathLike) else value
        for name, value in options.items()
    }
    spec = make_spec(read_table(spec_file) if spec_file else {"models": names}, overrides, origin=spec_file)
    probe = spec.probe.load()
    targets = list_targets(spec, expanded(spec_file).parent if spec_file else Path())
    inputs = [*filter(None, (spec_file, spec.probe.text)), *(target.source for target in targets)]
    # Results are about to be dropped, so one more load is cheap. A cluster's models may not run here.
    require_one_model(targets, spec, probe, load=force and cluster is None and expanded(out).exists())
    with contextlib.ExitStack() as stack:
        make_pool: MakePool = lambda model, job: LocalPool(model, job, spec.workers)  # noqa: E731
        if cluster is not None:
            from faultscope.campaign.workers.dask import connect

            make_pool = stack.enter_context(connect(cluster, workers=spec.workers))
        store = stack.enter_context(write_store(out, force=force, inputs=inputs))
        yield store, begin(store, spec, probe, targets), make_pool
