"""Exception classes, and helpers that format error messages."""

import difflib
import sys
from collections.abc import Sequence

UNPAIRED_SURROGATE_MESSAGE = "the row contains an unpaired surrogate, as in a truncated emoji"
ABANDONED_STREAM = "the client closed the stream before the reply ended"
"""Stored in logs, and compared when they are read, so the text must not change."""
NAN_OUTPUT_MESSAGE = "the model returned NaN; try --dtype float32"


class ConsensusError(ValueError):
    """An error that the user can fix. The message is one line that names the cause and the remedy."""


class UnknownNameError(ConsensusError, KeyError):
    def __str__(self) -> str:
        return str(self.args[0])  # `KeyError.__str__` would quote the message.


class BackendDeadError(ConsensusError):
    """A backend's engine has stopped, and serves no request until it is loaded again."""


class RowError(ConsensusError):
    """An error that affects one row. Batch functions return it at that row's index, so the other rows continue.

    Args:
        message: One line that names the cause. It becomes the record's `error`.
        retryable: Whether the error is transient, so that a resumed job retries the row.

    Attributes:
        retryable: Whether the error is transient.
    """

    def __init__(self, message: str, retryable: bool = False) -> None:
        super().__init__(message)
        self.retryable = retryable


def summarize_error(error: BaseException) -> str:
    """Return the first line of an exception's message, or its class name if the message is empty."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def build_missing_extra_error(library: str, extra: str, error: ImportError) -> ConsensusError:
    """Build the error for a failed import of vLLM or Ray, whose extras are empty on unsupported Python versions."""
    if sys.version_info[:2] > (3, 14):
        return ConsensusError(f"{library} needs Python 3.14; install consensus there, with the {extra} extra")
    return ConsensusError(f"{library} cannot be imported ({summarize_error(error)}); install the {extra} extra")


def truncate_text(text: str, width: int = 60) -> str:
    return text if len(text) <= width else f"{text[: width - 3]}..."


def format_count(count: int, singular: str = "row", plural: str | None = None) -> str:
    return f"{count:,} {singular if count == 1 else plural or f'{singular}s'}"


def format_suggestion(name: str, valid_names: Sequence[str]) -> str:
    """Return a message suffix with the closest match to `name`, or else the valid names."""
    matches = difflib.get_close_matches(name, valid_names, n=1)
    return (
        f"; did you mean {matches[0]!r}?"
        if matches
        else f"; choose from {', '.join(map(truncate_text, valid_names[:40]))}"
    )
