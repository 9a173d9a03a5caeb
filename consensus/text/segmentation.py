"""Sentence segmentation for prose and Markdown."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise

import sentencex

from consensus.text.reasoning_tags import Span, strip_span

_LINE_PATTERN = re.compile(r"(?!\Z)[^\r\n]*(?:\r\n|\r|\n|\Z)")
_INNER_TERMINATOR_PATTERN = re.compile(r"[.!?)\x80-\U0010ffff]\s*\S")
"""A block without a match is one sentence. ")" can mark an inline list, and other scripts have more terminators."""
_ALPHANUMERIC_PATTERN = re.compile(r"[^\W_]")
_BLOCK_MARKER_PATTERN = re.compile(
    r"[ \t]*(?:>[ \t]*)*(?:(?:[-*+•‣◦–]|#{1,6}|\(?\d{1,3}[.)]|\(?[a-z]\))[ \t]+(?:\[[ x]\] )?|•|\d{1,3}、"
    r"|\*\*\d{1,3}[.)]\*\*[ \t]+|(?=\*\*\d{1,3}[.)] )|(?=\|))?"
)
_CODE_FENCE_PATTERN = re.compile(r"[ \t]*(?:```|~~~)")
_LINE_TERMINATOR_PATTERN = re.compile(r"""[.!?:。！？：।؟…|]["'”’)\]*_」』]*$|\*\*$|  $""")
_CONTINUATION_PATTERN = re.compile(r"(?:,|\b(?:the|an?|of|in|on|at|to|by|for|from|with|and|or|is|was|as|that))$")
_MIN_WRAPPED_LINE_LENGTH = 60
"""A line of at least this length without terminal punctuation is assumed to be hard-wrapped."""
_ABBREVIATION_PATTERN = re.compile(
    r"\b(?:approx|appr|ca|cf|vs|viz|incl|excl|est|avg|max|min|fig|figs|eq|no|nos|vol|pp?|art|sec|ch|tel|ext|ref)\.$",
    re.IGNORECASE,
)
_NON_FINAL_PATTERN = re.compile(
    r"\b(?:e\.g|i\.e|vs|cf|viz|incl|approx|Mr|Mrs|Ms|Dr|Prof|Gen|Lt|Col|Capt|Sgt|Rev|Mt)\.$"
)
_LIST_NUMBER_PATTERN = re.compile(r"\**\d{1,3}\.")
_TRAILING_MARKUP_PATTERN = re.compile(r"(?:[*_]{1,3}(?=\s|$)| ?\[\^?\d{1,3}\^?(?:, ?\d{1,3})*\](?=[\s\[]|$))+")
_MAX_CHUNK_LENGTH = 420
_MAX_SEGMENTER_INPUT_LENGTH = 4000


def find_sentence_spans(text: str, start: int = 0, end: int | None = None) -> Sequence[Span]:
    """Return the sentence spans, excluding list and heading markers. A code block counts as one sentence."""
    segment = _segment_cached if len(text) <= _MAX_SEGMENTER_INPUT_LENGTH else _segment_text
    return segment(text, start, len(text) if end is None else end)


def _segment_text(text: str, start: int, end: int) -> tuple[Span, ...]:
    spans = []
    for first, last, is_code in _iter_blocks(text, start, end):
        is_splittable = not is_code and _INNER_TERMINATOR_PATTERN.search(text, first, last)
        boundaries = [first, *_iter_boundaries(text, first, last), last] if is_splittable else [first, last]
        spans += [strip_span(text, *span) for span in pairwise(boundaries) if _ALPHANUMERIC_PATTERN.search(text, *span)]
    return tuple(spans)


_segment_cached = lru_cache(maxsize=1 << 12)(_segment_text)
"""Answer extraction, refusal detection and claim extraction all split the same reply."""


def chunk_sentence(text: str, start: int, end: int) -> Iterator[Span]:
    """Split a sentence, preferably at punctuation, into chunks short enough that several fit in one model input."""
    max_length = (
        _MAX_CHUNK_LENGTH if text[start:end].isascii() or " " in text[start : start + 40] else _MAX_CHUNK_LENGTH // 4
    )
    while end - start > max_length:
        indices = (
            text.rfind(separator, start + max_length // 3, start + max_length) for separator in ("; ", ", ", "，", " ")
        )
        split_index = next((split_index + 1 for split_index in indices if split_index > 0), start + max_length)
        yield strip_span(text, start, split_index)
        start = split_index
    yield strip_span(text, start, end)


def split_sentences(text: str) -> list[str]:
    return [text[start:end] for start, end in find_sentence_spans(text)]


def _iter_blocks(text: str, start: int, end: int) -> Iterator[tuple[int, int, bool]]:
    """Yield (start, end, is_code) for each paragraph, list item and code block, joining hard-wrapped lines."""
    first = last = start
    previous, in_code = "", False
    for line in _LINE_PATTERN.finditer(text, start, end):
        content = line[0].rstrip("\r\n")
        is_fence = bool(_CODE_FENCE_PATTERN.match(content)) and content.count("```") < 2
        if in_code:
            in_code, last = not is_fence, line.end()
            if is_fence:
                yield first, last, True
                first = last
            continue
        marker = _BLOCK_MARKER_PATTERN.match(content)
        assert marker
        is_list_item = bool(marker[0].strip(" \t>")) or content.lstrip().startswith(("|", "**"))
        if is_fence or is_list_item or not _is_line_continuation(previous, content[marker.end() :]):
            if first < last:
                yield first, last, False
            first = line.start() + marker.end()
        previous, in_code, last = "" if is_fence else content, is_fence, line.end()
    yield first, last, in_code


def _is_line_continuation(previous: str, line: str) -> bool:
    if not previous.strip() or not line or previous.lstrip().startswith("#"):
        return False
    if _LINE_TERMINATOR_PATTERN.search(previous[-8:]):
        return bool(_NON_FINAL_PATTERN.search(previous[-8:]))
    is_long = len(previous) >= _MIN_WRAPPED_LINE_LENGTH and not re.match(r"[^:]{1,30}: ", line)
    return (
        is_long or bool(_CONTINUATION_PATTERN.search(previous[-8:])) or (line[0].islower() and previous.count(" ") > 1)
    )


def _iter_boundaries(text: str, first: int, last: int) -> Iterator[int]:
    """Yield the sentencex boundaries within a block, filtered by `_is_sentence_boundary`."""
    while first < last:
        # sentencex runs in superlinear time, so long text is processed in windows.
        window = text[first : min(last, first + _MAX_SEGMENTER_INPUT_LENGTH)].replace("\r", " ").replace("\n", " ")
        boundaries = [
            first + sentence["start_index"] for sentence in sentencex.get_sentence_boundaries("en", window)[1:]
        ]
        for boundary in boundaries:
            trailing_markup = _TRAILING_MARKUP_PATTERN.match(text, boundary, last)
            boundary = trailing_markup.end() if trailing_markup else boundary
            if _is_sentence_boundary(
                text[max(first, boundary - 24) : boundary].rstrip(), text[boundary : min(last, boundary + 8)].lstrip()
            ):
                yield boundary
        first = (
            last
            if first + len(window) == last
            else boundaries[-1]
            if boundaries and boundaries[-1] > first
            else first + len(window)
        )


def _is_sentence_boundary(before: str, after: str) -> bool:
    if not after or _NON_FINAL_PATTERN.search(before[-8:]) or _LIST_NUMBER_PATTERN.fullmatch(before):
        return False
    if not after[0].isupper() and _ABBREVIATION_PATTERN.search(before):
        return False
    if before.endswith(("」", "』")):  # In Japanese, a particle after a quotation continues the sentence.
        return after[0] not in "とっをがはの"
    return not after[0].islower() or bool(re.search(r"\w{4}[.!?]$", before))
