"""A web server on loopback that serves bytes as Hugging Face does, and misbehaves on request."""

import contextlib
import functools
import hashlib
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from tests.support.stores import COMMIT


@functools.lru_cache(8)
def _etag(data):
    return f'"{hashlib.sha256(data).hexdigest()}"'


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def do_HEAD(self):
        self._answer()

    def do_GET(self):
        body, site = self._answer(), self.server
        if body and site.drops:
            site.drops -= 1
            body, self.close_connection = body[: len(body) // 2], True
        site.bytes_sent += len(body)
        self.wfile.write(body)

    def _answer(self):
        site, path = self.server, unquote(urlsplit(self.path).path)
        site.requests.append((path, self.headers))
        asked_range, signed_range = self.headers.get("Range"), unquote(urlsplit(self.path).query)
        if site.signed and asked_range and signed_range != asked_range:
            return self._head(403, b"", {})
        # A branch is at COMMIT, unless the files say otherwise.
        if path not in site.files and path not in site.redirects:
            tail = path.rpartition(f"/resolve/{COMMIT}/")
            named = (p for p in (*site.files, *site.redirects) if p.endswith(f"/{tail[2]}"))
            path = next((p for p in named if tail[1] and p.startswith(f"{tail[0]}/resolve/")), path)
        if path in site.redirects and site.signs:
            return self._head(302, b"", {"Location": f"{site.redirects[path]}?{asked_range}"})
        if path in site.redirects:
            return self._head(302, b"", {"Location": site.redirects[path]})
        if site.limits:
            return self._head(429, b"", site.limits.pop(0))
        if site.status or path not in site.files:
            return self._head(
                site.status or 404, b"", {} if site.status else {"X-Error-Code": "EntryNotFound"}
            )
        data = site.files[path]
        headers = {"ETag": _etag(bytes(data)), "X-Repo-Commit": COMMIT}
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if not asked or not site.ranges:
            return self._head(200, data, headers)
        start = int(asked[1])
        if start >= len(data):
            return self._head(416, b"", {"Content-Range": f"bytes */{len(data)}"})
        body = data[start : int(asked[2] or len(data)) + 1][: site.longest_range]
        return self._head(
            206, body, headers | {"Content-Range": f"bytes {start}-{start + len(body) - 1}/{len(data)}"}
        )

    def _head(self, status, body, headers):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)} | self.server.headers).items():
            if value is None:
                self.close_connection = True
            else:
                self.send_header(key, str(value))
        self.end_headers()
        return body


class Site(ThreadingHTTPServer):
    """Set its attributes to choose what it does. A header set to None is left out."""

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.files, self.redirects, self.headers = {}, {}, {}
        self.ranges, self.longest_range, self.status, self.drops = True, None, None, 0
        self.signs = self.signed = False
        """Whether its redirects are signed for the range that was asked for, and whether it wants that."""
        self.limits = []
        """The headers of the 429s with which the next requests are answered."""
        self.requests, self.bytes_sent = [], 0
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def tokens_seen(self):
        return {headers.get("Authorization") for _, headers in self.requests}
