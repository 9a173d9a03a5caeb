"""JSON that model servers send and strict parsers reject: `-Infinity`, `NaN`, unpaired surrogates, invalid UTF-8."""

import json
from typing import Any

_DECODER = json.JSONDecoder(strict=False)


def decode_completion(content: bytes) -> dict[str, Any]:
    """Parse a chat completion or a chunk of one.

    Args:
        content: A JSON object. Bytes that are not UTF-8 become U+FFFD.

    Returns:
        The object. Its strings may hold surrogates, since a stream can split a pair between two chunks.

    Raises:
        ValueError: `content` is not a JSON object.
    """
    try:
        value = _DECODER.decode(content.decode(errors="replace").removeprefix("\ufeff"))
    except RecursionError:
        raise ValueError("expected a JSON object, got JSON that is nested too deeply") from None
    if not isinstance(value, dict):
        raise ValueError(f"expected a JSON object, got {type(value).__name__}")
    return value


def replace_unpaired_surrogates(value: Any) -> Any:
    """Make every string in a JSON value encodable as UTF-8.

    Args:
        value: A JSON value.

    Returns:
        A copy in which each surrogate pair is one code point, and any other surrogate is U+FFFD.
    """
    text = json.dumps(value, ensure_ascii=False)
    return _DECODER.decode(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))
