"""Meaning-preserving normalization of answer text."""

import re
import unicodedata
from fractions import Fraction
from functools import lru_cache

from consensus.text.keywords import has_keyword

_SMALL_NUMBERS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_WORD_VALUES = {word: value for value, word in enumerate(_SMALL_NUMBERS.split())} | {
    word: 10 * tens for tens, word in enumerate(_TENS.split(), 2)
}
NUMBER_WORDS = frozenset(_WORD_VALUES)
NUMBER_WORD_PATTERN = re.compile(
    rf"\b(?:(?:{'|'.join(_TENS.split())})[ -](?:{'|'.join(_SMALL_NUMBERS.split()[1:10])})|{'|'.join(_WORD_VALUES)})\b"
)
_PUNCTUATION_MAP = str.maketrans("‘’“”−–‐‑", "''\"\"----")
_ENCLOSING_DELIMITERS = ("**", "*", "__", "`", '"', "'")
_STRIPPED_SUFFIXES = (".", "。", "!", *_ENCLOSING_DELIMITERS)
# Case distinguishes milli from mega, and bits from bytes.
_CASED_UNIT_PATTERN = re.compile(r"(\d ?(?:[mM](?:Wh?|V|Hz|Pa|J)|[kKMGT][bB]))\b")
_GROUPED_DIGITS_PATTERN = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)")
_NUMBER_PATTERN = re.compile(r"[-+]?(?:(?:0|[1-9]\d{0,99})(?:\.\d{1,100}|/[1-9]\d{0,99})?|\.\d{1,100})")


@lru_cache(maxsize=1 << 14)
def normalize_text(text: str) -> str:
    """Normalize case, whitespace, enclosing quotes and emphasis, final punctuation, and number formatting."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", text).translate(_PUNCTUATION_MAP)
    text = " ".join(text.split())
    if text.endswith(_STRIPPED_SUFFIXES):
        text = _strip_enclosing_punctuation(text)
    if _CASED_UNIT_PATTERN.search(text):
        parts = _CASED_UNIT_PATTERN.split(text)
        text = "".join(part if index % 2 else part.casefold() for index, part in enumerate(parts))
    else:
        text = text.casefold()
    text = replace_number_words(text)
    if "," in text:
        text = _GROUPED_DIGITS_PATTERN.sub(lambda digits: digits[0].replace(",", ""), text)
    return text.removeprefix("the ")


def is_blank(text: str) -> bool:
    return not normalize_text(text).strip(" .…")


def parse_number(text: str) -> Fraction | None:
    """Return the value if `text` is only a number, otherwise None. A leading zero marks an identifier, such as 007."""
    text = normalize_text(text)
    return Fraction(text) if _NUMBER_PATTERN.fullmatch(text) else None


def replace_number_words(text: str) -> str:
    """Replace lowercase number words below one hundred with digits."""
    if not has_keyword(text, NUMBER_WORDS):
        return text
    return NUMBER_WORD_PATTERN.sub(
        lambda words: str(sum(map(_WORD_VALUES.__getitem__, re.split("[ -]", words[0])))), text
    )


def _strip_enclosing_punctuation(text: str) -> str:
    """Strip final punctuation and enclosing quotes and emphasis. Works on indices to avoid repeated copies."""
    start, end = 0, len(text)
    while True:
        if text.endswith((".", "。"), start + 1, end):
            stop = end - 1 - (text[end - 2] == " ")
            end = stop if text[stop - 1] != "." and stop > start else end
        elif text.endswith("!", start, end):
            stop = end
            while stop > start and text[stop - 1] == "!":
                stop -= 1
            end = stop if stop > start and text[stop - 1].isalpha() else end
        for delimiter in _ENCLOSING_DELIMITERS:
            if (
                end - start > 2 * len(delimiter)
                and text.startswith(delimiter, start)
                and text.endswith(delimiter, start, end)
            ):
                start, end = start + len(delimiter), end - len(delimiter)
                start, end = start + (text[start] == " "), end - (text[end - 1] == " ")
                break
        else:
            return text[start:end]
