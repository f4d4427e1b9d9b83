"""Templates render as in llama.cpp.

`jinja_idioms.json` holds what the pinned llama.cpp's `common_chat_templates_apply` wrote for each idiom after
`TURNS`, or null where it failed.
"""

import json
from pathlib import Path

import pytest

from faultscope.layout.container.chat_template import QUESTION, render

pytestmark = pytest.mark.fast

TURNS = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}@"
IDIOMS = json.loads(Path(__file__).with_name("jinja_idioms.json").read_text("utf-8"))
OPENING = "{% if add_generation_prompt %}<assistant>{{ '<think></think>' if not enable_thinking }}{% endif %}"


@pytest.mark.parametrize(("idiom", "written"), IDIOMS.items())
def test_an_idiom_gives_what_llama_cpp_gave(idiom, written):
    rendered = render(TURNS + idiom, {"bos_token": "<s>", "eos_token": "</s>"})
    expected = None if written is None else f"<user>{QUESTION}@{written}"
    assert (rendered.asked, rendered.error is None) == (expected, written is not None)


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        (TURNS + OPENING, f"<user>{QUESTION}@<assistant>"),
        ("{{ enable_thinking }}" + TURNS, f"False<user>{QUESTION}@"),
    ],
)
def test_thinking_is_enabled_for_a_template_that_supports_it(template, prompt):
    assert render(template, {}).asked == prompt


def test_text_between_tags_is_trimmed():
    template = "  {% if true %}\r\n a {{- ' b ' -}} \n{# c #}\n  {% endif %}\n{{ 'd' }}\n" + TURNS + "\n"
    assert render(template, {}).asked == f" a b d\n<user>{QUESTION}@"


def test_an_idiom_that_only_a_system_message_reaches_is_found():
    template = "{{ messages[0].content | e if messages[0].role == 'system' }}" + TURNS
    assert "filter 'e'" in render(template, {}).error
