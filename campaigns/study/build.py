"""Rebuild every table and figure of docs/study.md from the stored rows: python -m campaigns.study.build"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from pathlib import Path

from faultscope.campaign import Rate, TrialRow, estimate_rate, read_rows
from faultscope.report.html import COLOURS, svg
from faultscope.report.text import number, percent, size

DATA = Path(__file__).parent / "data"
ROOT = Path(__file__).parents[2]
FAMILIES = ("smollm2-135m", "smollm2-360m", "gpt2")
ORDER = [f"{m}-{q}" for m in FAMILIES for q in ("F16", "Q8_0", "Q6_K", "Q4_K_M", "Q4_0", "IQ4_XS")]
# Hard failures by exponent bit, 4 down to 0, in gguf-faultscope (doi 10.5281/zenodo.22163327).
PUBLISHED = {"Qwen2.5 0.5B": (99.0, 62.8, 2.1, 0, 0), "Qwen2.5 1.5B": (99.4, 43.1, 22.8, 4.6, 0)}
DEFENCES = {
    "check_tensors": "llama.cpp `--check-tensors`",
    "max_exponent": "stored maximum exponent",
    "check": "`faultscope check`",
    "seal": "`faultscope check --seal`",
}

Test = Callable[[TrialRow], bool]


@cache
def campaign(name: str) -> dict[str, list[TrialRow]]:
    files = defaultdict(list)
    for row in read_rows(DATA / f"{name}.jsonl.xz"):
        files[row.model].append(row)
    return dict(sorted(files.items(), key=lambda item: ORDER.index(item[0])))


@cache
def stored(name: str) -> dict:
    return json.loads((DATA / f"{name}.json").read_text())


def quantized(family: str = "") -> list[TrialRow]:
    """A family's quantized files, which `estimate_rate` pools by their bits. Their seeds differ."""
    files = campaign("files").items()
    return [row for file, rows in files if file.startswith(family) and "F16" not in file for row in rows]


def hard(row: TrialRow) -> bool:
    return row.outcome.hard


def is_harmless(row: TrialRow) -> bool:
    return row.outcome in ("masked", "benign")


def of_class(*prefixes: str) -> Test:
    return lambda row: row.bit_class.startswith(prefixes)


def cell(rate: Rate) -> str:
    if rate.estimate is None:
        return "not measured"
    low, high = (number(round(100 * end, 4)) for end in (rate.low, rate.high))
    return f"{percent(rate.estimate)} ({low}-{high})"


def table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (headers, ["---"] * len(headers), *rows))


def trials() -> str:
    kinds = {"head": "Head shortcut", "replay": "Replay", "reload": "Real load", "unread": "Never read"}
    rows = []
    for name in ("exponents", "files", "heads"):
        own = [row for file in campaign(name).values() for row in file]
        methods = Counter(row.method or "reload" for row in own)
        counts = (len(campaign(name)), len(own), *(methods[kind] for kind in kinds), sum(map(hard, own)))
        rows.append((name, *(f"{count:,}" for count in counts)))
    return table(("Campaign", "Files", "Trials", *kinds.values(), "Hard failures"), rows)


def exponent_bits() -> str:
    def of_rank(rank: int) -> Test:
        return lambda row: row.rank == rank

    ranks = range(4, -1, -1)
    rows = [(f"{name} (published)", *(f"{v:g}%" for v in values)) for name, values in PUBLISHED.items()]
    for name, own in campaign("exponents").items():
        rows.append((name, *(cell(estimate_rate(own, among=of_rank(rank))) for rank in ranks)))
    return table(("File", *(f"Bit {rank}" for rank in ranks)), rows)


def head_classes() -> str:
    """One file for each head that differs. Most formats give a model the same one."""
    parts: dict[str, Test] = {
        "Exponent bits 3-4": lambda row: row.bit_class == "scale_exponent" and row.rank >= 3,
        "Exponent bits 0-2": lambda row: row.bit_class == "scale_exponent" and row.rank < 3,
        **{f"`{name}`": of_class(name) for name in ("scale_sign", "scale_mantissa", "subscale", "payload")},
    }
    rows = []
    for name in ("smollm2-135m-Q4_0", "smollm2-360m-Q4_0", "gpt2-Q8_0", "gpt2-Q4_K_M"):
        own = campaign("heads")[name]
        rates = (estimate_rate(own, among=among) for among in parts.values())
        rows.append((f"{name} ({own[0].type})", *(cell(rate) if rate.trials else "none" for rate in rates)))
    return table(("Head of", *parts), rows)


def formats() -> str:
    rows = []
    for name, own in campaign("files").items():
        facts = stored("files")[name]
        total = sum(facts["type_bytes"].values())
        mix = ", ".join(f"{t} {n / total:.0%}" for t, n in facts["type_bytes"].items() if n / total >= 0.02)
        exponents = ["no scales"] * 2
        if "F16" not in name:
            exponents = [cell(estimate_rate(campaign("exponents")[name])), cell(part_of("exponents", name))]
        whole = cell(part_of("heads", name)), cell(estimate_rate(own))
        rows.append((name, size(facts["n_bytes"]), mix, *exponents, *whole))
    per_flip = (f"Per flip: {part}" for part in ("from scale exponents", "from the head", "all bits"))
    return table(("File", "Size", "Types, by bytes", "Per scale-exponent flip", *per_flip), rows)


def part_of(name: str, file: str, event: Test = hard) -> Rate:
    """The hard failures among a campaign's bits, as a rate over all the bits of the file."""
    rows = campaign(name)[file]
    share = sum(row.weight for row in rows) / (8 * stored("files")[file]["n_bytes"])
    rate = estimate_rate(rows, event)
    return Rate(rate.estimate * share, rate.low * share, rate.high * share)


def other_bits() -> str:
    parts: dict[str, Test] = {
        "Codes in the layers": lambda row: of_class("payload")(row) and not row.in_head,
        "Norms": lambda row: of_class("float")(row) and "norm" in row.role,
        "Biases and position table": lambda row: of_class("float")(row) and "norm" not in row.role,
        "Metadata": of_class("metadata"),
        "Tensor table": of_class("tensor_table"),
        "Padding": of_class("padding"),
    }
    own, rows = quantized(), []
    for name, among in parts.items():
        share = sum(row.weight for row in own if among(row)) / sum(row.weight for row in own)
        events: tuple[Test, ...] = (hard, lambda row: row.outcome.loud, lambda row: row.outcome == "degraded")
        rates = [estimate_rate(own, event, among) for event in events]
        rows.append((name, percent(share, 2), f"{rates[0].trials:,}", *map(cell, rates)))
    return table(("Part", "Of the bits", "Trials", "Hard", "Loud", "Degraded"), rows)


def alarm_rate(rows: Sequence[TrialRow], defence: str, among: Test) -> str:
    """Outcomes that no trial met could lie in any stratum, and the interval allows for that."""
    return cell(estimate_rate(rows, lambda row: row.alarms[defence], among, within=lambda _: True))


def defences_on_exponents() -> str:
    files = ("smollm2-135m-Q4_0", "smollm2-360m-Q4_0", "gpt2-Q4_0", "gpt2-Q4_K_M")
    rows = [
        (name, *(alarm_rate(campaign("exponents")[file], key, hard) for file in files))
        for key, name in DEFENCES.items()
    ]
    return table(("Recall of", *files), rows)


def defences() -> str:
    rows = []
    for key, name in DEFENCES.items():
        recalls = (alarm_rate(quantized(family), key, hard) for family in ("smollm2", "gpt2"))
        overhead = max(file["defence_bytes"][key] for file in stored("files").values())
        rows.append((name, *recalls, alarm_rate(quantized(), key, is_harmless), size(overhead)))
    return table(
        ("Defence", "Recall, SmolLM2", "Recall, GPT-2", "Alarms on harmless flips", "Most stored"), rows
    )


def variants() -> str:
    rows = []
    for name, found in stored("variants").items():
        ratio = found["decode_ratio"]
        speed = f"{ratio['estimate']:.2f} ({ratio['low']:.2f}-{ratio['high']:.2f})" if ratio else "1"
        ppl = f"{found['ppl_ratio']:.3f} +- {found['ppl_ratio_error']:.3f}"
        risk = percent(found["predicted_hard_rate"]["estimate"])
        rows.append((name, size(found["n_bytes"]), speed, ppl, number(found["kl_mean"]), risk))
    headers = (
        "Made as",
        "Size",
        "Decode speed",
        "Perplexity over F16's",
        "KL from F16",
        "Predicted hard rate",
    )
    return table(headers, rows)


TABLES = (trials, exponent_bits, head_classes, formats, other_bits, defences_on_exponents, defences, variants)


def draw_formats(figure) -> None:
    names = list(campaign("exponents"))
    axes = figure.subplots()
    for place, name in enumerate(names):
        rate = part_of("exponents", name)
        head = part_of("exponents", name, lambda row: row.in_head and row.outcome.hard)
        for bar, colour, label in ((rate, COLOURS[0], "layers"), (head, COLOURS[3], "tied head")):
            axes.barh(place, 100 * bar.estimate, color=colour, label=None if place else label)
        axes.plot([100 * rate.low, 100 * rate.high], [place, place], color="#1d2733", linewidth=1)
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names), -1)
    axes.set_xlabel("hard failures from scale exponents, per random flip of the file (%), with 95% intervals")
    figure.legend(loc="outside upper center", ncols=2)


def with_tables(page: str) -> str:
    for make in TABLES:
        marked = rf"(<!-- table: {make.__name__} -->\n).*?(<!-- end -->)"
        page, found = re.subn(marked, lambda match: f"{match[1]}{make()}\n{match[2]}", page, flags=re.DOTALL)  # noqa: B023
        assert found == 1, make.__name__
    return page


if __name__ == "__main__":
    study = ROOT / "docs" / "study.md"
    study.write_text(with_tables(study.read_text()))
    (ROOT / "docs" / "figures" / "formats.svg").write_text(svg(draw_formats, height=4.2))
