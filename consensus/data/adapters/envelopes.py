"""Recognize error objects, and response bodies that no adapter reads, so that neither is scored as an answer."""

import re
from collections.abc import Mapping

from consensus.data.adapters.chat import Payload
from consensus.data.cells import index_cells

_STATUS_KEYS = ("statuscode", "httpstatuscode", "status", "code")
_FAILURE_STATUS_PATTERN = re.compile(r"[45]\d\d")
_ERROR_KEYS = frozenset(
    {"error", "errors", "message", "detail", "title", "type", "param", "object", "id", "requestid", *_STATUS_KEYS}
)
_METADATA_KEYS = frozenset(
    {"finishreason", "stopreason", "donereason", "responsemetadata", "promptfeedback", "systemfingerprint"}
    | {f"{kind}tokens" for kind in ("prompt", "completion", "input", "output", "total")}
)
_USAGE_KEYS = ("usage", "usagemetadata", "tokenusage")
_COUNTER_PATTERN = re.compile("token|prompt|completion|^(?:in|out)(?:put)?$|^total$")
_CONTENT_KEYS = frozenset({"output", "outputs", "text", "content", "message", "result", "completion", "choices"})


def is_error(body: Payload) -> bool:
    """An answer that is an object may have an `error` or a `code` too, so its other keys decide."""
    cells = index_cells(body)
    error = cells.get("error")
    if "error" in (cells.get("type"), cells.get("object")) and cells.keys() <= _ERROR_KEYS:
        return True
    if (isinstance(error, Mapping) and error.get("message")) or (error and "choices" in cells):
        return True
    has_failure_status = any(_FAILURE_STATUS_PATTERN.fullmatch(str(cells.get(key))) for key in _STATUS_KEYS)
    has_message = any(cells.get(key) for key in ("message", "detail"))
    is_failure = error or cells.get("errors") or (has_failure_status and has_message) or cells.keys() == {"detail"}
    return bool(is_failure) and cells.keys() <= _ERROR_KEYS


def is_envelope(body: Payload, depth: int = 2) -> bool:
    """Return whether `body` has what a server adds around a reply: token usage, a finish reason, or id and model."""
    cells = index_cells(body)
    counters = (name for key in _USAGE_KEYS if isinstance(cells.get(key), Mapping) for name in index_cells(cells[key]))
    if not _METADATA_KEYS.isdisjoint(cells) or any(map(_COUNTER_PATTERN.search, counters)):
        return True
    if {"id", "model"} <= cells.keys() and not _CONTENT_KEYS.isdisjoint(cells):
        return True
    if cells.keys() == {"name", "arguments"}:  # A tool call.
        return False
    children = (value[0] if isinstance(value, list) and value else value for value in cells.values())
    return depth > 0 and any(isinstance(child, Mapping) and is_envelope(child, depth - 1) for child in children)
