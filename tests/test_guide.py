"""The Python guide's examples, run in order as a user would."""

import re
import subprocess
import sys
from pathlib import Path

GUIDE = Path(__file__).parents[1] / "docs" / "guides" / "experiment.md"
EXAMPLES = re.findall(r"^```python\n(.*?)^```", GUIDE.read_text("utf-8"), re.MULTILINE | re.DOTALL)
REAL_MODEL = 'faultscope.zoo_build("smollm2-135m", quant="Q4_0").files[0]'
CHECKS = """
assert trials[0].value_after == trials[0].value_before * 2**16 and len(trials[1].bits) == 2
assert trial.bits == [bit - 8 * 18, bit] and trial.metrics["top_choice"]["share_changed"] > 0
changed = result.metrics["top_choice"].events["last_changed"]
assert changed.events == frame["metrics.top_choice.last_changed"].sum() > 0
assert faultscope.estimate_rate(rows).trials == 40
assert trial.metrics["Vote"]["outcome"] == "masked"
assert "top_choice.share_changed" in trial.metrics["ZeroOutliers"]
assert study.rate(fault="flip").events > 0 == study.rate(fault="flip", defence="ecc").events
assert len(open("paper/compare-hard.csv").readlines()) == 1 + 2 * 3
"""


def test_the_guide_runs(tiny, tmp_path):
    script = "\n".join(EXAMPLES)
    assert REAL_MODEL in script
    script = script.replace(REAL_MODEL, repr(str(tiny))) + CHECKS
    ran = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (ran.returncode, ran.stderr) == (0, "")
    assert "scale_exponent" in ran.stdout and r"| 5 | burst\:2 | ecc | " in ran.stdout
    assert (tmp_path / "paper" / "compare-hard.pdf").read_bytes().startswith(b"%PDF")


def test_a_fault_model_a_metric_and_a_defence_each_take_under_15_lines():
    lengths = [len(example.splitlines()) for example in EXAMPLES if example.startswith("def ")]
    assert len(lengths) == 3 and max(lengths) < 15
