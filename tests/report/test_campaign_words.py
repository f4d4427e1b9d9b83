"""A campaign's report in words, from a results file that needs no model."""

import html
import lzma
from pathlib import Path

import pytest
from msgspec.structs import replace

from faultscope import Rate, Ratio, open_run
from faultscope.report.campaign.compare import ratio_words
from faultscope.report.campaign.page import campaign_page
from faultscope.report.campaign.rates import with_interval
from faultscope.report.campaign.tables import model_sections
from faultscope.report.text import Section, section_lines

pytestmark = pytest.mark.fast

STORED = Path(__file__).parents[1] / "campaign" / "release" / "40-trials.db.xz"


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    path = tmp_path_factory.mktemp("stored") / "run.db"
    path.write_bytes(lzma.decompress(STORED.read_bytes()))
    return open_run(path).report()


@pytest.mark.parametrize(
    ("rate", "words"),
    [
        (Rate(None, 0.0, 1.0), "not measured"),
        (Rate(0.25, 0.25, 0.25), "25.0% (exact)"),
        (Rate(0.0, 0.0, 0.0362), "0% (0% to 3.6%)"),
        (Rate(0.00352, 0.00318, 0.004), "0.352% (0.318% to 0.400%)"),
        (Rate(0.0126, 0.01258, 0.029), "1.26% (1.26% to 2.9%)"),
    ],
)
def test_a_rate_has_the_digits_that_its_interval_bears(rate, words):
    assert with_interval(rate) == words


@pytest.mark.parametrize(
    ("ratio", "words"),
    [
        (Ratio(2.0, 1.5, 3.0), "2.00 (1.50 to 3.00)"),
        (Ratio(None, 4.0, None), "at least 4.00"),
        (Ratio(None, 0.0, None), "not known"),
    ],
)
def test_a_ratio_says_which_of_its_ends_are_known(ratio, words):
    assert ratio_words(ratio) == words


def test_a_section_without_rows_is_left_out():
    sections = [Section("None", ["a"], [], ["unseen"]), Section("One", ["a", "b"], [["x", "10"]], ["Seen."])]
    assert [getattr(line, "text", line) for line in section_lines(sections)] == [
        "",
        "  a   b",
        "  x  10",
        "  Seen.",
    ]


def test_the_page_holds_every_cell_of_the_tables_as_text(report):
    model = report.models[0]
    model = replace(model, defences={"<b>mine</b>": model.defences["check"]})
    sections = [each for each in model_sections(report.spec, model, detailed=True) if each.rows]
    assert {"By class of bit", "Outcomes", "Defences"} <= {section.title for section in sections}
    page = campaign_page(replace(report, models=[model]))
    assert "<b>mine" not in page and "&lt;b&gt;mine" in page
    for section in sections:
        assert all(len(row) == len(section.headers) for row in section.rows)
        cells = [cell for row in section.rows for cell in row if report.run not in cell]
        assert [cell for cell in cells if f">{cell}</td>" not in html.unescape(page)] == []


def test_a_metric_with_a_summary_of_its_own_has_no_rows_among_the_readings(report):
    model = report.models[0]
    assert model.generation and "generation" in model.metrics

    def titles(model):
        return {section.title for section in model_sections(report.spec, model) if section.rows}

    assert titles(model) - titles(replace(model, generation=None)) == {"Generation"}
    readings = next(each for each in model_sections(report.spec, model) if each.title == "Metrics")
    assert not [row for row in readings.rows if row[0].startswith("generation.")]
