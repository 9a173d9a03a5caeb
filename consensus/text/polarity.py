"""Yes/no parsing and negation detection."""

import re

NEGATION_PATTERN = re.compile(
    r"(?i:\b(?:not(?! only| just)|never|neither|nor|cannot|no longer)\b|n['’]t\b)|不是|并非|不在"
)
_YES_NO_PATTERN = re.compile(
    r"\W*(?:(?P<yes>yes|yeah|yep)\b|no(?= (?:it|the|this|that|they|because)\b)"
    r"|(?:(?P<affirmative>correct|indeed|absolutely|of course|true|it (?:does|is|can))|no|nope|false)"
    r"[*_\"' ]*(?:[,.!;:(—–\n]|- |$))",
    re.IGNORECASE,
)


def parse_yes_no(text: str) -> bool | None:
    """Return True if `text` starts with an affirmative, False with a negative, and None otherwise (as for "No one")."""
    match = _YES_NO_PATTERN.match(text)
    return bool(match["yes"] or match["affirmative"]) if match else None
