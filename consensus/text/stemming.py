"""Extraction of the word stems used to search a text for a claim."""

import re
from functools import lru_cache

from consensus.text.tokenization import split_words, stem_word

_STOP_WORD_LIST = """
about above across after again against all almost along already also although always am among another any are because
before being below between both but can could did do does doing done down during each either even ever every few get
gets give gives given had has have having here him how however i if include includes including into just like make
makes many may me might more most much must my need needs no nor not now off once only other others our out over own
per provide provides same should since so some such than them then there these those though through thus too under
until up upon us use uses used using various very via we well were what when where whether which while who whom whose
why will within without would yet you your
"""
_STOP_WORDS = frozenset(_STOP_WORD_LIST.split())
_ACRONYM_PATTERN = re.compile(r"[A-Z](?<!\w.)(?:\.?[A-Z]){1,2}\b")


@lru_cache(maxsize=1 << 15)
def extract_stems(text: str) -> tuple[str, ...]:
    """Return the stems of `text` in order, without stop words or the signs of numbers."""
    words = split_words(text)
    # A stop word in capitals is an acronym, such as US or WHO.
    if stop_words := _STOP_WORDS.intersection(words):
        stop_words -= {name.lower().replace(".", "") for name in _ACRONYM_PATTERN.findall(text)}
    return tuple([stem_word(word).lstrip("-") for word in words if word not in stop_words])
