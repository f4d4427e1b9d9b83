import pytest

from faultscope.layout.sources import ranges
from tests.support.server import Site


@pytest.fixture(autouse=True)
def no_pauses_or_proxies(monkeypatch):
    monkeypatch.setattr(ranges, "_PAUSE_S", 0)
    monkeypatch.delenv("LLAMA_CACHE", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def site():
    with Site() as server:
        yield server


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A server that Hugging Face's client takes for the hub, with an empty cache and a made-up token."""
    from huggingface_hub import constants

    with Site() as server:
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("HF_TOKEN", "hf_made_up")
        yield server
