"""Removal of presentational Markdown and LaTeX markup."""

import re
import unicodedata

_MARKUP_PATTERN = re.compile(
    r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it)|mbox|boxed|fbox|operatorname|underline)\s*\{([^{}]*)\}"
)
_MARKUP_SUBSTITUTIONS = {
    r"\\(?:left|right|displaystyle|[bB]ig)(?![a-z])|\\[!()\[\]]|\*\*|`": "",
    r"(?<!\\)\\[,;: ]|\\q?quad|~": " ",
    r"\\[dt]frac": r"\\frac",
    r"\{,\}": ",",
    r"\^\s*\{?\\circ\}?|\\degree": "°",
    r"\\([%$])": r"\1",
}
_DOLLAR_MATH_PATTERN = re.compile(r"(?<!\\)\$\$?((?:[^$\\]|\\.)+?)\$\$?(?!\d)")
_PUNCTUATION_MAP = str.maketrans("−–‐‑％．，：", "----%.,:")
_MAX_NESTING_DEPTH = 4


def strip_markup(text: str) -> str:
    """Strip markup and convert Unicode digits to ASCII. Preserve case, which distinguishes units and variables."""
    if "$" in text:
        text = _DOLLAR_MATH_PATTERN.sub(
            lambda match: match[0] if match[1] != match[1].rstrip() and match[1][0] != " " else match[1], text
        )
    if "\\" in text or "*" in text or "`" in text or "{" in text or "~" in text:
        for _ in range(_MAX_NESTING_DEPTH):
            text = _MARKUP_PATTERN.sub(r"\1", text)
        for pattern, replacement in _MARKUP_SUBSTITUTIONS.items():
            text = re.sub(pattern, replacement, text)
    if not text.isascii():
        text = re.sub(r"\d", lambda digit: str(unicodedata.digit(digit[0])), text).translate(_PUNCTUATION_MAP)
    return " ".join(text.split())
