"""Causes and provenance of files that llama.cpp's own quantizer made, by histories that the test knows."""

import functools
import itertools

import gguf
import numpy as np
import pytest

from faultscope.compare.diff import diff
from faultscope.compare.provenance import history as provenance
from faultscope.engine import Settings, probe_text
from faultscope.layout.inspect import inspect
from faultscope.layout.quants.labels import label_by_name
from faultscope.llamacpp.imatrix import write_imatrix
from faultscope.llamacpp.process import Worker
from faultscope.llamacpp.quantize import QuantizeJob, quantize
from faultscope.report.diff.summary import closer_sentence
from tests.support.models import build_model
from tests.support.requantize import requantize
from tests.support.rewrite import rewrite

UNNAMED = dict.fromkeys(
    f"quantize.imatrix.{key}" for key in ("file", "dataset", "entries_count", "chunks_count")
)


def kinds(a, b, **options):
    return {cause.kind for cause in diff(a, b, **options).causes}


def traced(path, source=None):
    return inspect(path, provenance=True, source=source).provenance


@pytest.fixture(scope="module", autouse=True)
def one_dry_run_a_file():
    """Each takes a worker process, and these tests meet the same files many times."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(provenance, "plans", functools.cache(provenance.plans))
        yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("histories")


@pytest.fixture(scope="module")
def source(folder):
    return build_model(folder / "F16.gguf", quant="F16", head_quant="F16", width=256, ffn=256)


@pytest.fixture(scope="module")
def make(folder, source):
    numbers = itertools.count()
    with Worker() as worker:
        weights = folder / "imatrix.gguf"
        worker.call(write_imatrix, source, weights, probe_text(None)[:600], "passage", Settings(threads=1))

        @functools.cache
        def make(label, parent=source, *, imatrix=False, pure=False, override=None):
            output = folder / f"{next(numbers)}-{label}.gguf"
            job = QuantizeJob(
                source=parent,
                output=output,
                label=label_by_name(label),
                pure=pure,
                tensor_types={override: "Q8_0"} if override else {},
                imatrix=weights if imatrix else None,
                threads=1,
            )
            worker.call(quantize, job)
            return output

        yield make


def with_floats(path, out, change):
    def edit(found):
        return {
            name: (change(data.astype(np.float32)).astype(data.dtype), kind)
            for name, (data, kind) in found.items()
        }

    return rewrite(path, out, tensors=edit)


@pytest.mark.parametrize("label", ["Q4_0", "Q3_K_M", "Q4_K_M"])
def test_an_importance_matrix_shows_in_the_bytes_without_its_keys(make, label, tmp_path):
    unnamed = rewrite(make(label, imatrix=True), tmp_path / "b.gguf", keys=UNNAMED)
    assert kinds(make(label), unnamed) == {"imatrix"}


@pytest.mark.parametrize("label", ["Q6_K", "IQ4_XS"])
def test_types_that_keep_no_mark_need_the_source(make, source, label, tmp_path):
    unnamed = rewrite(make(label, imatrix=True), tmp_path / "b.gguf", keys=UNNAMED)
    assert kinds(make(label), unnamed) == {"unexplained"}
    assert kinds(make(label), unnamed, source=source) == {"imatrix"}
    assert diff(make(label), make(label, imatrix=True)).causes[0].evidence.basis == "metadata"


@pytest.mark.parametrize(("label", "stop"), [("Q4_0", "Q8_0"), ("Q4_K_M", "Q8_0"), ("Q4_K_M", "Q6_K")])
def test_requantizing_is_named_with_the_source_and_not_guessed_without(make, source, label, stop):
    pair = make(label), make(label, make(stop))
    assert kinds(*pair) == {"unexplained"}
    result = diff(*pair, source=source)
    assert [cause.kind for cause in result.causes] == ["requantized"]
    assert (result.a.provenance.route.route, result.b.provenance.route.through) == ("direct", [stop])
    assert result.closer_to_source == "a"
    assert "too alike to rank them" in closer_sentence(result)


def test_stale_imatrix_keys_are_not_believed(make, source, tmp_path):
    stale = rewrite(
        make("Q4_0", make("Q8_0")), tmp_path / "b.gguf", keys={"quantize.imatrix.file": "old.dat"}
    )
    assert kinds(make("Q4_0"), stale) == {"unexplained", "metadata"}
    assert kinds(make("Q4_0"), stale, source=source) == {"requantized", "metadata"}


def test_requantizing_shows_under_an_importance_matrix(make, source):
    direct, twice = (
        make("Q4_0", parent, imatrix=True, override="token_embd") for parent in (source, make("Q8_0"))
    )
    assert kinds(direct, twice, source=source) == {"requantized"}
    assert kinds(make("Q4_0", override="token_embd"), twice, source=source) == {"requantized", "imatrix"}


@pytest.mark.parametrize(("label", "stop"), [("Q8_0", "Q4_0"), ("Q8_0", "Q5_K_M"), ("Q6_K", "Q4_K_M")])
def test_quantizing_up_shows_without_the_source(make, label, stop):
    result = diff(make(label), make(label, make(stop)))
    assert [cause.kind for cause in result.causes] == ["requantized"]
    assert [side.provenance.quantized_up.answer for side in (result.a, result.b)] == ["no", "yes"]


def test_a_file_made_from_the_other_is_told_from_a_sibling(make, source):
    assert kinds(make("Q8_0"), make("Q4_0", make("Q8_0"))) == {"type_mix", "requantized"}
    assert kinds(make("Q8_0"), make("Q4_0")) == {"type_mix"}
    # The quantizer sorts the tensors.
    assert kinds(source, make("Q4_0")) == {"type_mix", "order_or_alignment"}


def test_pure_and_overrides_are_a_type_mix_and_say_which(make):
    pure, overridden = make("Q4_K_M", pure=True), make("Q4_K_M", override="ffn_up")
    assert kinds(make("Q4_K_M"), pure) == kinds(make("Q4_K_M"), overridden) == {"type_mix"}
    assert traced(pure).recipe.nearest == "pure"
    assert [choice.tensor for choice in traced(overridden).recipe.departures] == [
        "blk.0.ffn_up.weight",
        "blk.1.ffn_up.weight",
    ]


@pytest.mark.parametrize("label", ["Q4_K_M", "Q8_0"])
def test_an_untied_head_accounts_for_the_embeddings_type(make, source, label, tmp_path):
    untied = rewrite(
        source, tmp_path / "u.gguf", tensors=lambda t: t | {"output.weight": t["token_embd.weight"]}
    )
    assert kinds(make(label), make(label, untied), source=source) == {"head_tying"}


@pytest.mark.parametrize("options", [{"arch": "gpt2"}, {"arch": "qwen2", "tied": False}, {"experts": 8}])
def test_the_recipe_is_llama_cpps_on_any_architecture(make, tmp_path, options):
    narrow = build_model(
        tmp_path / "n.gguf", quant="F16", head_quant="F16", width=96, ffn=256, heads=3, **options
    )
    made = make("Q4_K_M", narrow)
    recipe = traced(made).recipe
    assert (recipe.nearest, recipe.departures) == ("standard", [])
    fallen = {t.name for t in gguf.GGUFReader(made).tensors if t.tensor_type.name in ("Q5_0", "Q5_1")}
    assert fallen
    assert fallen <= {choice.tensor for choice in recipe.fallbacks}
    assert {choice.row_length for choice in recipe.fallbacks} == {96}


def test_a_fallback_is_a_cause_only_where_it_makes_the_difference(make, tmp_path):
    narrow = build_model(tmp_path / "n.gguf", quant="F16", head_quant="F16", width=96, ffn=256, heads=3)
    assert kinds(make("Q4_K_M", narrow), make("Q4_K_M", narrow, pure=True)) == {"type_mix"}
    assert kinds(make("Q4_K_M", narrow), make("Q4_K_M")) == {
        "shape_fallback",
        "different_weights",
        "metadata",
    }


def test_the_types_of_an_importance_matrix_are_laid_to_it(make, tmp_path):
    deep = build_model(tmp_path / "d.gguf", quant="F16", head_quant="F16", width=256, ffn=256, layers=8)
    pair = make("Q4_0", deep), make("Q4_0", deep, imatrix=True)
    assert kinds(*pair) == kinds(*pair, layout_only=True) == {"imatrix"}


def test_a_fine_tune_far_below_one_step_is_different_weights(make, source, tmp_path):
    rng = np.random.default_rng(0)
    tuned = with_floats(
        source, tmp_path / "t.gguf", lambda x: x + (x.ndim > 1) * rng.normal(0, 1e-3, x.shape)
    )
    assert kinds(make("Q4_0"), make("Q4_0", tuned)) == {"different_weights"}
    assert traced(make("Q4_0", tuned), source).route.route == "other_weights"


def test_a_bf16_origin_shows_and_is_a_route(make, source, tmp_path):
    bf16 = gguf.GGMLQuantizationType.BF16
    rounded = with_floats(
        source, tmp_path / "r.gguf", lambda x: gguf.dequantize(gguf.quantize(x, bf16), bf16)
    )
    found = traced(make("Q4_0", rounded), source)
    assert (found.bf16_origin.answer, found.route.through) == ("yes", ["BF16"])
    assert traced(make("Q4_0")).bf16_origin.answer == "no"


def test_a_source_of_another_precision_is_not_taken_for_flipped_bits(make, tmp_path):
    single = build_model(tmp_path / "F32.gguf", quant="F32", head_quant="F32", width=256, ffn=256)
    assert kinds(make("Q4_0"), make("Q4_0", single)) == {"unexplained"}


def test_iq3_xxs_is_no_proof_of_an_importance_matrix(source, tmp_path):
    old = requantize(source, tmp_path / "old.gguf", "IQ3_XXS", only=["blk.0.ffn_up.weight"])
    assert traced(old).imatrix.answer == "unknown"


def test_types_are_compared_under_another_name_of_the_architecture(source, tmp_path):
    renamed = tmp_path / "renamed.gguf"
    renamed.write_bytes(
        requantize(source, tmp_path / "q.gguf", "Q8_0").read_bytes().replace(b"llama", b"qwen2")
    )
    causes = {cause.kind: cause for cause in diff(source, renamed).causes}
    assert causes.keys() == {"type_mix", "metadata", "tokenizer"}
    assert "F16 to Q8_0 (15)" in causes["type_mix"].message
    assert "general.architecture ('llama' in A, 'qwen2' in B)" in causes["metadata"].message
    assert "block_count" not in causes["metadata"].message


def test_what_llama_cpp_does_not_know_is_left_open(tmp_path):
    found = traced(build_model(tmp_path / "x.gguf", arch="unheard_of"))
    assert (found.recipe.nearest, found.imatrix.answer) == (None, "no")
    assert "unheard_of" in found.recipe.message


def test_claims_and_bytes_are_shown_apart(cli, make, source, tiny):
    shows, claims = cli("inspect", make("Q4_0", imatrix=True), "--provenance").out.split("metadata claims")
    assert "weighted search" in shows
    assert "quantize.imatrix.file" in claims
    assert "not its source" in cli("inspect", tiny, "--provenance", "--source", source).err


@pytest.mark.real
@pytest.mark.parametrize(("variant", "cause"), [("requantized", "requantized"), ("untied", "head_tying")])
def test_a_real_variant_gets_its_cause_and_no_other(real, variant, cause):
    name = "smollm2-135m"
    assert kinds(real(name, "Q4_K_M"), real(name, "Q4_K_M", variant=variant), source=real(name, "F16")) == {
        cause
    }
