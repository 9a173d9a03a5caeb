"""The proxy's HTTP client for the upstream server: credentials, error mapping and redaction."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

import httpx2
from fastapi import HTTPException, Response

from consensus.backends.openai_client import OpenAIClient
from consensus.core.records import encode
from consensus.core.redaction import REDACTED

_ANTHROPIC_HEADERS = ("anthropic-version", "anthropic-beta")
_RESPONSE_HEADERS = ("retry-after", "x-request-id", "request-id")
_MIN_UNIQUE_KEY_LENGTH = 20


class UpstreamClient:
    def __init__(self, server: OpenAIClient, timeout_seconds: float) -> None:
        self._server, self._timeout_seconds = server, timeout_seconds
        self._api_key = server.headers["Authorization"].removeprefix("Bearer ")

    @asynccontextmanager
    async def open_connection_pool(self) -> AsyncIterator[None]:
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=100)
        async with httpx2.AsyncClient(
            headers=self._server.headers, timeout=self._timeout_seconds, limits=limits
        ) as self._client:
            yield

    def select_anthropic_headers(self, client_headers: Mapping[str, str]) -> dict[str, str]:
        """Return an Anthropic client's version headers, with the service's key in the form that Anthropic reads."""
        headers = {
            name: value for name in _ANTHROPIC_HEADERS if (value := client_headers.get(name)) and value.isascii()
        }
        return headers and headers | {"x-api-key": self._api_key}

    async def send_request(
        self, path: str, body: Mapping[str, Any] | None, headers: Mapping[str, str], query: Mapping[str, str] = {}
    ) -> httpx2.Response:
        """POST `body`, or GET if it is None. The response is read, unless it is a stream that `body` asked for."""
        request = self._client.build_request(
            "GET" if body is None else "POST",
            self._server.base_url + path,
            params={**query, **self._server.query},
            content=None if body is None else encode(body),
            headers={"Content-Type": "application/json", **headers},
        )
        try:
            async with asyncio.timeout(self._timeout_seconds):
                response = await self._client.send(request, stream=bool(body and body.get("stream")))
                if not (body and body.get("stream") and is_event_stream(response)):
                    await response.aread()
        except TimeoutError, httpx2.TimeoutException:
            raise HTTPException(504, f"the upstream server timed out after {self._timeout_seconds:g} seconds") from None
        except httpx2.HTTPError:
            raise HTTPException(502, "cannot reach the upstream server") from None
        if response.status_code == 401:  # The error body may quote part of the API key.
            raise HTTPException(502, "the upstream server rejected this service's API key")
        return response

    def copy_response(self, response: httpx2.Response) -> Response:
        """Return the status and the redacted body of a response that has been read."""
        is_error = not response.is_success or b'"error"' in response.content
        content = self.redact_secrets(response.content, is_error)
        return Response(content, response.status_code, select_response_headers(response), "application/json")

    def redact_secrets(self, content: bytes, is_error: bool = True) -> bytes:
        """In a model's text only a whole key is redacted, since a short secret or a fragment may occur by chance."""
        if is_error:
            text = self._server.redact_secrets(content.decode(errors="surrogateescape"))
            return text.encode(errors="surrogateescape")
        if len(self._api_key) < _MIN_UNIQUE_KEY_LENGTH:
            return content
        return content.replace(self._api_key.encode(), REDACTED.encode())


def is_event_stream(response: httpx2.Response) -> bool:
    return response.is_success and "text/event-stream" in response.headers.get("content-type", "")


def select_response_headers(response: httpx2.Response) -> dict[str, str]:
    return {name: response.headers[name] for name in _RESPONSE_HEADERS if name in response.headers}
