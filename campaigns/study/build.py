"""Make the study's page, its figure and rates.json from the stored data: python -m campaigns.study.build"""

import json
from pathlib import Path

import jinja2

from campaigns.study import design, findings, stored, tables, wording
from campaigns.study.figures import draw_formats
from faultscope.report.html import svg

HERE = Path(__file__).parent
DOCS = HERE.parents[1] / "docs"


def page() -> str:
    environment = jinja2.Environment(undefined=jinja2.StrictUndefined, keep_trailing_newline=True)
    environment.filters |= {"rate": wording.rate, "share": wording.share, "times": wording.times}
    template = environment.from_string((HERE / "study.md.jinja").read_text("utf-8"))
    return template.render(design=design, found=findings, stored=stored, tables=tables)


def rates() -> str:
    entries = []
    for file in design.RANKED:
        rate = findings.per_flip(file.name)
        ends = {"estimate": rate.estimate, "low": rate.low, "high": rate.high}
        entries.append({"model": file.name, "family": design.FAMILIES[file.model], "hard_rate": ends})
    return json.dumps(entries, indent=2) + "\n"


if __name__ == "__main__":
    (DOCS / "method" / "study.md").write_text(page(), "utf-8")
    (DOCS / "figures" / "formats.svg").write_text(svg(draw_formats, height=4.4), "utf-8")
    (HERE / "rates.json").write_text(rates(), "utf-8")
