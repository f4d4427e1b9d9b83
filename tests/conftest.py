import contextlib
import json
import os
import signal
import sys
from typing import NamedTuple

import hypothesis
import pytest
from click.testing import CliRunner

from faultscope.base.files import cache_dir
from faultscope.cli.main import main
from tests.support.models import build_model

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

# A shell starts background jobs with Ctrl-C ignored, which the commands that tests interrupt would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup(item):
    if sys.platform == "win32" and item.get_closest_marker("posix"):
        pytest.skip("needs POSIX")


@pytest.fixture(scope="session")
def has_links(tmp_path_factory):
    """Windows lets only some users make symbolic links, and Wine only pretends to."""
    link = tmp_path_factory.mktemp("links") / "link"
    with contextlib.suppress(OSError):
        link.symlink_to("target")
    return link.is_symlink()


@pytest.fixture(autouse=True)
def skip_without_links(has_links, monkeypatch):
    def symlink(target, link, *_, **__):
        # pytest links to each temporary folder by such a name, and can do without.
        if not os.fspath(link).endswith("current"):
            pytest.skip("needs symbolic links")

    if not has_links:
        monkeypatch.setattr(os, "symlink", symlink)


class Ran(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=lambda word: pytest.fail(f"{word} is not strict JSON"))


@pytest.fixture(scope="session")
def cli():
    """Run a command line in this process. A traceback fails the test."""

    def run(*arguments):
        result = CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)
        assert "Traceback" not in result.stderr, result.stderr
        return Ran(result.exit_code, result.stdout, result.stderr)

    return run


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests start with an empty cache, except that the zoo's models are built only once a machine."""
    zoo = cache_dir() / "zoo"
    zoo.mkdir(parents=True, exist_ok=True)
    cache = tmp_path_factory.mktemp("cache")
    # Windows lets only some users make links.
    with contextlib.suppress(OSError):
        (cache / "zoo").symlink_to(zoo, target_is_directory=True)
    os.environ["FAULTSCOPE_CACHE"] = str(cache)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A two-layer Q4_0 Llama with a tied Q8_0 head. Tests share it, so copy it before changing it."""
    return build_model(tmp_path_factory.mktemp("tiny") / "tiny.gguf")


@pytest.fixture(scope="session")
def real():
    """`real("gpt2", "Q4_K_M")` is the path of that zoo model. Mark tests that use it `real`."""
    from faultscope.zoo import build_file

    return build_file
