"""Compare answers by the cosine similarity of their sentence embeddings."""

import threading
from collections.abc import Sequence
from typing import Any, Self

from consensus.core.config import Settings
from consensus.core.errors import RowError
from consensus.core.relations import Pair, Relation
from consensus.semantics.judge import Judge, relate_by_rule

COSINE_THRESHOLD = 0.8
_CACHE_SIZE = 20_000


class EmbeddingJudge(Judge):
    """Embeds answers without the question, which would make any two short answers similar."""

    compares_values = True

    def __init__(self, name: str, device: str | None = None) -> None:
        self.name, self.models, self._device = f"embedding:{name}", {"embedding_model": name}, device
        self._vectors: dict[str, Any] = {}
        self._lock = threading.Lock()

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        return cls(settings.embedding_model, settings.device)

    def load(self) -> None:
        from consensus.inference.device import load_sentence_encoder

        self._model = load_sentence_encoder(self.models["embedding_model"], self._device)

    def relate(self, pairs: Sequence[Pair]) -> list[Relation | RowError]:
        with self._lock:
            if len(self._vectors) > _CACHE_SIZE:
                self._vectors.clear()
            if uncached := sorted({text for pair in pairs for text in pair[1:]} - self._vectors.keys()):
                vectors = self._model.encode(
                    uncached, batch_size=128, normalize_embeddings=True, show_progress_bar=False
                )
                self._vectors.update(zip(uncached, vectors, strict=True))
            return [relate_by_rule(pair) or self._relate_by_cosine(pair) for pair in pairs]

    def _relate_by_cosine(self, pair: Pair) -> Relation:
        cosine = min(max(float(self._vectors[pair.first] @ self._vectors[pair.second]), 0.0), 1.0)
        return Relation(round(cosine, 4), 1 - cosine, cosine >= COSINE_THRESHOLD)
