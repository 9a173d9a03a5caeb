"""Request authentication, body limits and trace headers."""

import asyncio
import hmac
import ipaddress
import re
from typing import Any
from urllib.parse import urlsplit

import jiter
from fastapi import HTTPException, Request
from starlette.requests import ClientDisconnect

API_KEY_VARIABLE = "CONSENSUS_API_KEY"
_BODY_TIMEOUT_SECONDS = 10
_TRACE_HEADER_PATTERNS = {
    "traceparent": r"[\da-f]{2}-[\da-f]{32}-[\da-f]{16}-[\da-f]{2}",
    "tracestate": r"[ -~]{1,512}",
}


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def authenticate_request(request: Request, api_key: str | None) -> None:
    headers = request.headers
    if api_key:
        expected = {"authorization": f"Bearer {api_key}", "x-api-key": api_key}  # Anthropic's clients send the second.
        if not any(hmac.compare_digest(headers.get(name, "").encode(), key.encode()) for name, key in expected.items()):
            raise HTTPException(401, "send the API key as Authorization: Bearer KEY", {"WWW-Authenticate": "Bearer"})
    # Without a key, check Host and Origin: any web page could otherwise reach loopback through the browser.
    elif not all(is_loopback(urlsplit(url).hostname) for url in (str(request.url), headers.get("origin")) if url):
        raise HTTPException(403, f"Host and Origin must be loopback addresses unless {API_KEY_VARIABLE} is set")


async def read_json(request: Request, max_bytes: int) -> Any:
    too_large = HTTPException(413, f"the request body exceeds the limit of {max_bytes:,} bytes")
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_TIMEOUT_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > max_bytes:
                    raise too_large
    except TimeoutError, ClientDisconnect:
        raise HTTPException(
            408, f"the request body was not received within {_BODY_TIMEOUT_SECONDS} seconds", {"Connection": "close"}
        ) from None
    try:
        return jiter.from_json(body.decode("utf-8-sig").encode())
    except ValueError as error:
        raise HTTPException(422, f"the request body must be UTF-8 JSON: {error}") from None


def extract_trace_headers(request: Request) -> dict[str, str]:
    """Return the valid W3C trace headers, which are forwarded upstream."""
    return {
        name: value
        for name, pattern in _TRACE_HEADER_PATTERNS.items()
        if re.fullmatch(pattern, value := request.headers.get(name, ""))
    }
