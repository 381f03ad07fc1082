"""Requests to a forge: one at a time, page by page, and within its rate limits."""

import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import httpx

from patcher.errors import KpatchError
from patcher.forge.remotes import Token

_TRIES = 5
_LONGEST_WAIT = 3700
"""GitHub's limits are counted by the hour."""
_CHECK_TOKEN = "; check the token and its permissions"
_HINTS = {401: _CHECK_TOKEN, 403: _CHECK_TOKEN, 404: f"{_CHECK_TOKEN}, and --api-url"}


class Refused(KpatchError):
    """The forge answered, with an error."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Api:
    def __init__(self, url: str, token: Token, tell: Callable[[str], None], write_gap: float = 0) -> None:
        headers = {"Authorization": f"Bearer {token.secret}", "Accept": "application/json", "User-Agent": "kpatch"}
        # httpx drops the token from a redirect that leaves the host.
        self._client = httpx.Client(base_url=url, headers=headers, timeout=60, follow_redirects=True)
        self.url = url
        self._token, self._tell, self._write_gap = token, tell, write_gap

    def get(self, path: str) -> Any:
        return self._content(self._request("GET", path))

    def pages(self, path: str, query: Mapping[str, str | int]) -> Iterator[list[Any]]:
        following: httpx.QueryParams | None = httpx.QueryParams(query)
        while following is not None:
            response = self._request("GET", path, params=following)
            yield self._content(response)
            # Behind a proxy, a link names the server's own idea of its address. Only its query is needed.
            link = response.links.get("next")
            following = httpx.URL(link["url"]).params if link else None

    def write(self, method: str, path: str, content: Mapping[str, object]) -> Any:
        time.sleep(self._write_gap)
        return self._content(self._request(method, path, json=content))

    def _request(self, method: str, path: str, **options: Any) -> httpx.Response:
        for attempt in range(_TRIES):
            try:
                response = self._client.request(method, path, **options)
            except httpx.HTTPError as error:
                raise KpatchError(self._token.redacted(f"cannot reach {self._client.base_url.host}: {error}")) from None
            wait = _wait_after(response, attempt)
            if wait is None or wait > _LONGEST_WAIT or attempt == _TRIES - 1:
                break
            self._tell(f"The forge answered {response.status_code}; trying again in {wait:.0f} s.")
            time.sleep(wait)
        # A 301 turns a write into a read, which would pass for a success.
        if not response.is_success or response.request.method != method:
            said = " ".join(self._token.redacted(response.text).split())[:300]
            status = response.status_code
            raise Refused(f"{method} {response.url.path} gave {status}: {said}{_HINTS.get(status, '')}", status)
        return response

    def _content(self, response: httpx.Response) -> Any:
        try:
            return response.json()
        except ValueError:
            raise KpatchError(f"{response.url.path} gave no JSON; check --forge and --api-url") from None


def _wait_after(response: httpx.Response, attempt: int) -> float | None:
    """Seconds until the same request may be sent again, if that can help."""
    status, headers = response.status_code, response.headers
    if status in (403, 429):
        if headers.get("retry-after", "").isdigit():
            return int(headers["retry-after"])
        for prefix in ("x-ratelimit-", "ratelimit-"):
            if headers.get(prefix + "remaining") == "0" and headers.get(prefix + "reset", "").isdigit():
                return max(int(headers[prefix + "reset"]) - time.time(), 0) + 1
        if status == 429 or "rate limit" in response.text.lower():
            return 60 << attempt
    # A POST that failed this way may have taken effect. The next run finds out.
    return 1 << attempt if status in (500, 502, 503, 504) and response.request.method != "POST" else None
