import pytest
from hypothesis import example, given, settings, strategies as st
from markdown_it import MarkdownIt

from faultscope.report.markdown import markdown_table

pytestmark = pytest.mark.fast


@settings(max_examples=200, derandomize=True)
@example("![a](b) <i>c</i> &amp; `d` ~~e~~ __f__ *g* h|i")
@example("a\\|b\\")
@given(st.text("a1_*`[]()<>|\\&;~!#:.", min_size=1))
def test_a_parser_reads_any_name_back_as_the_text_of_one_cell(name):
    tokens = MarkdownIt("js-default", {"html": True}).parse(markdown_table([name, "n"], [[name, "1"]]))
    cells = [[(part.type, part.content) for part in token.children] for token in tokens if token.children]
    assert cells == [[("text", text)] for text in (name, "n", name, "1")]


def test_everyday_names_stay_readable_and_a_row_stays_on_its_line():
    table = markdown_table(["File", "KL"], [["m-Q4_K_M.gguf", "0.1 (0.05 to 0.2)"], ["a\nb", "$1$"]])
    assert table.splitlines() == [
        "| File | KL |",
        "| :--- | ---: |",
        "| m-Q4_K_M.gguf | 0.1 (0.05 to 0.2) |",
        r"| a\\nb | \$1\$ |",
    ]
