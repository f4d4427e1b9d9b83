import email.utils
import itertools
import time
import tracemalloc
from types import SimpleNamespace

import msgspec
import pytest

from faultscope.base.errors import SourceError
from faultscope.layout.inspect import inspect, locate
from faultscope.layout.sources import open_source, ranges, remote
from tests.support.ggufs import Raw, gguf_bytes
from tests.support.models import build_model
from tests.support.server import Site

HEADER_BYTES, DATA_BYTES = 5_000_000, 24 << 20


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A header as long as a large vocabulary's, before much more data."""
    tokens = [f"{index:092}" for index in range(HEADER_BYTES // 100)]
    tensor = Raw("token_embd.weight", (1024, DATA_BYTES // 4096), 0, bytes(range(256)) * (DATA_BYTES // 256))
    path = tmp_path_factory.mktemp("large") / "large.gguf"
    path.write_bytes(gguf_bytes({"general.architecture": "llama", "tokenizer.ggml.tokens": tokens}, [tensor]))
    return path


@pytest.fixture
def url(site, large):
    site.files["/m.gguf"] = large.read_bytes()
    return f"{site.url}/m.gguf"


def nameless(summary):
    return msgspec.structs.replace(summary, name="", files=[])


def test_a_remote_header_costs_few_requests_and_at_most_twice_its_bytes(site, url, large):
    assert nameless(inspect(url)) == nameless(inspect(large))
    assert len(site.requests) <= 6
    assert site.bytes_sent < 2 * HEADER_BYTES


def test_layouts_are_compared_without_a_download(cli, site, url, large):
    assert cli("diff", url, large, "--layout-only").status == 0
    assert site.bytes_sent < 2 * HEADER_BYTES


def test_a_far_bit_is_read_without_what_lies_before_it(site, url, large):
    bit = 8 * (large.stat().st_size - 1000)
    assert locate(url, bit) == locate(large, bit)
    assert site.bytes_sent < 2 * HEADER_BYTES


@pytest.mark.parametrize("quirk", [{"ranges": False}, {"longest_range": 300_000}, {"drops": 9}])
def test_a_quirky_server_gives_the_same_answer(site, url, large, quirk):
    vars(site).update(quirk)
    assert nameless(inspect(url)) == nameless(inspect(large))


def test_a_redirect_that_is_signed_for_one_range_is_not_used_for_another(hub, site, url, large):
    hub.redirects = {"/owner/repo/resolve/main/m.gguf": url}
    hub.signs = site.signed = True
    assert nameless(inspect("hf:owner/repo/m.gguf")) == nameless(inspect(large))
    assert len(site.requests) == len(hub.requests) > 1


def test_a_server_that_is_not_there_is_told_without_the_secrets_of_the_url(cli):
    with Site() as gone:
        address = f"{gone.url}/m.gguf?signature=secret"
    ran = cli("inspect", address)
    assert ran.status == 2
    assert "connection failed" in ran.err
    assert "secret" not in ran.err


def test_memory_stays_bounded_however_much_is_read(url, large, monkeypatch):
    monkeypatch.setattr(remote, "MAX_KEPT_BYTES", 1 << 20)
    source, data, step = open_source(url, header_only=True), large.read_bytes(), 500_000
    tracemalloc.start()
    same = all(source.read(at, step) == data[at : at + step] for at in range(0, len(data), step))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert same
    assert peak < 8 << 20


def test_any_shard_names_its_set_and_a_gap_is_a_problem(site, tmp_path):
    first = build_model(tmp_path / "my set.gguf", shard_tensors=8)
    site.files = {f"/d/{path.name}": path.read_bytes() for path in tmp_path.iterdir()}
    second = f"{site.url}/d/my%20set-00002-of-00003.gguf?download=true"
    assert nameless(inspect(second)) == nameless(inspect(first))
    del site.files["/d/my set-00003-of-00003.gguf"]
    assert [problem.kind for problem in inspect(second).problems] == ["missing_shard"]


@pytest.mark.parametrize(
    ("quirk", "words"),
    [
        ({"status": 401}, "refused (HTTP 401)"),
        ({"status": 403}, "refused (HTTP 403)"),
        ({"status": 404}, "not found"),
        ({"status": 418}, "HTTP 418"),
        ({"status": 503}, "HTTP 503"),
        ({"drops": 99}, "connection failed"),
        ({"redirects": {"/m.gguf": "/m.gguf"}}, "loop"),
        ({"redirects": {"/m.gguf": "file:///m.gguf"}}, "no valid"),
        ({"headers": {"Content-Encoding": "gzip"}}, "compressed"),
        ({"headers": {"Content-Range": "bytes 7-9/10"}}, "other bytes"),
        ({"ranges": False, "headers": {"Content-Length": None}}, "its size"),
        ({"files": {"/m.gguf": b""}}, "empty"),
        (
            {
                "files": {"/m.gguf": b"<!DOCTYPE html><html>"},
                "ranges": False,
                "headers": {"Content-Length": None},
            },
            "web page",
        ),
    ],
)
def test_a_failing_server_gets_a_message_without_the_secrets_of_the_url(cli, site, url, quirk, words):
    vars(site).update(quirk)
    ran = cli("inspect", url.replace("//", "//me:secret@") + "?signature=secret")
    assert ran.status == 2
    assert words in ran.err
    assert url in ran.err
    assert "secret" not in ran.err


@pytest.mark.parametrize(
    "address", ["http://", "http://[/m.gguf", "https:///m.gguf", "http://127.0.0.1:port/m"]
)
def test_a_malformed_url_is_refused(address):
    with pytest.raises(SourceError, match="no valid"):
        inspect(address)


def test_a_server_that_trickles_is_given_up_on(url, monkeypatch):
    monkeypatch.setattr(ranges, "time", SimpleNamespace(monotonic=itertools.count(step=3600).__next__))
    with pytest.raises(SourceError, match="too slowly"):
        inspect(url)


def test_a_file_that_changes_between_reads_is_refused(site, url):
    source = open_source(url, header_only=True)
    site.files["/m.gguf"] = site.files["/m.gguf"][::-1]
    with pytest.raises(SourceError, match="changed"):
        source.read(1 << 20, 8)


def test_a_new_time_of_modification_is_a_change_too(site, url):
    site.headers = {"ETag": '"same"', "Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}
    source = open_source(url, header_only=True)
    site.headers["Last-Modified"] = "Tue, 02 Jan 2024 00:00:00 GMT"
    with pytest.raises(SourceError, match="changed"):
        source.read(1 << 20, 8)


@pytest.fixture
def slept(monkeypatch):
    pauses = []
    monkeypatch.setattr("urllib3.util.retry.time", SimpleNamespace(time=time.time, sleep=pauses.append))
    return pauses


def test_a_rate_limit_is_waited_out(site, url, slept):
    date = email.utils.formatdate(time.time() + 100, usegmt=True)
    site.limits = [
        {"Retry-After": 7},
        {"Retry-After": date},
        {"RateLimit": '"api";r=0;t=55'},
        {"Retry-After": 1},
    ]
    assert open_source(url, header_only=True).read(0, 4) == b"GGUF"
    assert slept == [7, pytest.approx(100, abs=30), 55, 1]


@pytest.mark.parametrize(("wait_s", "n_waits"), [(3600, 0), (1, ranges.MAX_WAITS)])
def test_a_long_or_endless_rate_limit_is_told(site, url, slept, wait_s, n_waits):
    site.limits = [{"Retry-After": wait_s}] * 99
    with pytest.raises(SourceError, match=f"Try again in {wait_s:,} s"):
        inspect(url)
    assert len(slept) == n_waits


def test_a_server_without_ranges_is_not_made_to_send_everything(site, url, monkeypatch):
    site.ranges = False
    monkeypatch.setattr(ranges, "MAX_SKIPPED_BYTES", 1 << 20)
    with pytest.raises(SourceError, match="range requests"):
        open_source(url, header_only=True).read(DATA_BYTES, 8)


def test_a_job_that_needs_the_whole_file_refuses_a_url_unasked(cli, site, url):
    ran = cli("bench", url)
    assert (ran.status, site.requests) == (2, [])
    assert "Download it" in ran.err
