"""Byte ranges of one URL, from servers that redirect, ignore ranges or drop connections."""

import contextlib
import re
import time
from urllib.parse import urlsplit

import requests
import urllib3
from huggingface_hub import constants, get_token

from faultscope.errors import SourceError
from faultscope.progress import log
from faultscope.sources.base import ChangedError, NotFoundError, UnreachableError, root_cause
from faultscope.sources.hub import SIGN_IN

ATTEMPTS = 3
TIMEOUT_S = 15.0
MAX_WAITS = 5
# The hub counts requests over five minutes.
MAX_WAIT_S = 300
MIN_BYTES_PER_S = 10_000
# A server without ranges sends every file from its start, so reading further would be a download.
MAX_SKIPPED_BYTES = 256 << 20

_PAUSE_S = 0.25
_PIECE_BYTES = 1 << 16
_CONTENT_RANGE = re.compile(r"bytes (?:(\d{1,18})-\d{1,18}|\*)/(\d{1,18})")


def on_hub(url: str) -> bool:
    """Whether a URL has the scheme, host and port of the hub that the user's token belongs to."""
    return url.lower().startswith("{0.scheme}://{0.netloc}/".format(urlsplit(constants.ENDPOINT.lower())))


class _RateLimitError(Exception):
    def __init__(self, status: int, wait_s: float) -> None:
        self.status, self.wait_s = status, wait_s


def _asked_wait_s(response: requests.Response) -> float | None:
    with contextlib.suppress(KeyError, ValueError, OverflowError, urllib3.exceptions.InvalidHeader):
        return urllib3.Retry().parse_retry_after(response.headers["Retry-After"])
    # The hub gives the seconds until its count starts again.
    reset = re.search(r";\s*t=(\d{1,9})", response.headers.get("RateLimit", ""))
    return int(reset[1]) if reset and response.status_code == 429 else None


def _claimed_sha256(response: requests.Response) -> str | None:
    """The hub gives the digest with its redirect. The ETag behind that is another hash."""
    for header in ("X-Linked-Etag", "ETag"):
        for answer in (*response.history, response):
            if match := re.fullmatch(r'"?([0-9a-f]{64})"?', answer.headers.get(header, "")):
                return match[1]
    return None


class RangeReader:
    def __init__(self, session: requests.Session, url: str, name: str) -> None:
        self.n_bytes: int | None = None
        """Known after the first read."""
        self.claimed_sha256: str | None = None
        """An ETag that looks like a SHA-256, as the hub's are. It may be any other hash."""
        self._session, self._url, self._name = session, url, name
        self._version: object = None

    def read(self, start: int, end: int) -> bytes:
        """Fewer bytes come back only at the end of the file."""
        data = bytearray()
        failures = waits = 0
        deadline = time.monotonic() + ATTEMPTS * TIMEOUT_S + min(end, MAX_SKIPPED_BYTES) / MIN_BYTES_PER_S
        while self.n_bytes is None or start + len(data) < min(end, self.n_bytes):
            n_bytes_before = len(data)
            try:
                self._request(start + len(data), end, data, deadline)
            except _RateLimitError as limit:
                waits += 1
                self._wait(limit, waits)
                deadline += limit.wait_s
            except (OSError, urllib3.exceptions.HTTPError, ValueError) as error:
                # Only failures in a row count. The deadline ends a read that merely crawls.
                failures = 0 if len(data) > n_bytes_before else failures + 1
                if failures == ATTEMPTS:
                    reason = f"the connection failed {ATTEMPTS} times ({root_cause(error)})"
                    raise UnreachableError(f"Can't read {self._name}: {reason}. Try again.") from None
                time.sleep(_PAUSE_S * failures)
            else:
                failures = waits = 0
        return bytes(data)

    def _wait(self, limit: _RateLimitError, waits: int) -> None:
        asked = f"The server of {self._name} limits requests (HTTP {limit.status})"
        if limit.wait_s > MAX_WAIT_S or waits > MAX_WAITS:
            raise UnreachableError(f"{asked}. Try again in {limit.wait_s:,.0f} s.") from None
        log.info("%s: waiting %.0f s", asked, limit.wait_s)
        time.sleep(limit.wait_s)

    def _request(self, start: int, end: int, into: bytearray, deadline: float) -> None:
        headers = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        # requests drops this header at a redirect to any other scheme, host or port.
        if on_hub(self._url) and (token := get_token()):
            headers["Authorization"] = f"Bearer {token}"
        try:
            response = self._session.get(self._url, headers=headers, stream=True, timeout=TIMEOUT_S)
        except requests.TooManyRedirects:
            raise SourceError(f"{self._name} redirects in a loop. Check the address.") from None
        except requests.exceptions.InvalidHeader:
            raise SourceError(
                "The Hugging Face token has characters that no token has. Set it again."
            ) from None
        except ValueError:
            raise SourceError(f"{self._name} is, or redirects to, no valid http(s) address.") from None
        with response:
            self._check_status(response)
            position, n_bytes = self._extent(response, start)
            # Later requests skip the redirects.
            self._url = response.url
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
            advice = SIGN_IN if on_hub(self._url) else "It needs a login, or the link has expired."
            raise SourceError(f"Access to {self._name} was refused (HTTP {status}). {advice}")
        if status in (404, 410):
            raise NotFoundError(f"{self._name} was not found (HTTP {status}). Check its name.")
        if status == 429 or status >= 500:
            wait_s = _asked_wait_s(response)
            raise ConnectionError(f"HTTP {status}") if wait_s is None else _RateLimitError(status, wait_s)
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
        version = n_bytes, response.headers.get("ETag"), response.headers.get("Last-Modified")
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
