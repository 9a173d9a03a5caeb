"""The model interface available to methods declared with `asks=True`."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from consensus.backends.base import Backend
from consensus.core.errors import RowError
from consensus.core.records import Record, ReplyInternals
from consensus.data.templates import EvaluationTemplate


class ModelProvider(Protocol):
    @property
    def backend(self) -> Backend: ...

    @property
    def get_template(self) -> Callable[[str], EvaluationTemplate]: ...

    @property
    def compute_similarities(self) -> Callable[[Sequence[tuple[str, str]]], list[float]]: ...

    def load_feature_extractor(self, trained_score: Any, tuned: bool = False) -> Backend: ...

    def compute_answer_internals(
        self, records: Sequence[Record], feature_extractor: Backend, temperatures: Sequence[float] = ()
    ) -> list[ReplyInternals | RowError]: ...
