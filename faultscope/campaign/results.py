"""A campaign's results as an object: its rows, rates, means, comparisons, report and figures."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from faultscope.base.arguments import checked
from faultscope.base.errors import InputError, option
from faultscope.base.files import StrPath, expanded, write_text
from faultscope.campaign.analysis.comparison import compare_models, require_comparable, shared_columns
from faultscope.campaign.analysis.fault_set import FaultSet
from faultscope.campaign.analysis.measured import MeasuredModel
from faultscope.campaign.analysis.results import CampaignComparison, CampaignReport
from faultscope.campaign.analysis.summary import failed_models, model_report
from faultscope.campaign.design.populations import population_of
from faultscope.campaign.spec import require_positive
from faultscope.campaign.store.export import model_rows
from faultscope.campaign.store.opening import read_store
from faultscope.campaign.store.rows import TrialRow
from faultscope.engine.types import COLLAPSE_RATIO
from faultscope.faults import parse_fault_model
from faultscope.stats.interval import Mean, Rate


@checked
def open_run(path: StrPath, *, collapse_ratio: float = COLLAPSE_RATIO) -> "CampaignResults":
    """Open a results file, finished or not. `collapse_ratio` is the threshold of a hard failure."""
    require_positive(option("collapse_ratio"), collapse_ratio, above=1)
    return CampaignResults(path, collapse_ratio)


class CampaignResults:
    """A campaign as it stood when `open_run` read it. The file is not held open."""

    def __init__(self, path: StrPath, collapse_ratio: float) -> None:
        self.path, self.collapse_ratio = os.fspath(path), collapse_ratio
        self._file = expanded(path).absolute()
        with read_store(path) as store:
            self._info, self._targets, self._version = store.info(), store.targets(), store.database.version
            self._models = [
                MeasuredModel(store, each, collapse_ratio) for each in self._targets if each.facts
            ]
        self._reports: dict[float | None, CampaignReport] = {}

    def __repr__(self) -> str:
        n_trials = sum(len(model.table) for model in self._models)
        return f"<CampaignResults {self.path}: {n_trials:,} trials of {', '.join(self.models) or 'no model'}>"

    @property
    def models(self) -> list[str]:
        """The names of the models that the campaign has come to."""
        return [model.target.name for model in self._models]

    @property
    def inputs(self) -> list[StrPath]:
        """The results file and its models, which no output may replace."""
        return [self._file, *(target.path or target.source for target in self._targets)]

    def faults(self, model: str | None = None, *, defence: str | None = None, **where: Any) -> FaultSet:
        """A model's faults, narrowed as by `FaultSet.where`, and as they came out under a `defence`.

        The only model of a run need not be named. Of several fault models, name one as `fault`.
        """
        found = [each for each in self._models if model in (None, each.target.name, each.target.file_name)]
        if not self._models:
            raise InputError(f"{self.path} holds no trials yet. Its own command resumes the campaign.")
        if len(names := self._info.spec.fault_names) > 1 and found and (len(found) > 1 or "fault" in where):
            fault = where.pop("fault", None)
            with contextlib.suppress(InputError):
                fault = fault if fault in names else str(parse_fault_model(str(fault)))
            found = [each for each in found if each.target.fault == fault]
            if not found:
                known = dict.fromkeys(str(each.target.fault) for each in self._models)
                raise InputError(
                    f"Name one of the fault models of {self.path} as `fault`: {', '.join(known)}."
                )
        if len(found) != 1:
            known = dict.fromkeys(each.target.file_name for each in self._models)
            raise InputError(f"Name one of the models of {self.path} as `model`: {', '.join(known)}.")
        return found[0].faults.where(**where).under(defence)

    def rate(
        self, event: str = "hard", *, among: str | None = None, model: str | None = None, **where: Any
    ) -> Rate:
        """The weighted rate of an event among a model's faults."""
        return self.faults(model, **where).rate(event, among)

    def mean(self, value: str, *, among: str | None = None, model: str | None = None, **where: Any) -> Mean:
        """The weighted mean of a value among a model's faults."""
        return self.faults(model, **where).mean(value, among)

    def rows(self) -> Iterator[TrialRow]:
        """Every trial with its weight, by model and in the order of draws. They are read as they are used."""
        with read_store(self._file) as store:
            for model in self._models:
                yield from model_rows(store, model.target, model.table)

    def compare(self, *others: "CampaignResults", on: str = "hard", **where: Any) -> CampaignComparison:
        """Compare the files, fault models and defences of this run, and of others, on an event or a value.

        `where` narrows the faults of each, as to one `error_rate` of a sweep.
        """
        return compare_models(self._with(others), on, where, defences=True)

    def _with(self, others: Sequence["CampaignResults"]) -> list[MeasuredModel]:
        runs = [self, *others]
        if not all(isinstance(run, CampaignResults) for run in others):
            raise InputError("Other runs are given as `open_run` returns them.")
        if len({run.collapse_ratio for run in runs}) > 1:
            raise InputError(
                "These runs judge hard failures differently. Open all with one `collapse_ratio`."
            )
        require_comparable([run._models for run in runs])
        return [model for run in runs for model in run._models]

    def _comparisons(self, others: Sequence["CampaignResults"]) -> list[CampaignComparison]:
        """One for each event and value that a paper would show, and in sweeps for each error rate."""
        models = self._with(others)
        if not models:
            raise InputError(f"{self.path} holds no trials yet. Its own command resumes the campaign.")
        parts: list[dict[str, Any]] = [{}]
        if not all(model.faults.has_one_rate for model in models):
            rates = set.intersection(*(set(model.spec.faults.error_rates) for model in models))
            if not rates:
                raise InputError("A sweep can be compared only with runs that share one of its error rates.")
            parts = [{"error_rate": rate} for rate in sorted(rates)]
        return [
            compare_models(models, on, where, defences=True)
            for on in shared_columns(models)
            for where in parts
        ]

    def report(self, *, upset_rate: float | None = None) -> CampaignReport:
        """All the run's figures at once. `upset_rate` is in FIT per Mbit."""
        require_positive(option("upset_rate"), upset_rate)
        spec = self._info.spec
        comparable = len(self._models) > 1 and self._models[0].faults.has_one_rate
        upset_rate = upset_rate or spec.upset_rate
        if upset_rate not in self._reports:
            self._reports[upset_rate] = CampaignReport(
                run=self.path,
                schema_version=self._version,
                models=[model_report(model, upset_rate) for model in self._models],
                failed=failed_models(self._targets),
                pending=[target.name for target in self._targets if not target.facts and not target.error],
                collapse_ratio=self.collapse_ratio,
                upset_rate=upset_rate,
                spec=spec.without_passage().without_folders(),
                environment=self._info.environment,
                llama_cpp=self._info.llama_cpp,
                drawn_from=population_of(spec).description,
                comparison=compare_models(self._models, "hard", {}, defences=False) if comparable else None,
            )
        return self._reports[upset_rate]

    def write_page(self, path: StrPath, *, upset_rate: float | None = None, force: bool = False) -> None:
        """Write the report as one HTML page."""
        from faultscope.report.campaign.page import campaign_page

        write_text(path, campaign_page(self.report(upset_rate=upset_rate)), force=force, inputs=self.inputs)

    def write_figures(self, folder: StrPath, *others: "CampaignResults", force: bool = False) -> list[Path]:
        """Write each chart of this run and others, and those across them, as SVG, PDF and CSV."""
        from faultscope.report.campaign.charts import write_figures

        runs = [self, *others]
        comparisons = self._comparisons(others) if others or self._models else []
        inputs = [path for run in runs for path in run.inputs]
        return write_figures([run.report() for run in runs], comparisons, folder, force=force, inputs=inputs)

    def markdown(self, *others: "CampaignResults") -> str:
        """The tables that compare the files, fault models and defences of this run and of others."""
        from faultscope.report.campaign.paper import as_markdown, paper_tables

        return as_markdown(paper_tables(self._comparisons(others), [run.report() for run in (self, *others)]))

    def latex(self, *others: "CampaignResults") -> str:
        """The same tables for LaTeX, where they need booktabs and graphicx."""
        from faultscope.report.campaign.paper import as_latex, paper_tables

        return as_latex(paper_tables(self._comparisons(others), [run.report() for run in (self, *others)]))
