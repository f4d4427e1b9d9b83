"""Requests to one server, and to nothing else: no proxy is used and no redirect is followed."""

import os
import re
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import TypeVar
from urllib.parse import urlsplit

import msgspec
import requests
import urllib3

from faultscope.base.errors import InputError, SourceError, option
from faultscope.layout.sources.base import root_cause

T = TypeVar("T")

KEY_VARIABLE = "FAULTSCOPE_API_KEY"
TIMEOUT_S = 120.0
_CONNECT_TIMEOUT_S = 10.0
_MAX_ANSWER_BYTES = 16 << 20
_BUSY = (429, 503)


class ServerError(SourceError):
    """The server answered with an error, or with something else than was asked for."""

    def __init__(self, message: str, status: int, reason: str) -> None:
        super().__init__(message)
        self.status, self.reason = status, reason


class _Reason(msgspec.Struct):
    message: str


class _Failure(msgspec.Struct):
    error: str | _Reason


class Connection(AbstractContextManager["Connection"]):
    def __init__(self, url: str) -> None:
        self.url = _base_url(url)
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"{KEY_VARIABLE} holds characters that no API key has. Set it to the key alone.")
        self._session = requests.Session()
        # Otherwise requests takes a proxy from the environment, and a password from ~/.netrc.
        self._session.trust_env = False
        self._session.verify = os.environ.get("REQUESTS_CA_BUNDLE") or True
        if self._key:
            self._session.headers["Authorization"] = f"Bearer {self._key}"

    def ask(
        self,
        path: str,
        answer_type: type[T],
        body: Mapping[str, object] | None = None,
        query: Mapping[str, str] | None = None,
    ) -> T:
        """GET a path, or POST a body to it, and read the JSON that comes back."""
        status, data = self._exchange(path, body, query)
        if status != requests.codes.ok:
            raise self._refusal(path, status, self._reason(data))
        try:
            # Older servers pass on the bytes of half a character.
            return msgspec.json.decode(data.decode(errors="replace"), type=answer_type)
        except (msgspec.DecodeError, RecursionError) as error:
            message = f"{self.url} answers {path} as neither llama-server nor Ollama does: {error}."
            raise ServerError(message, status, str(error)) from None

    def _exchange(
        self, path: str, body: Mapping[str, object] | None, query: Mapping[str, str] | None
    ) -> tuple[int, bytes]:
        try:
            with self._session.request(
                "GET" if body is None else "POST",
                self.url + path,
                data=None if body is None else msgspec.json.encode(body),
                params=query,
                # llama-server drops a connection that it has kept, which would look like its death.
                headers={"Connection": "close", "Content-Type": "application/json"},
                timeout=(_CONNECT_TIMEOUT_S, TIMEOUT_S),
                allow_redirects=False,
                stream=True,
            ) as response:
                return response.status_code, response.raw.read(_MAX_ANSWER_BYTES, decode_content=True)
        except (requests.ReadTimeout, urllib3.exceptions.ReadTimeoutError):
            raise SourceError(
                f"{self.url} is busy or hangs: {path} got no answer in {TIMEOUT_S:g} s. Try again later."
            ) from None
        except (OSError, urllib3.exceptions.HTTPError) as error:
            raise SourceError(
                f"{self.url} is down or can't be reached: {self._without_key(root_cause(error))}."
            ) from None

    def _reason(self, data: bytes) -> str:
        text = data.decode(errors="replace")
        try:
            error = msgspec.json.decode(text, type=_Failure).error
            text = error if isinstance(error, str) else error.message
        except (msgspec.DecodeError, RecursionError):
            pass
        return " ".join(self._without_key(text).split())[:300].rstrip(".") or "no reason given"

    def _without_key(self, text: str) -> str:
        return text.replace(self._key, "***") if self._key else text

    def _refusal(self, path: str, status: int, reason: str) -> SourceError:
        if status in (401, 403):
            what = f"refuses the key in {KEY_VARIABLE}" if self._key else "wants an API key"
            return SourceError(f"{self.url} {what} (HTTP {status}). Set {KEY_VARIABLE} to the server's key.")
        if status in _BUSY:
            return SourceError(f"{self.url} is busy (HTTP {status}: {reason}). Try again later.")
        if 300 <= status < 400:
            return SourceError(
                f"{self.url} redirects {path} (HTTP {status}), and only the address given is asked. "
                "Give the server's own address."
            )
        return ServerError(f"{self.url} fails at {path} (HTTP {status}: {reason}).", status, reason)

    def __exit__(self, *_: object) -> None:
        self._session.close()


def _base_url(typed: str) -> str:
    """Also from `localhost:8080`, and from the addresses that clients of either API are given."""
    typed = typed.strip()
    if re.search(r"[@?]", typed):
        raise InputError(
            f"{option('server')} takes an address with no password or query. A key goes in {KEY_VARIABLE}."
        )
    try:
        parts = urlsplit(typed if "://" in typed else f"http://{typed}")
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError(typed)
    except ValueError:
        raise InputError(
            f"{option('server')} must be an address such as http://localhost:8080, not {typed!r}."
        ) from None
    path = re.sub(r"/(v1(/chat)?(/completions)?|api(/chat|/generate)?)$", "", parts.path.rstrip("/"))
    return f"{parts.scheme}://{parts.netloc}{path}"
