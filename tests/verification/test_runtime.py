import pytest

from faultscope import FaultscopeError, verify
from faultscope.base.errors import BuildError
from faultscope.llamacpp.builds import library_folder
from faultscope.verification.runtime import compare
from tests.support import oracle
from tests.support.faulty_kernels import FaultyKernel
from tests.support.models import build_model

needs_gpu = pytest.mark.skipif(not oracle.SETTINGS.gpu_layers, reason="needs a GPU")


@pytest.fixture
def planted(monkeypatch):
    """Hold our build against itself with a faulty kernel."""

    def run(model, kernel, **options):
        monkeypatch.setattr(compare, "follow", kernel)
        return verify(model, runtime=library_folder(), threads=1, **options)

    return run


def test_a_build_agrees_with_itself_in_every_operation(cli, tiny):
    ran = cli("verify", tiny, "--runtime", library_folder(), "--threads", 1, "--json")
    assert (ran.status, ran.json["findings"]) == (0, [])
    assert [layer["error"] for layer in ran.json["layers"]] == [0, 0]
    n_compared, _, n_all = ran.json["compared"]["layer"].split()[:3]
    assert n_compared == n_all and int(n_all) > 60


@pytest.mark.parametrize(
    ("kernel", "stage", "layer", "tensor"),
    [
        (FaultyKernel("MUL_MAT", "scale", "blk.1.ffn_down"), "layer", 1, "blk.1.ffn_down.weight"),
        (FaultyKernel("MUL_MAT", "last_row", "attn_v"), "layer", 0, "blk.0.attn_v.weight"),
        (FaultyKernel("MUL_MAT", "last_row", "ffn_up", n_tokens=1), "layer", 0, "blk.0.ffn_up.weight"),
        (FaultyKernel("MUL_MAT", "scale", "token_embd"), "logits", None, "token_embd.weight"),
        (FaultyKernel("ROPE", "nan", "Kcur-1"), "layer", 1, "Kcur-1"),
        (FaultyKernel("RMS_NORM", "scale"), "layer", 0, "norm-0"),
    ],
    ids=str,
)
def test_a_faulty_kernel_is_traced_to_its_operation_and_no_other(planted, tiny, kernel, stage, layer, tensor):
    result = planted(tiny, kernel)
    (finding,), (operation,) = result.findings, result.operations
    assert (finding.stage, finding.layer, finding.tensor, operation.op) == (stage, layer, tensor, kernel.op)
    assert operation.n_tokens == (kernel.n_tokens or compare.DEFAULT_TOKENS)


@pytest.mark.parametrize(("op", "flash_attention"), [("FLASH_ATTN_EXT", None), ("SOFT_MAX", False)])
def test_either_kind_of_attention_is_tested(planted, tiny, op, flash_attention):
    result = planted(tiny, FaultyKernel(op, "scale"), flash_attention=flash_attention)
    assert [operation.op for operation in result.operations] == [op]


def test_a_bug_report_gives_types_and_shapes(planted, tmp_path):
    model = build_model(tmp_path / "experts.gguf", experts=4)
    (finding,) = planted(model, FaultyKernel("MUL_MAT_ID", "scale", "blk.0.ffn_down"), tokens=20).findings
    report = "\n".join(finding.details)
    assert "MUL_MAT_ID on CPU" in report
    assert "blk.0.ffn_down_exps.weight: Q4_0 [128, 64, 4, 1]" in report
    assert "F32 [128, 2, 20, 1]" in report and "F32 [64, 2, 20, 1]" in report


def test_a_kernel_that_is_wrong_only_when_unwatched_is_placed_in_its_layer(planted, tiny):
    (finding,) = planted(tiny, FaultyKernel("MUL_MAT", "scale", "blk.1.ffn", decodes=range(2))).findings
    assert (finding.stage, finding.kind, finding.layer) == ("layer", "graph", 1)


def test_one_bit_that_differs_between_two_passes_is_found(planted, tiny):
    (finding,) = planted(tiny, FaultyKernel("ADD", "last_bit", "ffn_out-1", decodes=range(1, 2))).findings
    assert (finding.stage, finding.kind, finding.layer) == ("memory", "unrepeatable", 1)


def test_a_build_that_fails_its_proof_is_traced_but_never_called_sound(planted, monkeypatch, tiny):
    def fail(_):
        raise BuildError("its logits were wrong")

    monkeypatch.setattr(compare, "proved", fail)
    with pytest.raises(BuildError, match="its logits were wrong"):
        verify(tiny, runtime=library_folder(), threads=1)
    assert planted(tiny, FaultyKernel("ROPE", "scale")).operations[0].op == "ROPE"


def test_what_is_no_runtime_is_refused(tmp_path, tiny):
    with pytest.raises(FaultscopeError, match=r"`runtime` names .* no shared llama library"):
        verify(tiny, runtime=tmp_path)
    with pytest.raises(FaultscopeError, match="from 2 to 511"):
        verify(tiny, runtime=library_folder(), tokens=512)
    if not oracle.SETTINGS.gpu_layers:
        with pytest.raises(FaultscopeError, match="finds no GPU"):
            verify(tiny, gpu_layers=-1, threads=1)


@needs_gpu
@pytest.mark.parametrize("layers", [2, -1])
@pytest.mark.parametrize("flash_attention", [True, False])
@pytest.mark.parametrize("quant", ["F16", "Q4_0"])
def test_the_gpu_agrees_with_the_cpu(tmp_path, quant, layers, flash_attention):
    model = build_model(tmp_path / "model.gguf", quant=quant, layers=3, width=256, ffn=512, heads=4)
    assert verify(model, gpu_layers=layers, flash_attention=flash_attention).findings == []


@needs_gpu
def test_a_faulty_kernel_on_the_gpu_is_traced(monkeypatch, tiny):
    monkeypatch.setattr(compare, "follow", FaultyKernel("MUL_MAT", "scale", "blk.1.ffn_down"))
    (operation,) = verify(tiny, gpu_layers=-1).operations
    assert operation.sources[0].name == "blk.1.ffn_down.weight" and not operation.backend.startswith("CPU")
