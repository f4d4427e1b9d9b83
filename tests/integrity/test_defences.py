import ctypes

import numpy as np
import pytest

from faultscope import check, repair, seal
from faultscope.base.errors import FaultscopeError, FormatError
from faultscope.faults import Fault, parse_fault_model, write_copy
from faultscope.integrity.defences import Defences
from faultscope.layout.bitmap import BitMap, BitSet, Selection, select
from faultscope.layout.container import open_model
from faultscope.llamacpp.bindings import llama
from tests.support.models import build_model
from tests.support.seals import no_loader  # noqa: F401 (a fixture)

pytestmark = pytest.mark.usefixtures("no_loader")


def faults(model, kind, classes, n):
    rng = np.random.default_rng(0)
    sites = BitSet(group.run for group in select(model, Selection(classes=classes))).draw(n=n, rng=rng)
    return [parse_fault_model(kind).strike(model, site, rng=rng) for site in sites]


def check_objects(path, **options):
    try:
        return not check(path, **options).sound
    except FormatError:
        return True


@pytest.mark.parametrize("shard_tensors", [0, 8])
@pytest.mark.parametrize(
    ("kind", "classes"),
    [
        ("flip", ("scale_exponent", "float_exponent")),
        ("flip", ("tensor_table",)),
        ("flip", ("metadata",)),
        ("zero-page:2048", ()),
        ("garble-page:64", ()),
        ("ber:2e-4", ()),
    ],
)
def test_verdicts_are_those_of_the_real_commands_on_a_written_copy(tmp_path, shard_tensors, kind, classes):
    model = open_model(build_model(tmp_path / "model.gguf", shard_tensors=shard_tensors))
    defences, made = Defences(model), seal(model.paths[0])
    assert defences.overhead_bytes["seal"] == made.seal.stat().st_size
    for fault in faults(model, kind, classes, 8):
        copy = write_copy(model, fault, tmp_path / "copy", force=True)[0]
        alarms = defences.alarms(fault)
        assert (alarms["check"], alarms["seal"]) == (check_objects(copy), check_objects(copy, seal=made.seal))


def test_a_header_fault_that_only_the_loader_sees_is_an_alarm(tiny):
    model, data = open_model(tiny), tiny.read_bytes()
    defences = Defences(model)
    renamed = 8 * data.index(b"blk.1.ffn_up") + 8 * len("blk.1.ffn_u")
    repeated = 8 * (data.index("\u2581w2".encode()) + 4)
    respelt = repeated + 6
    alarms = [defences.alarms(Fault.of([bit]))["check"] for bit in (renamed, repeated, respelt)]
    assert alarms == [True, True, False]


def test_the_seal_is_scored_by_whether_a_real_repair_succeeds(tmp_path):
    model = open_model(build_model(tmp_path / "model.gguf", width=128, ffn=256, layers=4))
    defences, made, verdicts = Defences(model), seal(model.paths[0]), []
    for kind in ("flip", "garble-page:4096", "garble-page:65536", "ber:2e-5", "ber:2e-3"):
        (fault,) = faults(model, kind, (), 1)
        (copy,) = write_copy(model, fault, tmp_path / "copy.gguf", force=True)
        try:
            verdicts.append(repair(copy, seal=made.seal, output=tmp_path / "out.gguf", force=True).verified)
        except FaultscopeError:
            verdicts.append(False)
        assert defences.alarms(fault)["seal_mend"] == verdicts[-1]
    assert verdicts == [True, True, False, True, False]


def test_check_tensors_agrees_with_a_real_load(tiny, tmp_path):
    model, verdicts = open_model(tiny), []
    defences, parameters = Defences(model), llama().llama_model_default_params()
    parameters.check_tensors = True
    for fault in faults(model, "garble-page:256", ("payload",), 20) + faults(
        model, "flip", ("float_exponent",), 20
    ):
        (copy,) = write_copy(model, fault, tmp_path / "copy.gguf", force=True)
        if loaded := llama().llama_model_load_from_splits((ctypes.c_char_p * 1)(bytes(copy)), 1, parameters):
            llama().llama_model_free(loaded)
        verdicts.append(not loaded)
        assert defences.alarms(fault)["check_tensors"] == verdicts[-1]
    assert 0 < sum(verdicts) < len(verdicts)


def test_the_stored_maximum_alarms_on_a_scale_above_every_clean_exponent(tiny):
    model = open_model(tiny)
    scales = [model.read_blocks(t)[:, :2].copy().view("<f2") for t in model.tensors if t.type.quantized]
    largest = max(np.frexp(np.abs(column).max())[1] for column in scales)
    defences, verdicts = Defences(model), []
    for fault in faults(model, "flip", ("scale_exponent",), 50):
        at = int(fault.bits[0]) // 8 - 1
        verdicts.append(np.frexp(fault.patched(model.read(at, 2), at).view("<f2")[0])[1] > largest)
        assert defences.alarms(fault)["max_exponent"] == verdicts[-1]
    assert 0 < sum(verdicts) < len(verdicts)


def test_no_fault_raises_no_alarm(tiny):
    assert not any(Defences(open_model(tiny)).alarms(Fault.of([])).values())


def test_nothing_is_printed(tiny, capfd):
    model = open_model(tiny)
    bits = [BitMap(model).address("output_norm.weight", index, "value", 30) for index in range(20)]
    assert Defences(model).alarms(Fault.of(bits))["check_tensors"]
    assert capfd.readouterr() == ("", "")
