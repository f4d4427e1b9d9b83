import pytest


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Where to write the checkpoint of the zoo model `mine`, which is built in a cache of its own."""
    manifest = tmp_path / "zoo.toml"
    manifest.write_text('[models.mine]\npath = "checkpoint"\n')
    monkeypatch.setenv("FAULTSCOPE_ZOO_MANIFEST", str(manifest))
    monkeypatch.setenv("FAULTSCOPE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "checkpoint"
