"""Findings are worded from their facts, and advice follows from what is at hand."""

import re

import pytest

from faultscope.base.system import system
from faultscope.integrity.findings import Checked, CheckResult, Finding, Remedies
from faultscope.integrity.rules.loading import ShapeMismatch, StrayTensors
from faultscope.integrity.rules.structure import HeaderProblem
from faultscope.integrity.rules.zeros import Zeroed
from faultscope.report.check.findings import advice_for, worded
from faultscope.report.check.summary import SHOWN_OF_A_KIND, check_lines
from faultscope.report.text import Line

pytestmark = pytest.mark.fast

ZEROED = Zeroed(
    model="m", tensor="t", block=3, byte_offset=8192, n_bytes=4096, whole_tensor=False, to_the_end=True
)
CUT = HeaderProblem(kind="truncated", message="m is truncated. Download it again.")


def message(finding, **remedies):
    (found,) = worded([finding], Remedies(**remedies))
    return found.message


def test_damaged_bytes_are_told_with_their_place_and_what_to_do():
    assert message(ZEROED) == (
        "t at byte 8,192: from block 3 on, 4,096 bytes are zero, as an unfinished download leaves them. "
        "Download the file again."
    )
    assert message(ZEROED, refetch_command="ollama pull m").endswith("Fetch it anew with `ollama pull m`.")
    assert "another download would be the same" in message(ZEROED, as_published=True)


def test_a_broken_header_gets_only_advice_that_adds_to_its_own():
    assert (message(CUT), advice_for([CUT], Remedies())) == (CUT.message, None)
    assert [finding.message for finding in worded([CUT, ZEROED])] == [CUT.message, message(ZEROED)]
    assert (
        message(CUT, refetch_command="ollama pull m") == f"{CUT.message} Fetch it anew with `ollama pull m`."
    )


def test_a_mistake_of_conversion_is_not_met_with_a_download():
    stray = StrayTensors(n_stray=3, names=("x", "y"), fix={})
    assert advice_for([stray], Remedies(refetch_command="ollama pull m")) is None
    assert message(stray).endswith("no use for 3 tensors: x, y, .... Convert it again without them.")


def test_an_advised_command_runs_as_printed_and_writes_a_new_file(tmp_path):
    path, key = tmp_path / "it's $(here); m.gguf", "llama.feed_forward_length"
    path.with_stem(f"{path.stem}-fixed").touch()
    finding = ShapeMismatch(tensor="t", shape=(8, 4), expected=(8, 2), fix={key: 4}, stored={key: 2})
    (command,) = re.findall("`(.*)`", message(finding, path=str(path)))
    copy = path.with_stem(f"{path.stem}-fixed-2")
    assert system.command_words(command) == ["faultscope", "set-keys", str(path), f"{key}=4", "-o", str(copy)]


def test_a_finding_without_a_sentence_is_told_by_its_docstring_and_facts():
    class Lopsided(Finding, frozen=True, kw_only=True):
        """Its rows lean."""

        angle: int

    assert message(Lopsided(kind="lopsided", tensor="t", angle=7)) == "t: Its rows lean. (angle 7)"


def test_a_report_leads_with_the_verdict_and_gives_shared_advice_once():
    findings = worded([ZEROED] * (SHOWN_OF_A_KIND + 2))
    model = Checked(name="m", verdict="damaged", advice=advice_for(findings, Remedies()))
    result = CheckResult(sound=False, findings=findings, models=(model,))
    lines = [line.text if isinstance(line, Line) else line for line in check_lines(result)]
    assert lines[0] == f"damaged: m, {len(findings)} findings"
    assert sum("are zero" in line for line in lines) == SHOWN_OF_A_KIND and "and 2 more" in lines[-2]
    assert [line for line in lines if "Download" in line] == ["  Download the file again."]
