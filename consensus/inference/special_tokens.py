"""Matches a tokenizer's special tokens in user text, so that they can be escaped."""

import re
from collections.abc import Mapping
from typing import Any


def compile_special_token_pattern(added_tokens: Mapping[int, Any]) -> re.Pattern[str]:
    special_tokens = {token.content for token in added_tokens.values() if token.special}
    return re.compile("|".join(map(re.escape, sorted(special_tokens))) or "(?!)")
