import shutil
from pathlib import Path

import pytest

from faultscope import campaign_run
from faultscope.base.errors import InputError
from faultscope.campaign.run.targets import list_targets
from faultscope.campaign.spec import make_spec, read_table
from tests.support.models import build_model

pytestmark = pytest.mark.fast

EXAMPLES = Path(__file__).parents[2] / "campaigns"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("trails = 5", ["trails", "Did you mean trials", "precision, seed"]),
        ("tokens = 5", ["tokens", "under [probe]"]),
        ("[probe]\ntrials = 5", ["probe.trials", "above the first", "text, tokens, windows"]),
        ("trials = 0", ["trials", "1 to 10,000,000"]),
        ("trials = 1.5", ["trials", "int"]),
        ("trials = true", ["trials", "int"]),
        ("trials =\u00a05", ["line 2", "trials =\\xa05"]),
        ("seed = -1", ["seed", "from 0"]),
        ("precision = nan", ["precision", "at most 1"]),
        ("upset_rate = inf", ["upset_rate", "above 0"]),
        ('sampling = "random"', ["sampling", "stratified or uniform"]),
        ('sampling = "uniform"\nrisk = true', ["risk"]),
        ("probe = 5", ["probe", "table"]),
        ("[probe]\ntokens = 1", ["tokens", "2 to"]),
        ('[probe]\ntext = "absent.txt"', ["absent.txt"]),
        ('[faults]\nonly = "exponent"', ["faults.only", "scale_exponent, "]),
        ('[faults]\nmodel = "cosmic"', ["faults.model", "burst:BITS"]),
        ('[faults]\nlayer = "5-2"', ["faults.layers", "0-5,9", "5-2"]),
        ("[faults]\nlayer = 1\nlayers = 2", ["faults.layer and faults.layers are one key"]),
        ('by = "row"', ["layer, role, tensor, bit"]),
        ('metrics = "entropy"', ["entropy", "worst_token"]),
        ('[functions]\nmetrics = ["mine"]', ["in Python"]),
        ('[probe]\ntext = "a\\u0000b"', ["NUL"]),
        ("screens = true", ["screens need a precision"]),
        ("[faults]\nsweep = [0]", ["faults.sweep", "above 0"]),
        ('[engine]\nkv_type = "f8"', ["--kv-type", "q8_0"]),
        ("[generation]\nprompts = []", ["generation.prompts"]),
        ('[[zoo]]\nname = "gpt2"\nquants = ["Q4"]', ["zoo.quants", "Q4_K_M"]),
        ('[[zoo]]\nname = "gpt3"\nquants = ["Q4_0"]', ["gpt3", "gpt2"]),
        ('[[zoo]]\nname = "gpt2"', ["zoo[0]", "quants"]),
        ('[probe]\ntext = "C:\\Users\\text.txt"', ["line 3", "single quotes"]),
    ],
)
def test_a_mistake_names_the_key_and_what_is_allowed(cli, tmp_path, text, words):
    (tmp_path / "spec.toml").write_text(f'models = ["model.gguf"]\n{text}\n', "utf-8")
    ran = cli("campaign", "run", tmp_path / "spec.toml", "--out", tmp_path / "run.db")
    assert ran.status == 2 and [word for word in words if word not in ran.err] == []
    assert list(tmp_path.iterdir()) == [tmp_path / "spec.toml"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_specs_and_texts_read_the_same_as_windows_saves_them(tmp_path, encoding):
    spec = '[[zoo]]\nname = "gpt2"\nquants = "q4_k_m"\n[probe]\ntext = "t.txt"\n[faults]\nonly = "PAYLOAD"\n'
    (tmp_path / "spec.toml").write_text(spec, encoding, newline="\r\n")
    (tmp_path / "t.txt").write_text("caf\u00e9\nau lait\n", encoding, newline="\r\n")
    spec = make_spec(read_table(tmp_path / "spec.toml"), {"probe.tokens": 9, "seed": None})
    assert (spec.zoo[0].quants, spec.faults.only, spec.seed) == (("Q4_K_M",), ("payload",), 0)
    assert (spec.probe.load().text, spec.probe.tokens) == ("caf\u00e9\nau lait", 9)


def test_folders_globs_and_shards_name_each_model_once(tiny, tmp_path):
    for name in ("a/m.gguf", "b/m.gguf", "b/blob", "odd[1].gguf"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(tiny, tmp_path / name)
    (tmp_path / "b/notes.txt").write_text("no model")
    build_model(tmp_path / "a/set.gguf", shard_tensors=10)
    entries = ["a", "b/*", "odd[1].gguf", "./a/set-00002-of-00002.gguf", "zoo:GPT2/q4_0", "hf:o/r/f.gguf"]
    names = [target.name for target in list_targets(make_spec({"models": entries}, {}), tmp_path)]
    assert names == [
        "a/m.gguf",
        "set-00001-of-00002.gguf",
        "blob",
        "b/m.gguf",
        "odd[1].gguf",
        "gpt2-Q4_0",
        "f.gguf",
    ]


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.toml")), ids=lambda path: path.name)
def test_the_example_specs_are_valid(path):
    assert list_targets(make_spec(read_table(path), {}), EXAMPLES)


def test_a_clone_or_a_download_cache_yields_each_model_once(tiny, tmp_path):
    for name in ("clone/m.gguf", "clone/.git/lfs/objects/ab/abcd", ".hub/blobs/0123"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(tiny, tmp_path / name)
    (tmp_path / ".hub/snapshots").mkdir()
    (tmp_path / ".hub/snapshots/n.gguf").symlink_to("../blobs/0123")
    targets = list_targets(make_spec({"models": ["clone", ".hub"]}, {}), tmp_path)
    assert [target.name for target in targets] == ["m.gguf", "n.gguf"]


@pytest.mark.parametrize("key", ["generation.prompts", "faults.tensors", "probe.text"])
def test_an_argument_that_is_not_utf8_is_refused_before_it_is_stored(key):
    with pytest.raises(InputError, match="not UTF-8"):
        make_spec({"models": ["m.gguf"]}, {key: "caf\udce9"})


def test_a_mistake_in_an_option_is_named_as_it_was_typed(cli, tiny, tmp_path):
    assert "--generate must be from" in cli("campaign", "plan", tiny, "--generate", 5000).err
    with pytest.raises(InputError, match="`fault`: 'nope' is no fault model"):
        campaign_run(tiny, out=tmp_path / "run.db", fault="nope")
    with pytest.raises(InputError, match="`trials` takes a whole number, not '5'"):
        campaign_run(tiny, out=tmp_path / "run.db", trials="5")
