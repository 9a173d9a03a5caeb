"""Lexical retrieval of the sentences that are relevant to a claim."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from consensus.text.extraction.claims import Claim
from consensus.text.segmentation import chunk_sentence, find_sentence_spans
from consensus.text.stemming import extract_stems
from consensus.text.structured import extract_json_fields

_MAX_SENTENCES = 3
_MAX_CHARACTERS = 600
_JSON_STRING_PREFIX_PATTERN = re.compile(r'(?:"[^"]*"\s*:\s*)?"')
_MAX_CANDIDATES = 12
_LARGE_CONTEXT_LENGTH = 50_000
_BACKGROUND_WEIGHT = 0.2
"""The weight of a word of the question or of the claim's lead-in, relative to a word of the claim."""


class Excerpt(NamedTuple):
    passage: int
    start: int
    end: int
    text: str
    stems: frozenset[str]


class SentenceIndex:
    """An inverted index of a context or a sample. It has no IDF, so unrelated passages do not change a result."""

    def __init__(self, passages: Sequence[str]) -> None:
        self.passages = passages
        self._excerpts = [
            Excerpt(number, start, end, text, frozenset(extract_stems(text)))
            for number, passage in enumerate(passages)
            for start, end, text in _split_passage(passage)
        ]
        self._postings: dict[str, list[int]] = {}
        self.stems: list[set[str]] = [set() for _ in passages]
        for index, excerpt in enumerate(self._excerpts):
            self.stems[excerpt.passage] |= excerpt.stems
            for stem in excerpt.stems:
                self._postings.setdefault(stem, []).append(index)

    def retrieve_evidence(self, claim: Claim, question: str, is_main_claim: bool = False) -> list[Excerpt]:
        return list(self.iter_evidence(claim, question, is_main_claim))

    def iter_evidence(self, claim: Claim, question: str, is_main_claim: bool) -> Iterator[Excerpt]:
        """Yield the best sentence first. Each further sentence covers the most words that are still uncovered."""
        weights = dict.fromkeys(
            extract_stems(question) + extract_stems(claim.antecedent), 1.0 if is_main_claim else _BACKGROUND_WEIGHT
        )
        weights |= dict.fromkeys(extract_stems(claim.text), 1.0)
        overlaps: dict[int, float] = {}
        for stem, weight in weights.items():
            for index in self._postings.get(stem, ()):
                overlaps[index] = overlaps.get(index, 0) + weight
        candidates = sorted(sorted(overlaps), key=overlaps.__getitem__, reverse=True)[:_MAX_CANDIDATES]
        uncovered = {stem for stem, weight in weights.items() if weight == 1}
        background = weights.keys() - uncovered
        selected: list[int] = []
        remaining_characters = _MAX_CHARACTERS

        def compute_gain(index: int) -> float:
            _, _, _, text, stems = self._excerpts[index]
            is_adjacent = index - 1 in selected or index + 1 in selected
            coverage = len(stems & uncovered) + _BACKGROUND_WEIGHT * len(stems & background)
            return coverage + is_adjacent / 4 - len(text) / 4000

        while candidates and len(selected) < _MAX_SENTENCES:
            best = max(candidates, key=compute_gain)
            if selected and compute_gain(best) < 0.8:
                break
            yield self._excerpts[best]
            selected.append(best)
            _, _, _, text, stems = self._excerpts[best]
            remaining_characters -= len(text)
            uncovered -= stems
            background -= stems
            candidates = [
                index
                for index in candidates
                if index != best and len(self._excerpts[index].text) <= remaining_characters
            ]


def get_sentence_index(passages: tuple[str, ...]) -> SentenceIndex:
    """Return an index of `passages`. Rows that share a context share its index; few large ones are kept."""
    return (_build_small_index if sum(map(len, passages)) < _LARGE_CONTEXT_LENGTH else _build_large_index)(passages)


_build_small_index, _build_large_index = (lru_cache(maxsize)(SentenceIndex) for maxsize in (256, 2))


def build_premise(excerpts: Sequence[Excerpt]) -> str:
    return " ".join(text if text[-1] in '.!?。"”' else f"{text}." for *_, text, _ in sorted(excerpts))


def _split_passage(passage: str) -> Iterator[tuple[int, int, str]]:
    """Yield the span and text of each sentence. In JSON, each short field that is not null is one sentence."""
    fields = extract_json_fields(passage)
    for field in fields:
        if len(text := str(field)) <= 200 and field.value is not None:
            yield field.start, field.end, text
    for field in fields:
        if len(str(field)) > 200:
            # The escaped text is split, so that the offsets refer to the passage.
            opening = _JSON_STRING_PREFIX_PATTERN.match(passage, field.start)
            start = opening.end() if opening else field.start
            yield from _iter_sentences(passage[: field.end - 1].replace("\\n", " \n").replace('\\"', ' "'), start)
    if not fields:
        yield from _iter_sentences(passage, 0)


def _iter_sentences(text: str, offset: int) -> Iterator[tuple[int, int, str]]:
    for sentence in find_sentence_spans(text, offset):
        yield from ((start, end, text[start:end]) for start, end in chunk_sentence(text, *sentence) if start < end)
