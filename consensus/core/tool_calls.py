"""The stored form of a reply with tool calls: their JSON, in a fenced block if the reply also has text."""

_OPENING_FENCE, _CLOSING_FENCE = "```tool_calls\n", "\n```"


def join_reply(text: str | None, calls_json: str) -> str:
    """Return a reply's stored form, which is `calls_json` alone if `text` is blank."""
    text = (text or "").strip()
    return f"{text}\n\n{_OPENING_FENCE}{calls_json}{_CLOSING_FENCE}" if text else calls_json


def split_reply(reply: str) -> tuple[str, str | None]:
    """Return the text and the calls' JSON of a reply that has both, else `(reply, None)`."""
    if not reply.endswith(_CLOSING_FENCE):
        return reply, None
    text, separator, calls_json = reply.removesuffix(_CLOSING_FENCE).rpartition(f"\n\n{_OPENING_FENCE}")
    return (text, calls_json) if separator else (reply, None)


def is_tool_call(reply: str) -> bool:
    """Return whether a stored reply is tool calls and no text."""
    return reply.lstrip("[").startswith('{"name":')
