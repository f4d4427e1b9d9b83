"""The causes of a comparison are worded from their records, which are also their evidence."""

import json

import pytest

from faultscope.compare.causes import records
from faultscope.compare.conversions.records import ChangedTokenRows, Shifted
from faultscope.compare.layout import outline
from faultscope.compare.records import Cause, Comparison
from faultscope.layout.container import open_model
from faultscope.report.diff.causes import worded_comparison
from faultscope.report.diff.page import diff_page
from faultscope.report.jsonout import to_json

pytestmark = pytest.mark.fast


@pytest.fixture(scope="module")
def compared(tiny):
    """`compared(*reasons)` is a comparison with just those causes."""
    side = outline(open_model(tiny), None, read_values=False)

    def word(*reasons):
        found = Comparison(
            same=False,
            layout_only=False,
            causes=[Cause(reason.kind, "", reason) for reason in reasons],
            a=side,
            b=side,
            size_difference={},
            closer_to_source=None,
            identical_tensors=0,
            tensors=[],
            metadata=[],
            flipped_bits=[],
            flips=[],
        )
        return worded_comparison(found)

    return word


@pytest.mark.parametrize(
    ("reason", "words"),
    [
        (records.VersionsDiffer((2, 3)), "A is GGUF version 2 and B version 3."),
        (records.BitFlips(1, [], {}, 1, "b"), "how B's header parses, so it was read through A's"),
        (records.MadeFromOther("a", ["x", "y"]), "A was made from the already quantized weights of B"),
        (records.HeadTying("b", "Q6_K", 1000, "other weights", "Q8_0", "Q4_0"), "is Q8_0 in B and Q4_0 in A"),
        (
            records.Converted(["norm"], [Shifted("norm", -1.0)], {}),
            "B's are A's minus 1. A converter must add",
        ),
        (records.Overwritten(["t"], {"t": "B"}, {"t": 1200}), "t (first in row 1,200)"),
    ],
)
def test_a_cause_is_told_for_the_side_that_its_record_names(compared, reason, words):
    result = compared(reason)
    (cause,) = result.causes
    assert (result.same, cause.kind, cause.evidence) == (False, reason.kind, reason)
    assert words in cause.message


def test_the_evidence_of_an_arrangement_has_only_what_differs(compared):
    (cause,) = json.loads(to_json(compared(records.Rearranged(None, (32, 64), (1, 2), None, None))))["causes"]
    assert cause["evidence"] == {
        "alignment": [32, 64],
        "shards": [1, 2],
    }
    assert cause["message"].endswith("A is in 1 file and B in 2 files.")


def test_names_and_tokens_stay_text_on_the_page(compared, tiny):
    name, token = "<img src=x>", "<script>"
    step = ChangedTokenRows(name, [7], "zero", "b", None)
    page = diff_page(compared(records.Converted([name], [step], {7: token})), [str(tiny)])
    assert "&lt;img src=x&gt;" in page and "&lt;script&gt;" in page
    assert name not in page and token not in page and str(tiny.parent) not in page
