"""This machine's proxies, authorities and logins, for the HTTP library that the hub's client uses too."""

import contextlib
import ipaddress
import netrc
import os
import ssl
import urllib.request

import httpx2

from faultscope.base.errors import SourceError
from faultscope.layout.sources.base import root_cause


def authorities_for(url: str) -> ssl.SSLContext:
    """Who may vouch for a server. Plain HTTP needs nobody, so no bundle is read for it."""
    if not url.lower().startswith("https:"):
        return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    bundle = os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE")
    try:
        if not bundle:
            return httpx2.create_ssl_context()
        if os.path.isdir(bundle):  # noqa: PTH112 (Path.is_dir raises without permission)
            return ssl.create_default_context(capath=bundle)
        return ssl.create_default_context(cafile=bundle)
    except OSError as error:
        raise SourceError(
            f"Can't read the certificates in {bundle or '$SSL_CERT_FILE'}: {root_cause(error)}. "
            "Set REQUESTS_CA_BUNDLE to a file that holds them."
        ) from None


class EnvironmentTransport(httpx2.BaseTransport):
    """Gives each request, and so each step of a redirect, the proxy and the login that are set for its host.

    The library's own sets up every proxy at once, and so fails at a SOCKS proxy that no request needs.
    """

    def __init__(self) -> None:
        self._routes: dict[tuple[str, str | None], httpx2.HTTPTransport] = {}

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        if "Authorization" not in request.headers:
            with contextlib.suppress(OSError, UnicodeError, netrc.NetrcParseError):
                request = next(httpx2.NetRCAuth(_netrc_path()).auth_flow(request))
        route = request.url.scheme, _proxy_for(request.url)
        if route not in self._routes:
            self._routes[route] = _transport(str(request.url), route[1])
        return self._routes[route].handle_request(request)

    def close(self) -> None:
        for transport in self._routes.values():
            transport.close()


def _netrc_path() -> str:
    """Naming the file spares it the standard library's test of its permissions, which curl doesn't make."""
    usual, on_windows = (os.path.expanduser(f"~/{name}") for name in (".netrc", "_netrc"))  # noqa: PTH111
    return os.environ.get("NETRC") or (usual if os.path.lexists(usual) else on_windows)


def _proxy_for(url: httpx2.URL) -> str | None:
    proxies = urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or urllib.request.proxy_bypass(url.netloc.decode()):
        return None
    # The standard library knows no networks, such as 10.0.0.0/8, in NO_PROXY.
    for exempt in proxies.get("no", "").split(","):
        with contextlib.suppress(ValueError):
            if ipaddress.ip_address(url.host) in ipaddress.ip_network(exempt.strip(), strict=False):
                return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _transport(url: str, proxy: str | None) -> httpx2.HTTPTransport:
    if proxy is None:
        return httpx2.HTTPTransport(verify=authorities_for(url))
    is_secure = proxy.lower().startswith("https:")
    try:
        by_way_of = httpx2.Proxy(proxy, ssl_context=authorities_for(proxy) if is_secure else None)
        return httpx2.HTTPTransport(verify=authorities_for(url), proxy=by_way_of)
    except (ImportError, ValueError, httpx2.InvalidURL):
        raise SourceError(
            "The proxy that HTTPS_PROXY, HTTP_PROXY or ALL_PROXY names can't be used. Give it as "
            "http://HOST:PORT, or as socks5://HOST:PORT after `pip install socksio`."
        ) from None
