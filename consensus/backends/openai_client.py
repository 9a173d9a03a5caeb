"""The HTTP client for OpenAI-compatible servers: credentials, requests and error mapping."""

import os
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any
from urllib.parse import parse_qsl

from consensus.core.config import Settings
from consensus.core.errors import ConsensusError, RowError
from consensus.core.records import decode
from consensus.core.redaction import find_secrets, find_url_secrets, redact_text
from consensus.core.request_context import request_context
from consensus.core.wire_json import decode_completion, replace_unpaired_surrogates

COMPLETIONS_PATH = "/chat/completions"
_MALFORMED_OUTPUT_PATTERN = re.compile(r"Failed to parse input at pos|The model produced output that does not match")
"""llama.cpp's error messages for unparsable output, in older and newer builds."""


class RequestRejectedError(RowError):
    """The server rejected the request. `may_be_unreachable` means that other requests may fail too."""

    def __init__(self, message: str, retryable: bool = False, may_be_unreachable: bool = False) -> None:
        super().__init__(message, retryable)
        self.may_be_unreachable = may_be_unreachable

    def mentions_parameter(self, parameter: str) -> bool:
        return re.search(rf"(?<![\w\\])(?:{parameter})\b", str(self)) is not None


class MalformedResponseError(RequestRejectedError):
    """The model's output cannot be parsed, for example because of invalid UTF-8. The same seed reproduces it."""


class OpenAIClient:
    def __init__(self, settings: Settings) -> None:
        self._key_variable, self._key = settings.key_variable, os.environ.get(settings.key_variable, "").strip()
        url = settings.base_url or os.environ.get("OPENAI_BASE_URL") or "https://api.openai.com/v1"
        base_url, _, query = url.partition("?")
        self.base_url, self.query = base_url.rstrip("/").removesuffix(COMPLETIONS_PATH), dict(parse_qsl(query))
        self.headers = {"Authorization": f"Bearer {self._key or 'none'}"}
        if "api-version" in self.query:  # Azure.
            self.headers["api-key"] = self._key
        self._secrets = [self._key, *find_secrets(settings.engine), *find_url_secrets(url)]

    def redact_secrets(self, text: str) -> str:
        return redact_text(text, self._secrets)

    @cached_property
    def _client(self) -> Any:
        import openai

        try:
            return openai.OpenAI(
                base_url=self.base_url,
                api_key=self._key or "none",
                default_query=self.query,
                default_headers=self.headers,
                max_retries=4,
            )
        except Exception:  # The HTTP library's error quotes part of the URL, which may hold credentials.
            raise ConsensusError("--base-url must be a URL such as http://localhost:8000/v1") from None

    def create_completion(self, body: Mapping[str, Any]) -> dict[str, Any]:
        import openai

        options: dict[str, Any] = {}
        if context := request_context.get():
            if context.remaining_seconds <= 0:
                raise RowError("the request to the server timed out", retryable=True)
            options = {"timeout": context.remaining_seconds, "max_retries": 1, "headers": context.headers}
        try:
            # Request bytes: building the client's typed models takes longer than a small model's reply.
            return _parse_completion(self._client.post(COMPLETIONS_PATH, body=body, cast_to=bytes, options=options))
        except openai.APIStatusError as error:
            raise self._build_error(error.status_code, error.response.text) from None
        except openai.APITimeoutError:
            raise RowError("the request to the server timed out", retryable=True) from None
        except openai.APIConnectionError:
            raise RequestRejectedError(
                "the server dropped the connection", retryable=True, may_be_unreachable=True
            ) from None
        except ConsensusError:
            raise
        except AttributeError, ValueError, LookupError, TypeError:
            raise RowError("the server's response is not a chat completion", retryable=True) from None

    def _build_error(self, status: int, body: str) -> ConsensusError:
        detail = " ".join(self.redact_secrets(_extract_error_message(body)).split())
        # OpenAI also returns 403 for logprobs on some models, and OpenRouter for moderated input.
        if status == 401 or (status == 403 and not re.search("logprobs|moderat|flagged", detail)):
            # Omit the server's message, which may quote part of the key.
            return ConsensusError(f"the server rejected the API key ({status}); set {self._key_variable}")
        message = f"the server returned {status}: {detail}"[:800]
        if status in (402, 404) or "insufficient_quota" in body:
            return ConsensusError(f"{message} (check --model, --base-url and the account)")
        if status == 500 and _MALFORMED_OUTPUT_PATTERN.match(detail):
            return MalformedResponseError(message)
        return RequestRejectedError(message, retryable=status in (408, 409, 429) or status >= 500)


def _parse_completion(content: bytes) -> dict[str, Any]:
    """Parse a completion, in which a log-probability may be `-Infinity`. A null message becomes `{}`."""
    try:
        completion: dict[str, Any] = decode(content)
    except ValueError:  # The tolerant parser is several times slower, so it is used only where it is needed.
        completion = replace_unpaired_surrogates(decode_completion(content))
    choices = [choice if isinstance(choice, dict) else {} for choice in completion["choices"]]
    if not any("message" in choice or choice.get("finish_reason") == "length" for choice in choices):
        raise ValueError("expected a choice with a message")
    for choice in choices:
        if not isinstance(choice.get("message"), dict):
            choice["message"] = {}
    return completion | {"choices": choices}


def _extract_error_message(body: str) -> str:
    """Return the message in an error `body`. Gemini wraps it in a list, TGI uses a string, older vLLM no wrapper."""
    try:
        payload = decode(body)
    except ValueError:
        return body
    payload = payload[0] if isinstance(payload, list) and payload else payload
    for key in ("error", "message"):
        payload = payload.get(key, payload) if isinstance(payload, dict) else payload
    return str(payload)
