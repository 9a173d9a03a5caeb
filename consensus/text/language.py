"""Detection of non-English text. It is biased toward English, because English questions often contain foreign names."""

from functools import cache, lru_cache
from typing import Any

_ENGLISH_WORD_LIST = "the and what which who whom whose when where why how does did with from that this it you"
_ENGLISH_ONLY_WORDS = frozenset(_ENGLISH_WORD_LIST.split())
_MIN_ODDS = 10
"""Minimum odds of the top language against English. Below this, names and very short texts mislead the detector."""
_MAX_LENGTH = 1000


@lru_cache(maxsize=1 << 12)
def is_non_english(text: str) -> bool | None:
    """Return whether `text` is in a language other than English, or None if the evidence is insufficient."""
    text = text[:_MAX_LENGTH]
    # Fast path that avoids loading the detector (0.6 s, 100 MB). Other capitalized words may be part of a title.
    if not _ENGLISH_ONLY_WORDS.isdisjoint((text[:1].lower() + text[1:]).rstrip("?.").split()):
        return False
    ranking = _load_detector().rank(text)
    language, probability = ranking[0]
    if language == "en":
        return False
    return True if language != "zxx" and probability > _MIN_ODDS * dict(ranking)["en"] else None  # zxx: no language.


@cache
def _load_detector() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
