"""Reading llama.cpp's log. tests/integrity/test_loading.py holds the same facts against real refusals."""

import pytest

from faultscope.layout.container import open_model
from faultscope.llamacpp.loader import Loader
from faultscope.llamacpp.log import Complaint, needs_target_context, read_complaint

pytestmark = pytest.mark.fast


def test_the_log_of_a_load_names_the_files_tensors_and_settings(tiny):
    model = open_model(tiny)
    with Loader() as loader:
        log = loader.ask(model).log
    key = "llama.attention.head_count_kv"
    assert log.wanted_tensors >= model.by_name.keys()
    assert log.settled_values("llama")[key] == str(model.get(key))


def test_only_the_first_complaint_counts_and_without_its_functions():
    logged = "llama_model_load: error loading model: missing tensor 'a.b'; llama_model_load_from_file: failed"
    assert read_complaint(logged) == Complaint(reason="missing tensor 'a.b'", missing_tensor="a.b")


def test_a_draft_model_that_needs_its_targets_context_is_told_from_one_that_cannot_run():
    failed = "llama_init_from_model: failed to initialize the context: "
    assert needs_target_context(f"{failed}eagle3 requires ctx_other to be set")
    assert not needs_target_context(f"{failed}failed to allocate compute pp buffers")
