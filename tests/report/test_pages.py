"""What keeps a page safe to pass on: no folders, and no markup from a file."""

from xml.etree import ElementTree

import msgspec
import pytest

from faultscope.base.paths import by_file_name, without_folders
from faultscope.report.html import svg

pytestmark = pytest.mark.fast


class Result(msgspec.Struct, frozen=True):
    model: str
    source: str | None = None
    notes: tuple[str, ...] = ()


@pytest.mark.parametrize("folder", ["/home/user/my models/", "~/models/", "C:\\Users\\user\\My Models\\"])
def test_a_folder_is_cut_wherever_it_is_named(folder):
    path = f"{folder}m.gguf"
    result = Result(path, notes=(f"Can't read {path!r}: 3/4 of it is gone.",))
    assert without_folders(result, [path]) == Result(
        "m.gguf", notes=("Can't read 'm.gguf': 3/4 of it is gone.",)
    )


def test_an_unknown_folder_with_spaces_is_cut_only_on_request():
    error = "Can't read /srv/my models/old ones/m.gguf."
    assert without_folders(error, [], any_spaces=True) == "Can't read m.gguf."
    assert without_folders("/no_think is 3/4 of it", []) == "/no_think is 3/4 of it"


def test_what_is_no_absolute_path_is_kept():
    result = Result("hf:owner/repo/m.gguf", "https://example.com/a/m.gguf", ("tokens/s", "</s>"))
    assert without_folders(result, [result.model, result.source]) == result


@pytest.mark.parametrize("path", ["m.gguf", "../user/m.gguf", "/in here/m.gguf", "C:\\models\\m.gguf"])
def test_a_field_keeps_only_its_files_name(path):
    assert by_file_name(Result(path), "model", "source") == Result("m.gguf")


def test_a_figures_label_is_text_and_no_markup_or_formula():
    label = "<script>$x^2$ & y</script>"
    root = ElementTree.fromstring(svg(lambda figure: figure.text(0, 0, label)))
    assert label in list(root.itertext())
    assert not any(element.tag.endswith("script") for element in root.iter())
