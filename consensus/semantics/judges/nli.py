"""Compare answers with an NLI model, conditioned on the question."""

import threading
from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Self

from consensus.core.config import Settings
from consensus.core.errors import RowError
from consensus.core.relations import Pair, Relation
from consensus.inference.detector.adapter import compute_checksum, find_adapter, read_metadata
from consensus.semantics.chunking import chunk_passages, select_best_relation
from consensus.semantics.judge import Judge, fill_missing_relations, relate_with_rules
from consensus.semantics.prefilter import prefilter_pairs

if TYPE_CHECKING:
    from consensus.inference.detector.detector import Detector
    from consensus.inference.nli.classifier import NLIClassifier

_CACHE_SIZE = 50_000
_QUESTION_HEAD_TOKENS, _QUESTION_TAIL_TOKENS = 24, 72
"""Tokens kept from each end of a long question. More would dominate the answers and increase latency."""


class NLIJudge(Judge):
    tells_entailment = compares_values = supports_zero_shot = True
    _grounding_model: str | Path | None = None

    def __init__(self, name: str, device: str | None = None, dtype: str | None = None) -> None:
        self.name, self.models, self._options = f"nli:{name}", {"nli_model": name}, (name, device, dtype)
        self._cache: dict[tuple[str, str], Relation | RowError] = {}
        self._lock = threading.Lock()
        """Early stopping for the next batch classifies pairs while the current batch is clustered."""
        self._truncate_cached = lru_cache(maxsize=4096)(self._truncate_question)

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        judge = cls(settings.nli_model, settings.device, settings.dtype)
        if settings.grounding_model and (path := find_adapter(settings.nli_model, settings.grounding_model)):
            read_metadata(path)  # Rejects an invalid file before any work.
            judge._grounding_model = settings.grounding_model
            judge.name += f"+grounding:{compute_checksum(path)}"
        return judge

    @cached_property
    def detector(self) -> Detector | None:
        from consensus.inference.detector.detector import Detector

        name, device, dtype = self._options
        return Detector(path, device, dtype) if (path := find_adapter(name, self._grounding_model)) else None

    @cached_property
    def classifier(self) -> NLIClassifier:
        from consensus.inference.nli.classifier import NLIClassifier

        classifier = NLIClassifier(*self._options)
        self.precision = classifier.precision
        return classifier

    def load(self) -> None:
        _ = self.classifier

    def warm_up(self) -> None:
        """Build the networks now instead of at the first comparison."""
        with self._lock:
            self.classifier.warm_up()
        _ = self.detector

    def relate(self, pairs: Sequence[Pair]) -> list[Relation | RowError]:
        return relate_with_rules(pairs, self._relate_with_prefilter)

    def _relate_with_prefilter(self, pairs: Sequence[Pair]) -> list[Relation | RowError]:
        prefiltered = (
            prefilter_pairs(pairs, self.classify_statements)
            if self.classifier.allows_approximation
            else [None] * len(pairs)
        )
        return fill_missing_relations(
            pairs,
            prefiltered,
            lambda unresolved: self.classify_statements([self.format_pair(pair) for pair in unresolved]),
        )

    def format_pair(self, pair: Pair) -> tuple[str, str]:
        """Return the premise and the hypothesis. Repeating the question in both is a third longer, with no gain."""
        return self.format_claim(pair.question, pair.first), f"Answer: {pair.second}"

    def format_claim(self, question: str, answer: str) -> str:
        return f"{self._truncate_cached(question)} Answer: {answer}"

    def check_support(self, claims: Sequence[tuple[str, str]]) -> list[Relation | RowError]:
        """Split each passage into chunks that fit the context window, and return the most supportive relation."""
        chunked_pairs = chunk_passages(claims, self.classifier.get_token_offsets, self.classifier.context_window)
        relations = iter(self.classify_statements([pair for claim_pairs in chunked_pairs for pair in claim_pairs]))
        return [select_best_relation([next(relations) for _ in claim_pairs]) for claim_pairs in chunked_pairs]

    def classify_statements(self, statements: Sequence[tuple[str, str]]) -> list[Relation | RowError]:
        """Classify (premise, hypothesis) pairs through the cache that clustering and all scores share."""
        with self._lock:
            uncached = [pair for pair in dict.fromkeys(statements) if pair not in self._cache]
            self._cache.update(zip(uncached, self.classifier.classify_pairs(uncached), strict=True))
            results = [self._cache[pair] for pair in statements]
            failures = {pair for pair in uncached if isinstance(self._cache[pair], RowError)}
            for stale in failures.union(islice(self._cache, max(0, len(self._cache) - _CACHE_SIZE))):
                del self._cache[stale]
        return results

    def clear_cache(self) -> None:
        self._cache.clear()

    def _truncate_question(self, question: str) -> str:
        token_offsets = self.classifier.get_token_offsets(question)
        if len(token_offsets) > _QUESTION_HEAD_TOKENS + _QUESTION_TAIL_TOKENS:
            question = (
                f"{question[: token_offsets[_QUESTION_HEAD_TOKENS]]} ... "
                f"{question[token_offsets[-_QUESTION_TAIL_TOKENS] :]}"
            )
        return f"{question}?" if question[-1:].isalnum() else question
