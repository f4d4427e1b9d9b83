"""A model's rates from all its evidence, for a report and for a comparison of models."""

from faultscope.campaign.analysis import evidence_results as results
from faultscope.campaign.analysis.findings import SINGLE_TRIALS, Findings
from faultscope.campaign.analysis.recall import recall
from faultscope.campaign.analysis.schedule import next_step
from faultscope.campaign.analysis.screens import Screen
from faultscope.campaign.analysis.stored import read_findings
from faultscope.campaign.spec import Spec
from faultscope.campaign.store.evidence import CENSUS, CONSTRUCTION
from faultscope.campaign.store.records import Target
from faultscope.campaign.store.store import Store
from faultscope.campaign.store.table import TrialTable, read_table
from faultscope.engine.types import COLLAPSE_RATIO
from faultscope.layout.quants import BitClass
from faultscope.stats.interval import Rate


class Evidence:
    def __init__(self, findings: Findings, table: TrialTable, spec: Spec, *, complete: bool) -> None:
        self._findings, self._table = findings, table
        self.complete, self.n_passes = complete, findings.n_passes
        self.precision_reached = self.hard_rate().has_precision(spec.precision or 0)

    def hard_rate(self, bit_class: BitClass | None = None) -> Rate:
        return self._findings.hard_rate(bit_class)

    def recall(self, defence: str, bit_class: BitClass | None = None) -> Rate:
        return recall(self._findings, defence, self._table.alarms[defence], bit_class)

    def influences(self) -> dict[int, float]:
        """How far each sampled bit pulls the hard-failure rate, by address.

        The squares add up to its variance, and the products at the bits that two models share to their
        covariance. The interval is wider than that variance suggests, since it allows for unseen failures.
        """
        findings = self._findings
        strata, stratum = findings.strata, findings.sample.stratum
        screens = findings.screens_relied_on()
        sampled = (strata.drawn < strata.population) & findings.left_to_trials(screens)
        pulls = sampled[stratum] * findings.sample.influences(findings.trials.hard)
        influences = dict(zip(findings.trials.site.tolist(), pulls.tolist(), strict=True))
        for screen in screens.values():
            weight = screen.population / screen.n_screened / findings.population
            influences |= {flip.site: weight for flip in findings.failures_found(screen)}
        return {site: pull for site, pull in influences.items() if pull}

    def section(self) -> results.EvidenceReport:
        findings = self._findings
        relied_on = findings.screens_relied_on()
        return results.EvidenceReport(
            passes=findings.n_passes,
            shares=_shares(findings),
            census=_census(findings),
            screens=[
                _screen(findings, relied_on.get(name, screen), used=name in relied_on)
                for name, screen in findings.screens.items()
            ],
            fallbacks=_fallbacks(findings),
            collapse_ratio=findings.collapse_ratio,
            hard_rate_of_trials=findings.sample.rate(findings.trials.hard),
        )


def read_evidence(store: Store, target: Target, spec: Spec, table: TrialTable) -> Evidence | None:
    findings = read_findings(store, target, table)
    if findings is None:
        return None
    # The run stops by the usual threshold, whichever one a report applies.
    as_run = (
        findings
        if table.collapse_ratio == COLLAPSE_RATIO
        else read_findings(store, target, read_table(store, target))
    )
    assert as_run and spec.precision
    return Evidence(findings, table, spec, complete=next_step(as_run, spec.precision, spec.budget) is None)


def _shares(findings: Findings) -> list[results.EvidenceShare]:
    screens = findings.screens_relied_on()
    counts = findings.counts(screens)
    by_trials = int(findings.strata.population[findings.left_to_trials(screens)].sum())
    counted = findings.bits_of[CENSUS] if findings.census else 0
    screened = sum(screen.population for screen in screens.values())
    parts = {
        CONSTRUCTION: (findings.population - by_trials - counted - screened, 0.0),
        CENSUS: (counted, counts[CENSUS].estimate),
        "screens": (screened, sum(counts[name].estimate for name in screens)),
        SINGLE_TRIALS: (by_trials, counts[SINGLE_TRIALS].estimate),
    }
    n_failures = sum(count.estimate for count in counts.values())
    return [
        results.EvidenceShare(
            kind=kind,
            bits=bits,
            share_of_bits=bits / findings.population,
            hard_failures=n_hard,
            share_of_failures=n_hard / n_failures if n_failures else None,
        )
        for kind, (bits, n_hard) in parts.items()
        if bits
    ]


def _census(findings: Findings) -> results.CensusReport | None:
    census = findings.survey.census
    if census is None:
        return None
    return results.CensusReport(
        bits=findings.bits_of[CENSUS],
        hard_failures=sum(count.hard for count in census.counts),
        doubtful=census.n_doubtful,
        audited=census.n_audited,
    )


def _screen(findings: Findings, screen: Screen, *, used: bool) -> results.ScreenReport:
    return results.ScreenReport(
        name=screen.name,
        bits=screen.population,
        bits_screened=screen.n_screened,
        largest_pool=screen.largest_pool,
        hard_failures_found=len(findings.failures_found(screen)),
        miss_rate=findings.pooled[screen.name].miss_rate,
        used=used,
    )


def _fallbacks(findings: Findings) -> list[results.Fallback]:
    fallbacks = []
    if findings.survey.obstacle:
        fallbacks.append(results.Fallback(CENSUS, findings.survey.obstacle))
    if not findings.construction_holds:
        fallbacks.append(results.Fallback(CONSTRUCTION, "contradicted"))
    for name, screen in findings.pooled.items():
        if name in findings.abandoned and screen.n_missed:
            fallbacks.append(results.Fallback(name, "misses"))
        elif name in findings.abandoned and not screen.plantings:
            fallbacks.append(results.Fallback(name, "nothing_to_plant"))
    return fallbacks
