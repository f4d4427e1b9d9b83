"""Tasks, held against plain decodes and against llama-perplexity."""

import json
import re
import shutil
import string
import subprocess

import numpy as np
import pytest

from faultscope.base.errors import EngineError, InputError
from faultscope.engine import Probe, probe_text
from faultscope.engine.client import Engine
from faultscope.engine.metrics.tasks import Tasks, answer_pairs, clean_answers
from faultscope.engine.running.items import check_items
from faultscope.faults import Fault, write_copy
from faultscope.faults.running import ActivationFault, CacheFault
from faultscope.layout.container import open_model
from faultscope.quality.evaluate import evaluate
from faultscope.tasks import ChoiceTask, PromptTask, TaskSet, load_tasks
from tests.support.architectures import build_architecture
from tests.support.models import build_model
from tests.support.oracle import SETTINGS
from tests.support.plain_answers import plain_answer

CHOICES = ("red", "a blue one", "green", "greenish")
TASKS = TaskSet(
    "made up",
    (
        *(ChoiceTask(line=n, prompt=f"Box {7**n} is", choices=CHOICES, answer=n % 4) for n in range(1, 6)),
        PromptTask(line=6, prompt="Say more", answers=("x",), max_tokens=6),
    ),
)


def engine_with(path, tasks=TASKS):
    return Engine(open_model(path), Probe(text=probe_text(None), tokens=8, tasks=tasks), SETTINGS)


@pytest.fixture(scope="module")
def exact(tmp_path_factory):
    """In F16, batch size barely changes the logits."""
    return build_model(tmp_path_factory.mktemp("exact") / "f16.gguf", quant="F16", head_quant="F16")


@pytest.fixture(scope="module")
def engine(exact):
    with engine_with(exact) as engine:
        yield engine


def plain_answers(engine, fault=None):
    return [engine.call(plain_answer, task, fault) for task in TASKS.items]


def test_clean_answers_are_those_of_plain_decodes(engine):
    answers = clean_answers(engine)
    assert [answer.text for answer in answers] == plain_answers(engine)
    assert [answer.correct for answer in answers[:5]] == [
        answer.text == task.expected for answer, task in zip(answers[:5], TASKS.items, strict=False)
    ]


def test_choices_branch_from_a_recurrent_state_too(tmp_path):
    with engine_with(build_architecture(tmp_path / "m.gguf", "granitehybrid", quant="F16")) as engine:
        assert [answer.text for answer in clean_answers(engine)] == plain_answers(engine)


def test_a_fault_while_running_strikes_only_its_item(engine):
    faults = [
        ActivationFault(f"blk.{layer}.ffn_down.weight", position, 3, 30, item=item)
        for item, position in ((0, 9), (3, 12), (5, 11), (5, 14))
        for layer in (0, 1)
    ]
    faults += [CacheFault("value", 0, 2, step, 5, 14, item=item) for item, step in ((1, 4), (5, 3), (5, 14))]
    n_changed = 0
    for fault in faults:
        measured, ((clean,), (faulty,)) = engine.measure(fault), answer_pairs(engine, fault, [])
        assert clean.text == engine.call(plain_answer, TASKS.items[fault.item], None)
        assert faulty.said == engine.call(plain_answer, TASKS.items[fault.item], fault), fault
        assert len(measured.strikes) == 1 and (measured.nll is None) == faulty.failed
        n_changed += faulty.said != clean.said
    assert 3 <= n_changed < len(faults)


def test_a_fault_in_the_file_meets_every_item(engine, tmp_path):
    model, metric = engine.model, Tasks("all items")
    clean = metric.calibrate(engine)
    weight = Fault.of([8 * model.by_name["blk.0.ffn_down.weight"].byte_offset + 14])
    header = Fault.of([8 * model.metadata["llama.attention.layer_norm_rms_epsilon"].value_start + 27])
    for fault in (weight, header):
        readings = metric.measure(engine, fault, engine.measure(fault), clean)
        with engine_with(write_copy(model, fault, tmp_path / "copy.gguf", force=True)[0]) as fresh:
            expected = clean_answers(fresh)
        pairs = list(zip(clean.answers, expected, strict=True))
        assert readings["answers"] == [answer.text for answer in expected]
        assert readings["share_changed"] == np.mean([a.text != b.text for a, b in pairs]) > 0
        assert readings["answer_spoiled"] == any(a.correct and not b.correct for a, b in pairs)
    assert [flip.n_items for flip in clean.harmless] == [6] * 8


def test_a_crash_without_a_fault_is_no_wrong_answer(engine, monkeypatch):
    def crashing(loud, function, *_, **__):
        return None if function is check_items else loud("crashed", "killed by SIGKILL")

    monkeypatch.setattr(engine, "survived", crashing)
    with pytest.raises(EngineError, match=r"stopped while .* answered the tasks: killed by SIGKILL"):
        clean_answers(engine)
    assert all(answer.failed for answer in answer_pairs(engine, Fault.of([9]), TASKS.items).faulty)


def test_what_does_not_fit_is_refused(engine, exact, tmp_path):
    with pytest.raises(InputError, match="items 0 to 5, not 6"):
        engine.measure(ActivationFault("blk.0.attn_q.weight", 0, 0, 0, item=6))
    with pytest.raises(InputError, match="positions 0 to 10,"):
        engine.measure(ActivationFault("blk.0.attn_q.weight", 11, 0, 0, item=0))
    (tmp_path / "long.csv").write_text(f"prompt,answer\nShort,x\n\n{'y' * 480},x\n")
    with pytest.raises(InputError, match=r"long.csv, line 4: .* takes 514 tokens.* limited to 512"):
        evaluate(exact, tasks=tmp_path / "long.csv", threads=1)
    wide = {"prompt": "A", "choices": [letter * 700 for letter in string.ascii_lowercase], "answer": 0}
    (tmp_path / "wide.jsonl").write_text(json.dumps(wide))
    with pytest.raises(InputError, match=r"with all its choices the item takes 18,2\d\d tokens.* 16,384"):
        evaluate(build_model(tmp_path / "m.gguf", context=1024), tasks=tmp_path / "wide.jsonl", threads=1)
    with pytest.raises(InputError, match="has no chat template"):
        evaluate(exact, tasks="default", chat=True, threads=1)


def test_a_chat_template_wraps_each_prompt(tmp_path):
    template = "{{ bos_token }}[{{ messages[0].content }}]{% if add_generation_prompt %}>{% endif %}"
    path = build_model(tmp_path / "m.gguf", metadata={"tokenizer.chat_template": template})
    task = PromptTask(line=1, prompt="Hi", answers=("x\ny",), max_tokens=5)
    with engine_with(path, TaskSet("one", (task,), chat=True)) as engine:
        assert clean_answers(engine)[0].text == engine.generate(Fault.of([]), ["[Hi]>"], 5)[0].text.strip()


def test_eval_reports_accuracy_and_the_answers_that_differ(cli, tiny, exact, tmp_path):
    path = tmp_path / "tasks.jsonl"
    rows = [
        {"prompt": task.prompt, "choices": task.choices, "answer": task.answer} for task in TASKS.items[:5]
    ]
    path.write_text("\n".join(map(json.dumps, rows)))
    result = cli("eval", tiny, "--tasks", path, "--against", exact, "--threads", 1, "--json").json
    answers = result["answers"]
    assert result["n_tasks"] == len(answers) == 5 and result["chance"] == 0.25
    assert result["accuracy"]["estimate"] == np.mean([each["answer"] == each["expected"] for each in answers])
    assert result["accuracy"]["low"] < result["accuracy"]["estimate"] < result["accuracy"]["high"] < 1
    differ = np.mean([each["answer"] != each["base_answer"] for each in answers])
    assert result["answer_changed_rate"]["estimate"] == differ


def write_peer_tasks(folder, n_items):
    """Sentences of the built-in passage, with their own endings and those of others."""
    sentences = [each.split() for each in re.split(r"(?<=\.)\s+", probe_text(None)) if '"' not in each]
    sentences = [words[:14] for words in sentences if len(words) > 12]
    hellaswag, winogrande = [], []
    for index, words in enumerate(sentences[:n_items]):
        endings = [" ".join(sentences[(index + other) % len(sentences)][6 : 8 + other]) for other in range(4)]
        hellaswag += [" ".join(words[:6]), str(-index % 4), *np.roll(endings, -index)]
        # Few words after the gap change what is scored.
        plain = [word.strip(",.") for word in words[: 7 + index % 6]]
        options = np.roll([plain[5], sentences[index - 1][3].strip(",")], index)
        winogrande.append(
            f"{index},{' '.join(plain[:5])} _ {' '.join(plain[6:])}.,{','.join(options)},{1 + index % 2}"
        )
    (folder / "hellaswag").write_text("\n".join(hellaswag) + "\n")
    # llama-perplexity drops a last line that no empty one follows.
    (folder / "winogrande").write_text("\n".join(winogrande) + "\n\n")


@pytest.mark.skipif(not shutil.which("llama-perplexity"), reason="llama-perplexity is not on PATH")
@pytest.mark.parametrize("name", ["tiny", pytest.param("smollm2-135m", marks=pytest.mark.real)])
@pytest.mark.parametrize("kind", ["hellaswag", "winogrande"])
def test_accuracy_is_llama_perplexitys(exact, real, tmp_path, name, kind):
    path, n_items = (exact, 36) if name == "tiny" else (real(name, "F16"), 12)
    write_peer_tasks(tmp_path, n_items)
    command = ["llama-perplexity", "-m", path, "-f", kind, f"--{kind}", "-c", "512", "-fa", "off", "-t", "1"]
    # On a busy machine it can exit before its logging thread has printed the last rows.
    for _ in range(5):
        printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
        rows = re.findall(r"^(\d+)\t([\d.]+)%?\t(.*)", printed, re.MULTILINE)
        if len(rows) == n_items:
            break
    ours = evaluate(path, tasks=tmp_path / kind, threads=1)
    assert int(rows[-1][0]) == ours.n_tasks == n_items
    assert 100 * ours.accuracy.estimate == pytest.approx(float(rows[-1][1]), abs=1e-3)
    assert 0 < ours.n_correct < n_items or name != "tiny"
    if kind == "winogrande":
        tasks = load_tasks(tmp_path / kind).items
        picked = [task.choices[int(row[2].split()[2]) - 1] for task, row in zip(tasks, rows, strict=True)]
        assert [answer.answer for answer in ours.answers] == picked


@pytest.mark.real
def test_an_instruct_model_does_well_on_the_built_in_tasks(real):
    result = evaluate(real("smollm2-135m", "Q4_0"), tasks="default", threads=1)
    assert result.accuracy.low > 3 * result.chance


def test_an_item_is_not_held_to_the_time_that_the_probe_takes(engine, monkeypatch):
    monkeypatch.setattr(engine, "_timeout_s", 1e-6)
    assert engine.measure(ActivationFault("blk.0.attn_q.weight", 0, 0, 0, item=5)).status == "ran"
