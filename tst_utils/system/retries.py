"""One policy for every download: try again after a passing failure, and wait as long as the server asks."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import urllib3
from urllib3.exceptions import MaxRetryError, ProtocolError

from tst_utils.errors import NotAvailable
from tst_utils.system.console import duration, say

TIMEOUT_SECONDS = 60
LONGEST_WAIT_SECONDS = 900


class _Retry(urllib3.Retry):
    def get_retry_after(self, response: urllib3.BaseHTTPResponse) -> float | None:
        seconds = super().get_retry_after(response)
        if seconds and seconds > LONGEST_WAIT_SECONDS:
            raise NotAvailable(f"The server asks for a wait of over {duration(LONGEST_WAIT_SECONDS)}. Run again later.")
        if seconds:
            say(f"The server is busy, and asks for a wait of {duration(seconds)}.")
        return seconds


# A machine without a network fails to connect, and should soon learn that: so fewer tries there.
RETRY = _Retry(
    total=6,
    connect=2,
    read=2,
    status_forcelist=(408, 429, 500, 502, 503, 504),
    allowed_methods=None,  # The Hub lists files by POST too, and nothing here changes a server.
    backoff_factor=0.5,
    raise_on_status=False,
)


class _RetryingSend:
    """Puts urllib3's policy around the `send` of an httpx client, which has none of its own."""

    def __init__(self, send: Any) -> None:
        self._send = send
        # Hosts that outlasted every try. The Hub's library repeats some requests too, and the counts must not multiply.
        self._down: set[str] = set()

    def __call__(self, request: Any, **options: Any) -> Any:
        timeouts = request.extensions.get("timeout", {})
        request.extensions["timeout"] = {kind: seconds or TIMEOUT_SECONDS for kind, seconds in timeouts.items()}
        retry = RETRY.new(total=0) if request.url.host in self._down else RETRY
        while True:
            try:
                response = self._send(request, **options)
            except Exception as error:
                # By name, since the Hub's library uses httpx or httpx2, depending on its version.
                if not any(kind.__name__ == "TransportError" for kind in type(error).__mro__):
                    raise
                if (following := self._after(retry, request, error=ProtocolError(error))) is None:
                    raise
                retry = following
                retry.sleep()
                continue
            if not retry.is_retry(request.method, response.status_code):
                self._down.discard(request.url.host)
                return response
            answer = urllib3.HTTPResponse(status=response.status_code, headers=dict(response.headers))
            if (following := self._after(retry, request, response=answer)) is None:
                return response
            retry = following
            response.close()
            retry.sleep(answer)

    def _after(self, retry: _Retry, request: Any, **failure: Any) -> _Retry | None:
        """The tries that are left, or None."""
        try:
            return retry.increment(request.method, str(request.url), **failure)
        except MaxRetryError:
            self._down.add(request.url.host)
            return None


@contextmanager
def retrying_hub_requests() -> Iterator[None]:
    """The client that `huggingface_hub` shares keeps its proxies and certificates, and is as before afterwards."""
    from huggingface_hub import get_session

    client: Any = get_session()
    plain = client.send
    client.send = _RetryingSend(plain)
    try:
        yield
    finally:
        client.send = plain
