"""An HTTP client of the Open Inference Protocol, with bounded retries and a query limit."""

import os
import time
from typing import Any

import requests
from urllib3 import Retry
from urllib3.exceptions import InvalidHeader

from sparsegan.utils.errors import ConfigError, QueryLimitError, ServerError
from sparsegan.utils.queries import record_queries

TOKEN_VARIABLE = "SPARSEGAN_TOKEN"
MAX_ATTEMPTS, MAX_DELAY_SECONDS, TIMEOUT_SECONDS = 6, 60, 120
_RETRIED_STATUSES = (429, 503)
_MAX_MESSAGE_LENGTH = 200


class InferenceClient:
    """Sends requests to one model's URL. It follows no redirects, so the token stays on that host.

    Attributes:
        query_count: The images sent, including those of rejected and retried requests.
    """

    def __init__(self, url: str, max_queries: int | None = None) -> None:
        self.url, self.max_queries = url.rstrip("/").removesuffix("/infer"), max_queries
        self.query_count = 0
        self._session = requests.Session()

    def fetch_metadata(self) -> Any:
        return self._send_request("GET", self.url, None, 0)

    def run_inference(self, body: dict[str, Any], image_count: int) -> Any:
        return self._send_request("POST", f"{self.url}/infer", body, image_count)

    def _send_request(self, method: str, url: str, body: Any, image_count: int) -> Any:
        for attempt in range(MAX_ATTEMPTS):
            self._charge_queries(image_count)
            try:
                response = self._session.request(
                    method,
                    url,
                    json=body,
                    auth=_add_token,
                    timeout=TIMEOUT_SECONDS,
                    allow_redirects=False,
                )
            except requests.RequestException as error:
                raise ServerError(f"Cannot reach {url} ({type(error).__name__}).") from None
            if response.status_code not in _RETRIED_STATUSES or attempt == MAX_ATTEMPTS - 1:
                break
            time.sleep(_compute_delay(response, attempt))
        if response.status_code != 200:
            raise ServerError(f"{url} returned HTTP {response.status_code}{_describe(response)}")
        try:
            return response.json()
        except ValueError:
            raise ServerError(f"{url} returned a response that is not JSON.") from None

    def _charge_queries(self, image_count: int) -> None:
        if self.max_queries is not None and self.query_count + image_count > self.max_queries:
            raise QueryLimitError(
                f"--max_queries allows this process {self.max_queries:,} queries. It has sent "
                f"{self.query_count:,}, and needs {image_count:,} for the next request."
            )
        self.query_count += image_count
        record_queries(image_count)


def _read_token() -> str:
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not (token.isascii() and token.isprintable()):
        raise ConfigError(f"{TOKEN_VARIABLE} must contain only printable ASCII characters.")
    return token


def _add_token(request: requests.PreparedRequest) -> requests.PreparedRequest:
    if token := _read_token():
        request.headers["Authorization"] = f"Bearer {token}"
    return request


def _compute_delay(response: requests.Response, attempt: int) -> float:
    """Return the seconds of Retry-After, or else an exponential backoff."""
    try:
        delay = Retry().parse_retry_after(response.headers.get("Retry-After", ""))
    except InvalidHeader:
        delay = 0.5 * 2**attempt
    return min(delay, MAX_DELAY_SECONDS)


def _describe(response: requests.Response) -> str:
    """Return the end of the error message. A server may echo the token, which is removed."""
    if response.status_code in (401, 403):
        return f". Set {TOKEN_VARIABLE} to a valid token."
    if response.status_code in _RETRIED_STATUSES:
        return f" on {MAX_ATTEMPTS} attempts."
    if response.is_redirect:
        return ". Redirects are not followed: pass the final URL."
    text = response.text.replace(token, "***") if (token := _read_token()) else response.text
    return f": {text[:_MAX_MESSAGE_LENGTH]!r}."
