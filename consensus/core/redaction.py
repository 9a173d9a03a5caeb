"""Redaction of credentials from options and error messages."""

import re
from base64 import b64encode
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

REDACTED = "[hidden]"
_SECRET_NAME = re.compile(r"(?i)(?:key|(?<!eos_)(?<!stop_)token|secret|password|auth|authorization|credentials?)$")
_MIN_PARTLY_QUOTED_LENGTH, _NGRAM_LENGTH = 10, 8
_TOKEN = re.compile(r"\\u[\da-fA-F]{4}|\\.|x{4,}|X{4,}|(?P<token>(?:(?!x{4}|X{4})[A-Za-z\d_-]){4,})")
"""JSON escapes and masks of x are matched first, so that they are not part of a token."""


def redact_options(options: Any) -> Any:
    if not isinstance(options, Mapping):
        return options
    return {name: REDACTED if _is_secret(name, value) else redact_options(value) for name, value in options.items()}


def find_secrets(options: Any) -> Iterator[str]:
    for name, value in options.items() if isinstance(options, Mapping) else ():
        yield from [str(value)] if _is_secret(name, value) else find_secrets(value)


def find_url_secrets(url: str) -> list[str]:
    """Return the user info and query values of `url`, raw and decoded. `url` need not be valid."""
    credentials = url.partition("://")[2].rpartition("@")[0].split(":", 1)
    values = [*credentials, *re.findall(r"[?&][^=&]*=([^&#]+)", url)]
    basic_auth_token = b64encode(":".join(map(unquote, credentials)).encode()).decode()
    return [*values, *map(unquote, values), basic_auth_token]


def redact_text(text: str, secrets: Iterable[str]) -> str:
    """Redact each secret in an error message, and each partial quote of one, as in `sk-ab***wxyz`.

    Secrets of one or two characters are ignored, since replacing them would corrupt the text.
    """
    for secret in sorted((secret for secret in secrets if len(secret) > 2), key=len, reverse=True):
        text = text.replace(secret, REDACTED)
        if len(secret) >= _MIN_PARTLY_QUOTED_LENGTH:
            text = _redact_fragments(text, secret)
    return text


def _redact_fragments(text: str, secret: str) -> str:
    # A placeholder such as sk-no-key-required, or an API version, is made of words and numbers that messages use too.
    plain_words = {part for part in re.split(r"[\W_]", secret) if part.isalpha() or (part.isdigit() and len(part) <= 4)}
    ngrams = [secret[start : start + _NGRAM_LENGTH] for start in range(len(secret) - _NGRAM_LENGTH + 1)]

    def redact_token(match: re.Match[str]) -> str:
        token = match["token"]
        is_fragment = token and token not in plain_words and (token in secret or any(map(token.__contains__, ngrams)))
        return REDACTED if is_fragment else match[0]

    return _TOKEN.sub(redact_token, text)


def _is_secret(name: object, value: object) -> bool:
    return value is not None and not isinstance(value, bool) and bool(_SECRET_NAME.search(str(name)))
