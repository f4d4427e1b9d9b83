"""The part of a model's report that says what its hard-failure rate rests on."""

from faultscope.campaign.analysis import results
from faultscope.campaign.analysis.estimator import SINGLE_TRIALS, Estimator
from faultscope.campaign.analysis.screens import Screen
from faultscope.campaign.store.evidence import CENSUS, CONSTRUCTION, Census, Obstacle


def evidence_report(estimator: Estimator) -> results.EvidenceReport | None:
    """Describe a model's evidence, unless it has single trials only."""
    survey, relied_on = estimator.survey, estimator.screens_relied_on()
    if survey is None:
        return None
    return results.EvidenceReport(
        passes=estimator.n_passes,
        shares=_shares(estimator),
        census=_census(estimator, survey.census) if survey.census else None,
        screens=[
            _screen(estimator, relied_on.get(name, screen), used=name in relied_on)
            for name, screen in estimator.screens.items()
        ],
        fallbacks=_fallbacks(estimator, survey.obstacle),
        collapse_ratio=estimator.collapse_ratio,
        hard_rate_of_trials=estimator.sample.rate(estimator.table.hard),
    )


def _shares(estimator: Estimator) -> list[results.EvidenceShare]:
    screens = estimator.screens_relied_on()
    counts = estimator.counts(screens)
    by_trials = int(estimator.strata.population[estimator.left_to_trials(screens)].sum())
    counted = estimator.bits_of[CENSUS] if estimator.census else 0
    screened = sum(screen.population for screen in screens.values())
    parts = {
        CONSTRUCTION: (estimator.population - by_trials - counted - screened, 0.0),
        CENSUS: (counted, counts[CENSUS].estimate),
        "screens": (screened, sum(counts[name].estimate for name in screens)),
        SINGLE_TRIALS: (by_trials, counts[SINGLE_TRIALS].estimate),
    }
    n_failures = sum(count.estimate for count in counts.values())
    return [
        results.EvidenceShare(
            kind=kind,
            bits=bits,
            share_of_bits=bits / estimator.population,
            hard_failures=n_hard,
            share_of_failures=n_hard / n_failures if n_failures else None,
        )
        for kind, (bits, n_hard) in parts.items()
        if bits
    ]


def _census(estimator: Estimator, census: Census) -> results.CensusReport:
    return results.CensusReport(
        bits=estimator.bits_of[CENSUS],
        hard_failures=sum(count.hard for count in census.counts),
        doubtful=census.n_doubtful,
        audited=census.n_audited,
    )


def _screen(estimator: Estimator, screen: Screen, *, used: bool) -> results.ScreenReport:
    return results.ScreenReport(
        name=screen.name,
        bits=screen.population,
        bits_screened=screen.n_screened,
        largest_pool=screen.largest_pool,
        hard_failures_found=len(estimator.failures_found(screen)),
        miss_rate=estimator.pooled[screen.name].miss_rate,
        used=used,
    )


def _fallbacks(estimator: Estimator, obstacle: Obstacle | None) -> list[results.Fallback]:
    fallbacks = []
    if obstacle:
        fallbacks.append(results.Fallback(CENSUS, obstacle))
    if not estimator.construction_holds:
        fallbacks.append(results.Fallback(CONSTRUCTION, "contradicted"))
    for name, screen in estimator.pooled.items():
        if name in estimator.abandoned and screen.n_missed:
            fallbacks.append(results.Fallback(name, "misses"))
        elif name in estimator.abandoned and not screen.plantings:
            fallbacks.append(results.Fallback(name, "nothing_to_plant"))
    return fallbacks
