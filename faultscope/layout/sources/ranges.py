"""Byte ranges of one URL, from servers that redirect, ignore ranges or drop connections."""

import contextlib
import re
import time
from urllib.parse import urlsplit

import requests
import urllib3
from huggingface_hub import constants, get_token

from faultscope.base.errors import SourceError
from faultscope.base.progress import log
from faultscope.layout.sources.base import ChangedError, NotFoundError, UnreachableError, root_cause
from faultscope.layout.sources.hub import SIGN_IN

ATTEMPTS = 3
TIMEOUT_S = 15.0
MAX_WAITS = 5
# The hub counts requests over five minutes.
MAX_WAIT_S = 300
MIN_BYTES_PER_S = 10_000
# A server without ranges sends every file from its start, so reading further would be a download.
MAX_SKIPPED_BYTES = 256 << 20

_PAUSE_S = 0.1
_PIECE_BYTES = 1 << 16
_BUSY = (429, *range(500, 600))
_REVISION = re.compile(r"^(\w+://[^?#]*?/[^/]+/[^/]+/resolve)/(?:refs/\w+/)?[^/]+/")
_CONTENT_RANGE = re.compile(r"bytes (?:(\d{1,18})-\d{1,18}|\*)/(\d{1,18})")


def on_hub(url: str) -> bool:
    """Whether a URL has the scheme, host and port of the hub that the user's token belongs to."""
    return url.lower().startswith("{0.scheme}://{0.netloc}/".format(urlsplit(constants.ENDPOINT.lower())))


def _asked_wait_s(response: urllib3.BaseHTTPResponse) -> float | None:
    with contextlib.suppress(KeyError, ValueError, OverflowError, urllib3.exceptions.InvalidHeader):
        return urllib3.Retry().parse_retry_after(response.headers["Retry-After"])
    # The hub gives the seconds until its count starts again.
    reset = re.search(r";\s*t=(\d{1,9})", response.headers.get("RateLimit", ""))
    return int(reset[1]) if reset and response.status == 429 else None


class _Retry(urllib3.Retry):
    def get_retry_after(self, response: urllib3.BaseHTTPResponse) -> float | None:
        wait_s = _asked_wait_s(response)
        if wait_s and wait_s > MAX_WAIT_S:
            raise _BusyError(response)
        if wait_s:
            log.info("The server limits requests (HTTP %d): waiting %.0f s", response.status, wait_s)
        return wait_s


class _BusyError(Exception):
    def __init__(self, response: urllib3.BaseHTTPResponse) -> None:
        wait_s = _asked_wait_s(response)
        super().__init__(f"HTTP {response.status}. Try again {f'in {wait_s:,.0f} s' if wait_s else 'later'}.")


def retrying_session() -> requests.Session:
    """One that asks again when a connection fails or the server is busy."""
    retry = _Retry(
        total=None,
        connect=ATTEMPTS - 1,
        read=ATTEMPTS - 1,
        other=ATTEMPTS - 1,
        status=MAX_WAITS,
        status_forcelist=_BUSY,
        backoff_factor=_PAUSE_S,
        raise_on_status=False,
    )
    session = requests.Session()
    for scheme in ("http://", "https://"):
        session.mount(scheme, requests.adapters.HTTPAdapter(max_retries=retry))
    return session


def _header(response: requests.Response, name: str) -> str:
    """A header's first value along the redirects, where the hub says what it knows of a file."""
    return next(filter(None, (answer.headers.get(name) for answer in (*response.history, response))), "")


def _claimed_sha256(response: requests.Response) -> str | None:
    """The ETag behind the hub's redirect is another hash than the one that comes with it."""
    etag = _header(response, "X-Linked-Etag") or response.headers.get("ETag", "")
    match = re.fullmatch(r'"?([0-9a-f]{64})"?', etag)
    return match[1] if match else None


class RangeReader:
    def __init__(self, session: requests.Session, url: str, name: str) -> None:
        self.n_bytes: int | None = None
        """Known after the first read."""
        self.claimed_sha256: str | None = None
        """An ETag that looks like a SHA-256, as the hub's are. It may be any other hash."""
        self.url = url
        """On the hub, it names the commit from the first read on."""
        self._session, self._name = session, name
        self._version: object = None

    def read(self, start: int, end: int) -> bytes:
        """Fetch a range, resuming an answer that breaks off. Fewer bytes come back only at the file's end."""
        data, failures = bytearray(), 0
        deadline = time.monotonic() + ATTEMPTS * TIMEOUT_S + min(end, MAX_SKIPPED_BYTES) / MIN_BYTES_PER_S
        while self.n_bytes is None or start + len(data) < min(end, self.n_bytes):
            n_bytes_before = len(data)
            with self._request(start + len(data), end) as response:
                retried = [answer for answer in (*response.history, response) if answer.raw.retries.history]
                deadline += sum(answer.elapsed.total_seconds() for answer in retried)
                try:
                    self._receive(response, start + len(data), end, data, deadline)
                except (OSError, urllib3.exceptions.HTTPError) as error:
                    # Only failures in a row count. The deadline ends a read that merely crawls.
                    failures = 0 if len(data) > n_bytes_before else failures + 1
                    if failures == ATTEMPTS:
                        raise self._unreachable(error) from None
        return bytes(data)

    def _request(self, start: int, end: int) -> requests.Response:
        """Ask for a range.

        Redirects are followed anew, since one may be signed for one range or a short time.
        """
        headers = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        # requests drops this header at a redirect to any other scheme, host or port.
        if on_hub(self.url) and (token := get_token()):
            if not (token.isascii() and token.isprintable()):
                raise SourceError("The Hugging Face token has characters that no token has. Set it again.")
            headers["Authorization"] = f"Bearer {token}"
        try:
            response = self._session.get(self.url, headers=headers, stream=True, timeout=TIMEOUT_S)
            if response.status_code in _BUSY:
                with response:
                    raise _BusyError(response.raw)
        except _BusyError as error:
            raise UnreachableError(f"The server of {self._name} is busy or failing: {error}") from None
        except requests.TooManyRedirects:
            raise SourceError(f"{self._name} redirects in a loop. Check the address.") from None
        except ValueError as error:
            if isinstance(error.__context__, urllib3.exceptions.ProxySchemeUnknown):
                raise SourceError(
                    "The proxy that HTTPS_PROXY, HTTP_PROXY or ALL_PROXY names can't be used. "
                    "Give it as http://HOST:PORT."
                ) from None
            raise SourceError(f"{self._name} is, or redirects to, no valid http(s) address.") from None
        except (OSError, urllib3.exceptions.HTTPError) as error:
            raise self._unreachable(error) from None
        if on_hub(self.url) and re.fullmatch("[0-9a-f]{40}", commit := _header(response, "X-Repo-Commit")):
            self.url = _REVISION.sub(rf"\1/{commit}/", self.url)
        return response

    def _unreachable(self, error: Exception) -> UnreachableError:
        reason = f"the connection failed {ATTEMPTS} times ({root_cause(error)})"
        return UnreachableError(f"Can't read {self._name}: {reason}. Try again.")

    def _receive(
        self, response: requests.Response, start: int, end: int, into: bytearray, deadline: float
    ) -> None:
        self._check_status(response)
        position, n_bytes = self._extent(response, start)
        end = end if n_bytes is None else min(end, n_bytes)
        while position < end and (piece := response.raw.read1(min(_PIECE_BYTES, end - position))):
            into += piece[max(start - position, 0) :]
            position += len(piece)
            if time.monotonic() > deadline:
                raise UnreachableError(f"{self._name} arrives too slowly to be read. Try again later.")
        if n_bytes is None and position == end:
            raise SourceError(f"The server of {self._name} doesn't give its size. Download the file.")
        if n_bytes is None:
            self.n_bytes = position
        elif position <= start < end:
            raise ConnectionError("the answer held none of the bytes asked for")

    def _check_status(self, response: requests.Response) -> None:
        status = response.status_code
        if status in (401, 403):
            advice = SIGN_IN if on_hub(response.url) else "It needs a login, or the link has expired."
            raise SourceError(f"Access to {self._name} was refused (HTTP {status}). {advice}")
        if status in (404, 410):
            raise NotFoundError(f"{self._name} was not found (HTTP {status}). Check its name.")
        # 416 is how an empty file answers.
        if status not in (200, 206, 416):
            raise SourceError(f"The server of {self._name} answered HTTP {status}. Check the address.")
        if response.headers.get("Content-Encoding", "identity").lower() != "identity":
            raise SourceError(f"The server of {self._name} sends it only compressed. Download the file.")

    def _extent(self, response: requests.Response, start: int) -> tuple[int, int | None]:
        """Where the body starts, and the size of the whole file if the server gives it."""
        match = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
        if response.status_code == 200:
            first, n_bytes = 0, response.raw.length_remaining
        elif response.status_code == 416 and start == 0:
            first, n_bytes = 0, 0
        elif match and int(match[1] or 0) <= start:
            first, n_bytes = int(match[1] or 0), int(match[2])
        else:
            raise SourceError(f"The server of {self._name} sent other bytes than those asked for.")
        # Each of the hub's redirects may lead to another store, with an ETag and a time of its own.
        stamps = response.headers.get("ETag"), response.headers.get("Last-Modified")
        version = n_bytes, _header(response, "X-Linked-Etag") or stamps
        if self.n_bytes is not None and version != self._version:
            raise ChangedError(f"{self._name} changed on its server while it was being read. Try again.")
        self.n_bytes, self._version = n_bytes, version
        self.claimed_sha256 = self.claimed_sha256 or _claimed_sha256(response)
        if start - first > MAX_SKIPPED_BYTES:
            raise SourceError(
                f"The server of {self._name} doesn't support range requests, so byte {start:,} is out of "
                "reach. Download the file."
            )
        return first, n_bytes
