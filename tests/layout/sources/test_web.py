"""Proxies, logins and authorities come from the environment. Every server here is on loopback."""

import base64
import os
import shutil
import ssl
import subprocess

import pytest

from faultscope.base.errors import SourceError
from faultscope.layout.sources import open_source
from faultscope.verification.server.connection import Connection
from tests.support.server import Site

DATA = bytes(range(256)) * 4096


@pytest.fixture(autouse=True)
def bare_environment(monkeypatch, tmp_path, no_pauses_or_proxies):
    for name in list(os.environ):
        if name.lower().endswith(("_proxy", "_ca_bundle")) or name.startswith("SSL_CERT_"):
            monkeypatch.delenv(name)
    # With no such variable at all, Windows and macOS would give the system's proxy.
    monkeypatch.setenv("no_proxy", "localhost")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))


def start_of(url):
    return open_source(url, header_only=True).read(0, 4)


@pytest.fixture
def url(site):
    site.files["/m.gguf"] = DATA
    return f"{site.url}/m.gguf"


@pytest.mark.parametrize(
    ("exempt", "is_proxied"), [("localhost", True), ("127.0.0.1", False), ("localhost, 127.0.0.0/8", False)]
)
def test_a_proxy_is_used_unless_the_host_is_exempt(monkeypatch, site, url, exempt, is_proxied):
    with Site() as proxy:
        proxy.files = site.files
        monkeypatch.setenv("http_proxy", proxy.url.removeprefix("http://"))
        monkeypatch.setenv("no_proxy", exempt)
        # Desktops set this beside the other, and no request needs it.
        monkeypatch.setenv("all_proxy", "socks://127.0.0.1:1")
        assert start_of(url) == DATA[:4]
    assert (bool(proxy.requests), bool(site.requests)) == (is_proxied, not is_proxied)


def test_a_proxy_that_cannot_be_used_is_told_without_its_password(monkeypatch, site, url):
    monkeypatch.setenv("http_proxy", site.url.replace("http://", "gopher://me:secret@"))
    with pytest.raises(SourceError, match="proxy") as refusal:
        start_of(url)
    assert "secret" not in str(refusal.value) and not site.requests


def test_a_login_goes_only_to_its_own_host(tmp_path, site, url):
    (tmp_path / "netrc").write_text("machine localhost login me password secret\n")
    with Site() as front:
        front.redirects["/m.gguf"] = url
        assert start_of(f"http://localhost:{front.server_port}/m.gguf") == DATA[:4]
    assert front.tokens_seen() == {f"Basic {base64.b64encode(b'me:secret').decode()}"}
    assert site.tokens_seen() == {None}


def test_a_token_that_no_header_can_hold_is_not_shown(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_s\N{LATIN SMALL LETTER E WITH ACUTE}cret")
    with pytest.raises(SourceError, match="characters that no token has"):
        start_of("hf:owner/repo/m.gguf")
    assert not hub.requests


def test_ranges_share_one_connection(site, url, monkeypatch):
    accept, accepted = site.get_request, []
    monkeypatch.setattr(site, "get_request", lambda: accepted.append(None) or accept())
    assert open_source(url, header_only=True).read(0, len(DATA)) == DATA
    assert len(site.requests) > len(accepted) == 1


def test_a_servers_answer_is_read_only_up_to_a_limit(site, monkeypatch):
    site.files["/props"] = b"[" + b"0," * 100_000 + b"0]"
    with Connection(site.url) as connection:
        assert len(connection.ask("/props", list[int])) == 100_001
        monkeypatch.setattr("faultscope.verification.server.connection._MAX_ANSWER_BYTES", 1000)
        with pytest.raises(SourceError, match="truncated"):
            connection.ask("/props", list[int])


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_a_private_authority_is_trusted_only_when_it_is_named(monkeypatch, tmp_path, site, url):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "req -x509 -nodes -newkey rsa:2048 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *request.split(), "-keyout", key, "-out", certificate], check=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with Site(context) as secure:
        secure.files = {"/m.gguf": DATA, "/props": b"7"}

        def ask():
            with Connection(secure.url) as connection:
                return connection.ask("/props", int)

        for call, answer in ((ask, 7), (lambda: start_of(f"{secure.url}/m.gguf"), DATA[:4])):
            monkeypatch.delenv("REQUESTS_CA_BUNDLE", raising=False)
            with pytest.raises(SourceError, match="certificate verify failed"):
                call()
            monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate))
            assert call() == answer
            monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "gone.pem"))
            with pytest.raises(SourceError, match=r"gone\.pem"):
                call()
    assert start_of(url) == DATA[:4]
