"""Word tokenization and stemming."""

import re
import threading
import unicodedata
from functools import lru_cache

import regex
from Stemmer import Stemmer

from consensus.text.normalization import normalize_text

_ASCII_WORD_PATTERN = re.compile(r"(?:(?<![\w)])-)?\d+(?:\.\d+)?|[^\W\d_]+[+#]*")
# In scripts without word spacing, each character is one token.
_UNICODE_WORD_PATTERN = regex.compile(
    r"(?:(?<![\w)])-)?\d+(?:\.\d+)?|[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]\p{M}*"
    r"|(?:(?![\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}])[\p{L}\p{M}])+[+#]*"
)
# In other scripts, a combining mark is a vowel or tone that distinguishes words.
_ACCENT_PATTERN = regex.compile(r"(?<=[\p{Latin}\p{Greek}\p{Hebrew}\p{Arabic}е])\p{M}+")
_IGNORED_CHARACTERS_PATTERN = re.compile(r"(?<=\d)(?:st|nd|rd|th)\b|'s\b|(?<=\b\w)\.(?=[^\W\d]\b)|(?<=\w)'(?=\w)")
_ORDINAL_WORD_LIST = "first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth"
_CANONICAL_SPELLINGS = {word: str(value) for value, word in enumerate(_ORDINAL_WORD_LIST.split(), 1)} | {
    "st": "saint",
    "mt": "mount",
    "jnr": "jr",
    "junior": "jr",
    "bce": "bc",
    "ce": "ad",
}
_FUNCTION_WORD_LIST = (
    "a an the of in on at to by for from with as and or is are was were be been it its his her their he she they "
    "that this about around approximately called"
)
_FUNCTION_WORDS = frozenset(_FUNCTION_WORD_LIST.split())

Words = tuple[str, ...]


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.stemmer = Stemmer("english", maxCacheSize=0)  # An instance is not thread-safe.


_thread_state = _ThreadState()


@lru_cache(maxsize=1 << 14)
def extract_content_words(text: str) -> Words:
    """Return the stems of `split_words(text)`."""
    return tuple(map(stem_word, split_words(text)))


@lru_cache(maxsize=1 << 14)
def split_words(text: str) -> Words:
    """Return the words of `text` without accents or function words. Numbers keep their sign and decimals."""
    words = [word for token in normalize_text(text).split() for word in _split_token(token)]
    content_words = [word for word in words if word not in _FUNCTION_WORDS]
    if words and words[-1] == "a":  # A final "a" is part of a name, as in "Vitamin A".
        content_words.append("a")
    return tuple(content_words or words)


@lru_cache(maxsize=1 << 16)
def _split_token(token: str) -> Words:
    if not token.isascii():
        return tuple(_UNICODE_WORD_PATTERN.findall(_IGNORED_CHARACTERS_PATTERN.sub("", strip_accents(token))))
    return (
        (token,) if token.isalpha() else tuple(_ASCII_WORD_PATTERN.findall(_IGNORED_CHARACTERS_PATTERN.sub("", token)))
    )


def is_function_word(word: str) -> bool:
    return word.casefold() in _FUNCTION_WORDS


def strip_accents(text: str) -> str:
    return unicodedata.normalize("NFC", _ACCENT_PATTERN.sub("", unicodedata.normalize("NFKD", text)))


@lru_cache(maxsize=1 << 16)
def stem_word(word: str) -> str:
    """Stem `word` with the Snowball English algorithm."""
    if is_number(word):
        return word.rstrip("0").rstrip(".") if "." in word else word
    return str(_thread_state.stemmer.stemWord(_CANONICAL_SPELLINGS.get(word, word)))


def is_number(word: str) -> bool:
    return word[-1].isdigit()
