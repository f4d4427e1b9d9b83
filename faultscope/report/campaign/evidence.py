"""What a campaign's report says of the evidence behind a hard-failure rate."""

from collections.abc import Iterator

from faultscope.campaign.analysis.results import CensusReport, EvidenceReport, Fallback, ScreenReport
from faultscope.engine.types import COLLAPSE_RATIO
from faultscope.report.text import Section, counted, percent

_KINDS = {
    "construction": "harmless by construction",
    "census": "census of the head",
    "screens": "screens",
    "single_trials": "single trials",
}
_REASONS = {
    "head_graph": "The head has no census, because this model uses it in an unusual way",
    "no_replay": "The head has no census, because replay does not reproduce this model's logits",
    "head_logits": "The head has no census, because its arithmetic does not reproduce this model's logits",
    "audit": "The head's census was set aside, because real trials contradicted it",
    "contradicted": "A bit that should be harmless by construction was a hard failure",
    "misses": "{screen} was abandoned, because its pools hid too many planted faults",
    "nothing_to_plant": "{screen} was abandoned, because no hard failure was found to plant in it",
}


def evidence_section(evidence: EvidenceReport) -> Section:
    """What each kind of evidence covers, with a sentence for the census and for each screen."""
    rows = [(_KINDS[s.kind], percent(s.share_of_bits), percent(s.share_of_failures)) for s in evidence.shares]
    notes = [_census_words(evidence.census)] if evidence.census else []
    notes += [_screen_words(screen) for screen in evidence.screens if screen.used]
    return Section("Evidence", ("evidence", "of the bits", "of the hard failures"), rows, notes)


def evidence_notes(evidence: EvidenceReport) -> Iterator[str]:
    yield from map(_fallback_words, evidence.fallbacks)
    if evidence.collapse_ratio > COLLAPSE_RATIO:
        yield (
            f"The census and the screens looked for a ratio of {COLLAPSE_RATIO:g}. At "
            f"{evidence.collapse_ratio:g}, the failures that the screens found and a sample of the census's "
            "were judged again, so the interval is wider."
        )
    elif evidence.collapse_ratio < COLLAPSE_RATIO:
        yield (
            f"The census and the screens kept nothing under a ratio of {COLLAPSE_RATIO:g}. At "
            f"{evidence.collapse_ratio:g}, their bits rest on the single trials, so the interval is wider."
        )
    elif any(not screen.used for screen in evidence.screens):
        yield "A screen has not come far enough to count, so its bits rest on the single trials."


def _name(screen: str) -> str:
    return screen.replace("_", " ").capitalize()


def _census_words(census: CensusReport) -> str:
    return (
        f"Census: {census.hard_failures:,} of {census.bits:,} bits are hard failures. The engine judged "
        f"{census.doubtful:,} near the threshold, and agreed on all {census.audited:,} that it audited."
    )


def _screen_words(screen: ScreenReport) -> str:
    failures = counted(screen.hard_failures_found, "hard failure")
    found = f"{_name(screen.name)}: {failures} in {screen.bits_screened:,} bits"
    if screen.largest_pool == 1:
        return f"{found}, tried one at a time."
    missed = screen.miss_rate
    return (
        f"{found}, in pools of up to {screen.largest_pool:,}. It missed {missed.events:,} of "
        f"{counted(missed.trials, 'planted fault')}, and the interval allows for {percent(missed.high, 2)}."
    )


def _fallback_words(fallback: Fallback) -> str:
    reason = _REASONS[fallback.reason].format(screen=_name(fallback.evidence))
    return f"{reason}. Those bits got single trials instead."
