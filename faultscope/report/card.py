"""`eval` for a model card: a table in Markdown, and a page that plots KL against size."""

from typing import TYPE_CHECKING

from faultscope.base.paths import without_folders
from faultscope.quality.card import Card, CardRow
from faultscope.report.evaluate import kl_with_interval, scored_phrase, with_error
from faultscope.report.html import COLOURS, logarithmic, render, svg
from faultscope.report.markdown import markdown_table, markdown_text
from faultscope.report.point_labels import label_points
from faultscope.report.text import number, percent, printable, shortened, size

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LABEL_CHARACTERS = 40


def card_markdown(card: Card) -> str:
    headers, rows, align = _table(card)
    # Each paragraph starts with a word of ours, so no name can open a list or a heading.
    paragraphs = [*_conditions(card), *(f"Note: {note}" for note in _notes(card))]
    return "\n".join(
        [markdown_table(headers, rows, align=align), *(f"{markdown_text(p)}\n" for p in paragraphs)]
    )


def card_page(card: Card) -> str:
    headers, rows, align = _table(card)
    plotted = [row for row in card.rows if row.scores.kl_mean is not None]
    return render(
        "card.html",
        card=card,
        figure=svg(lambda figure: _plot(figure, plotted), height=4.2) if plotted else None,
        headers=headers,
        rows=rows,
        align=align,
        conditions=_conditions(card),
        notes=_notes(card),
    )


def _table(card: Card) -> tuple[list[str], list[list[str]], str]:
    """The headers, the rows, and the side on which each column is set."""
    cells = [_cells(card, row) for row in card.rows]
    headers = [header for header in cells[0] if any(row[header] for row in cells)]
    align = "".join("l" if header in ("File", "Beaten by", "SHA-256") else "r" for header in headers)
    return headers, [[row[header] for header in headers] for row in cells], align


def _cells(card: Card, row: CardRow) -> dict[str, str]:
    file, scores = row.file, row.scores
    cells = {"File": file.name, "Size": size(file.n_bytes), "Bits per weight": f"{file.bits_per_weight:.2f}"}
    if card.base:
        cells["KL (95% interval)"] = kl_with_interval(scores)
        cells["Same top token"] = percent(scores.top1_agreement.estimate if scores.top1_agreement else None)
    else:
        cells["Perplexity"] = (
            "not finite" if scores.ppl is None else with_error(scores.ppl, scores.ppl_error, 4)
        )
        cells["Bits per byte"] = number(scores.bits_per_byte, 4)
    return cells | {"Beaten by": row.beaten_by or "", "SHA-256": ", ".join(file.sha256)}


def _conditions(card: Card) -> list[str]:
    scores, found = card.rows[0].scores, []
    if card.base:
        found.append(
            f"KL is the mean divergence, in nats a token, from {card.base.name} ({size(card.base.n_bytes)}, "
            f"SHA-256 {', '.join(card.base.sha256)}). Lower is closer."
        )
    if any(row.beaten_by for row in card.rows):
        found.append("A file is beaten by one that is no larger and measurably closer.")
    found.append(
        f"Text: {card.text_name} (SHA-256 {card.text_sha256[:12]}), with {scored_phrase(scores)}. "
        f"Measured by faultscope on {scores.backend}, with {scores.llama_cpp}."
    )
    return found


def _notes(card: Card) -> list[str]:
    notes = (note for row in card.rows for note in (row.scores.template_error, *row.scores.notes) if note)
    return without_folders(list(dict.fromkeys(notes)), card.paths)


def _plot(figure: "Figure", rows: list[CardRow]) -> None:
    from matplotlib.ticker import LogLocator

    axes = figure.subplots()
    unit, scale = ("GB", 1e9) if rows[-1].file.n_bytes >= 1e9 else ("MB", 1e6)
    kinds = ((False, "not beaten", "o-", COLOURS[0]), (True, "beaten on both size and KL", "x", COLOURS[1]))
    for is_beaten, label, mark, colour in kinds:
        points = [(row.file.n_bytes / scale, row.scores) for row in rows if bool(row.beaten_by) == is_beaten]
        if points:
            xs, ys = [x for x, _ in points], [scores.kl_mean or 0 for _, scores in points]
            axes.plot(xs, ys, mark, color=colour, lw=0.8, label=label)
        for x, scores in points:
            axes.vlines(
                x, scores.kl_low or scores.kl_mean or 0, scores.kl_high or scores.kl_mean or 0, colour
            )
    kls = [row.scores.kl_mean or 0 for row in rows]
    if 0 < 5 * min(kls) < max(kls):
        logarithmic(axes, "y")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if max(kls) < 1e3 * min(kls) else (1,)))
    axes.margins(x=0.1, y=0.08)
    axes.set(xlabel=f"File size ({unit})", ylabel="KL from the base (nats a token)")
    axes.legend(loc="lower left")
    places = [(row.file.n_bytes / scale, kl) for row, kl in zip(rows, kls, strict=True)]
    label_points(figure, axes, places, _labels([row.file.name for row in rows]))


def _labels(names: list[str]) -> list[str]:
    """Names without the leading words that all of them share, such as the model's own."""
    stems = [printable(name).removesuffix(".gguf") for name in names]
    cuts = [at + 1 for at, character in enumerate(stems[0]) if character in "-."]
    shared = (cut for cut in cuts if all(stem.startswith(stems[0][:cut]) and stem[cut:] for stem in stems))
    start = max(shared, default=0)
    return [shortened(stem[start:], _LABEL_CHARACTERS) for stem in stems]
