import contextlib

from faultscope.engine import Probe, probe_text
from faultscope.faults import Fault
from faultscope.faults.running import ActivationFault, CombinedFault, TimedFault
from faultscope.layout.container import open_model
from faultscope.trials.runner import TrialRunner
from tests.support.defences import Zeroing
from tests.support.oracle import SETTINGS


def test_one_defence_detects_and_corrects_every_kind_of_intervention(tiny):
    model, down = open_model(tiny), "blk.0.ffn_down.weight"
    in_file = Fault.of([8 * model.by_name[down].byte_offset + 14])
    in_value = ActivationFault(down, 2, 5, 23, model="stuck1:8")
    timed = TimedFault(tuple(in_file.bits), 3)
    faults = [in_file, in_value, timed, CombinedFault((in_value, timed))]
    runner = TrialRunner(model, Probe(text=probe_text(None), tokens=16), SETTINGS, defences=[Zeroing()])
    with contextlib.closing(runner):
        results = runner.run(faults)
        assert runner.defence_bytes == {"zeroing": 3} and runner.clean_readings["zeroing"].identical
    assert [result.alarms for result in results] == [{"zeroing": True}] * 4
    for result in results:
        undefended, defended = result.measured.kl_mean, result.metrics["zeroing"]["kl_mean"]
        assert undefended is None or defended < undefended / 2
        assert not result.metrics["zeroing"]["hard"]
