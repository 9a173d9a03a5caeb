"""Location of the answer entity in a reply, such as "Paris" in "The capital of France is Paris"."""

import re
from collections.abc import Sequence
from itertools import accumulate

from consensus.text.polarity import parse_yes_no
from consensus.text.stemming import extract_stems
from consensus.text.tokenization import is_function_word

_WORD_PATTERN = re.compile(r"[^\W_]+(?:['’][^\W_]+)*")
_PREAMBLE_WORD_LIST = (
    "i i'm it's that's there there's answer correct think believe guess probably likely perhaps maybe sure certainly "
    "well according based passage context text known named my would"
)
_PREAMBLE_WORDS = frozenset(_PREAMBLE_WORD_LIST.split())


def find_entity_start(question: str, answer: str) -> int:
    """Return the offset of the first name or number absent from `question`, else of the first new content word."""
    words = list(_WORD_PATTERN.finditer(answer))
    if len(words) < 2 or parse_yes_no(answer) is not None:
        return words[0].start() if words else 0
    question_stems = frozenset(extract_stems(question))
    content_words = [
        word
        for word in words
        if word[0].casefold().replace("’", "'") not in _PREAMBLE_WORDS and not is_function_word(word[0])
    ]
    novel_words = [word for word in content_words if not question_stems.issuperset(extract_stems(word[0]))]
    entity_words = [word for word in novel_words if word[0][0].isupper() or word[0][0].isdigit()]
    return (entity_words or novel_words or content_words or words)[0].start()


def find_entity_token_index(question: str, tokens: Sequence[str]) -> int:
    start = find_entity_start(question, "".join(tokens))
    return next((index for index, end in enumerate(accumulate(map(len, tokens))) if end > start), 0)
