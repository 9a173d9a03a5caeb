"""Converts a question, its passages and an answer to the detector's inputs.

Each input is `[CLS] passages Question: question [SEP] answer [SEP]`. A long answer is split into several windows, and
each window gets the chunks of the passages that are most relevant to it.
"""

import json
import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from consensus.inference.detector.features import (
    MAX_MATCH_LENGTH,
    NumberOrigin,
    classify_numbers,
    compute_match_lengths,
)
from consensus.inference.detector.packing import TokenIds, select_chunks

CONTEXT_TOKENS, MAX_QUESTION_TOKENS, MAX_ANSWER_TOKENS = 512, 96, 400
FEATURE_SIZES = (2 * (MAX_MATCH_LENGTH + 1), 3, len(NumberOrigin) + 1)
"""The number of values of each feature channel: n-gram match, boundary and number origin."""
_LINE_START, _AFTER_OMISSION = 1, 2
"""Boundary features. The tokenizer discards line breaks, which delimit the rows of a table."""
_MIN_CHUNK_TOKENS, _MAX_CHUNK_TOKENS = 40, 128
_SEGMENT_END = re.compile(r"\. |! |\? |\n|。|\}, ?|</tr>")
_JSON_ESCAPES = re.compile(r"(?:\\u[0-9a-fA-F]{4})+|\\n")


class GroundingInput(NamedTuple):
    question: str
    passages: Sequence[str]
    """Numbered from 1 if there are several, so that citation numbers can be checked."""
    answer: str
    background: Sequence[str] = ()
    """Other texts that count as support, such as the system prompt and the user's earlier turns."""


class Window(NamedTuple):
    features: NDArray[np.int32]
    """[channel, token]: the token ids, then the channels of `FEATURE_SIZES`."""
    offsets: NDArray[np.int32]
    """[answer token, 2]: character offsets in the answer. These tokens precede the final separator."""


class _TokenizedText(NamedTuple):
    ids: TokenIds
    boundaries: NDArray[np.int64]
    offsets: NDArray[np.int32]
    segment_ends: list[int]
    """The token index at which each sentence, line or record ends. No segment exceeds `_MAX_CHUNK_TOKENS`."""


class _Chunk(NamedTuple):
    ids: TokenIds
    boundaries: NDArray[np.int64]
    text: str
    header: int
    """The index of the first chunk of the same passage."""


class WindowEncoder:
    def __init__(self, tokenizer_path: str) -> None:
        self._tokenizer = Tokenizer.from_file(tokenizer_path)
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._cls, self._sep = self._tokenizer.encode("").ids
        names = [re.escape(token.content[1:]) for token in self._tokenizer.get_added_tokens_decoder().values()]
        self._special_token_start = re.compile(rf"\[(?={'|'.join(names)})")
        self._tokenize = lru_cache(maxsize=1024)(self._tokenize_uncached)

    def encode(self, item: GroundingInput, context_tokens: int = CONTEXT_TOKENS) -> list[Window]:
        """Return windows that cover every token of the answer, each with at most `context_tokens` of context."""
        texts = list(item.passages)
        if len(texts) > 1:
            texts = [f"Passage {number}: {text}" for number, text in enumerate(texts, 1)]
        question = self._tokenize(f"Question: {item.question}" if item.question else "").ids
        if len(question) > MAX_QUESTION_TOKENS:
            texts.append(item.question)
            question = np.concatenate([question[:2], question[2 - MAX_QUESTION_TOKENS :]])
        chunks: list[_Chunk] = []
        for text in [*texts, *item.background]:
            chunks += self._split_passage(text, len(chunks))
        chunk_ids, headers = [chunk.ids for chunk in chunks], [chunk.header for chunk in chunks]

        answer, windows = self._tokenize(item.answer), []
        for start, end in _split_answer(answer.segment_ends):
            ids, offsets = answer.ids[start:end], answer.offsets[start:end]
            edges = [start, *(edge for edge in answer.segment_ends if start < edge <= end)]
            sentences = [answer.ids[first:last] for first, last in pairwise(edges)]
            selected = select_chunks(chunk_ids, headers, [*sentences, question], context_tokens)
            prefix = np.concatenate([[self._cls], *(chunk_ids[index] for index in selected), question, [self._sep]])
            features = np.zeros((1 + len(FEATURE_SIZES), len(prefix) + len(ids) + 1), np.int32)
            features[0] = np.concatenate([prefix, ids, [self._sep]])
            _, matches, boundaries, origins = features[:, len(prefix) : -1]
            features[1, : len(prefix)], matches[:] = compute_match_lengths(prefix, ids)
            matches += MAX_MATCH_LENGTH + 1
            boundaries[:], position = answer.boundaries[start:end], 1
            for previous, index in pairwise([-1, *selected]):
                features[2, position : position + len(chunk_ids[index])] = chunks[index].boundaries
                if index not in (previous + 1, headers[index]):
                    features[2, position] = _AFTER_OMISSION
                position += len(chunk_ids[index])
            context = " ".join(chunks[index].text for index in selected)
            answer_start = int(offsets[0, 0])
            answer_text = item.answer[answer_start : offsets[-1, 1]]
            for first, last, origin in classify_numbers(context, item.question, answer_text):
                origins[find_overlapping_tokens(offsets, answer_start + first, answer_start + last)] = origin
            windows.append(Window(features, offsets))
        return windows

    def _split_passage(self, text: str, first_index: int) -> list[_Chunk]:
        if "\\" in text:
            text = _JSON_ESCAPES.sub(lambda match: json.loads(f'"{match[0]}"').encode(errors="replace").decode(), text)
        ids, boundaries, offsets, segment_ends = self._tokenize(text)
        return [
            _Chunk(ids[start:end], boundaries[start:end], text[offsets[start, 0] : offsets[end - 1, 1]], first_index)
            for start, end in _merge_segments(segment_ends, _MIN_CHUNK_TOKENS)
        ]

    def _tokenize_uncached(self, text: str) -> _TokenizedText:
        # The vocabulary itself contains "[SEP]". Replacing its bracket keeps it as text, and preserves the offsets.
        encoding = self._tokenizer.encode(self._special_token_start.sub("(", text), add_special_tokens=False)
        offsets = np.fromiter(chain.from_iterable(encoding.offsets), np.int32).reshape(-1, 2)
        length = len(offsets)
        boundaries = np.zeros(length + 1, np.int64)
        line_starts = [0, *(match.end() for match in re.finditer(r"\n\s*", text))]
        boundaries[np.searchsorted(offsets[:, 1], line_starts, side="right")] = _LINE_START
        edges = np.searchsorted(offsets[:, 1], [match.end() for match in _SEGMENT_END.finditer(text)], side="right")
        ends = [
            min(position + _MAX_CHUNK_TOKENS, end)
            for start, end in pairwise([0, *edges.tolist(), length])
            for position in range(start, end, _MAX_CHUNK_TOKENS)
        ]
        return _TokenizedText(np.array(encoding.ids, np.int64), boundaries[:length], offsets, ends)


def find_overlapping_tokens(offsets: NDArray[np.int32], start: int, end: int) -> NDArray[np.bool_]:
    """Return a mask of the tokens that overlap the characters from `start` to `end`."""
    return (offsets[:, 0] < end) & (start < offsets[:, 1])


def _merge_segments(segment_ends: Sequence[int], min_length: int) -> list[tuple[int, int]]:
    edges = [0]
    for end in segment_ends:
        if end - edges[-1] >= min_length or end == segment_ends[-1]:
            edges.append(end)
    return list(pairwise(edges))


def _split_answer(segment_ends: Sequence[int]) -> list[tuple[int, int]]:
    if segment_ends and segment_ends[-1] <= MAX_ANSWER_TOKENS:
        return [(0, segment_ends[-1])]
    return _merge_segments(segment_ends, MAX_ANSWER_TOKENS - _MAX_CHUNK_TOKENS)
