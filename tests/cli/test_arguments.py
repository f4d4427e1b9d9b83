"""An argument that could mean two things, or nothing, is refused."""

import pytest

import faultscope
from faultscope import InputError

pytestmark = pytest.mark.fast

QUICK = ("--tokens", 16, "--threads", 1)


@pytest.mark.parametrize(
    "arguments",
    [
        ["--bit", "100,200"],
        ["--bit", "1,234:5"],
        ["--bit", "7,1,000-1,002"],
        ["--tensor", "blk.0.ffn_up.weight", "--block", "1,033", "--field", "d", "--field-bit", 14],
        ["--random", 1, "--layer", "0-1,100"],
        ["--at", "activation", "--random", 1, "--element", "1,024"],
    ],
    ids=str,
)
def test_a_comma_that_may_separate_thousands_is_refused(cli, tiny, arguments):
    ran = cli("inject", tiny, *arguments)
    assert ran.status == 2 and "could be one number or a list" in ran.err


@pytest.mark.parametrize("fault", ["row:8,192", "column:1,024"])
def test_so_it_is_in_a_fault_model(cli, tiny, fault):
    assert "without commas" in cli("inject", tiny, "--bit", 9, "--fault", fault).err


@pytest.mark.parametrize(
    ("text", "bits"),
    [
        ("100, 200", [100, 200]),
        ("100200", [100200]),
        ("10,20", [10, 20]),
        ("100,014", [100014]),
        ("1:3,456:1", [11, 3649]),
    ],
)
def test_what_has_one_meaning_is_read(tiny, text, bits):
    assert faultscope.inject(tiny, bits=text, evaluate=False).bits == bits


def test_python_refuses_it_wherever_it_takes_several_bits(tiny):
    model = faultscope.open_model(tiny)
    for take in (model.flipped, lambda bits: faultscope.TimedFault(bits, step=1)):
        with pytest.raises(InputError, match="one number or a list"):
            take("100,200")
    assert model.locate("100,200").bit == 100200


@pytest.mark.parametrize("selector", ["layer", "role", "tensor", "only", "field_bit"])
def test_an_empty_selector_does_not_select_everything(tiny, tmp_path, selector):
    for select in (
        faultscope.open_model(tiny).bits,
        lambda **given: faultscope.inject(tiny, random=1, evaluate=False, **given),
        lambda **given: faultscope.campaign_run(tiny, out=tmp_path / "run.db", trials=2, **given),
    ):
        for empty in ([], range(0), iter(())):
            with pytest.raises(InputError, match="is empty"):
                select(**{selector: empty})


@pytest.mark.parametrize("key", ["layers", "layer", "roles", "tensors", "only", "field_bits"])
def test_nor_does_one_in_a_spec(cli, tiny, tmp_path, key):
    spec = tmp_path / "spec.toml"
    spec.write_text(f"models = ['{tiny}']\n[faults]\n{key} = []")
    ran = cli("campaign", "plan", spec)
    assert ran.status == 2 and f"faults.{key}" in ran.err and "is empty, so it selects nothing" in ran.err


def test_a_misspelt_keyword_is_refused(tiny):
    for keyword in ("lyer", "layers"):
        with pytest.raises(TypeError, match="Did you mean 'layer'"):
            faultscope.open_model(tiny).bits(**{keyword: 0})


@pytest.mark.parametrize(
    ("selector", "right", "elsewhere", "misspelt"),
    [
        ("role", "attn_k", "attn_qkv", "atn_v"),
        ("tensor", "*.attn_k.*", "*.attn_qkv.*", "*.atn_v.*"),
        ("type", "q4_0", "Q6_K", "Q6K"),
        ("field", "d", "dmin", "qz"),
        ("only", "scale_sign", "subscale", "scale_exponet"),
    ],
)
def test_a_misspelt_name_among_right_ones_is_refused(tiny, selector, right, elsewhere, misspelt):
    bits = faultscope.open_model(tiny).bits
    assert len(bits(**{selector: [right, elsewhere]})) == len(bits(**{selector: right}))
    with pytest.raises(InputError, match="is called"):
        bits(**{selector: [right, misspelt]})


def test_so_it_is_in_the_running_model(cli, tiny):
    ran = cli("inject", tiny, "--at", "activation", "--random", 1, "--role", "attn_k,atn_v", *QUICK)
    assert ran.status == 2 and "Did you mean attn_v?" in ran.err


def test_none_is_no_bool(tiny):
    with pytest.raises(InputError, match="True or False"):
        faultscope.inject(tiny, bits=9, evaluate=None)


@pytest.mark.parametrize("given", [("--fault", "flip"), ("--at", "weights")])
def test_a_default_that_is_spelled_out_counts_as_given(cli, given):
    assert "brings its own fault" in cli("inject", "--from", "run.db", "--trial", 0, *given).err
