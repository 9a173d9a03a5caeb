"""The stage that generates a second model's samples."""

from collections.abc import Sequence

from consensus.backends.base import Backend
from consensus.core.config import Settings
from consensus.core.records import Meta, Record, SecondModelMeta, WorkingRecord, mark_failed, replace
from consensus.pipeline.model_pool import ModelPool
from consensus.pipeline.stages.generation import EarlyStopping, GenerationStage
from consensus.pipeline.stages.usage import sum_token_usage

_PROMPT_FIELDS = (
    "id",
    "question",
    "messages",
    "context",
    "choices",
    "answers",
    "extra",
    "kind",
    "labels",
    "request_options",
)


class SecondModelStage:
    def __init__(self, settings: Settings, model_pool: ModelPool) -> None:
        """`model_pool` is the second model's pool."""
        self._model_pool, self._sample_count = model_pool, settings.second_k
        self._generation_stage = GenerationStage(settings.copy_for_second_model(), model_pool)

    def generate_samples(self, records: Sequence[Record], is_concurrent: bool) -> list[Record]:
        backend = self._model_pool.backend
        # Setting `answer` skips the greedy reply.
        inputs = [
            WorkingRecord(**{name: getattr(r, name) for name in _PROMPT_FIELDS}, answer=r.answer or "") for r in records
        ]
        with self._model_pool.get_backend_lock(backend.batches_continuously or (is_concurrent and backend.is_remote)):
            results = self._generation_stage.generate_replies(
                backend, inputs, self._sample_count, EarlyStopping((), lambda _: [])
            )
        return [_add_second_samples(record, result, backend) for record, result in zip(records, results, strict=True)]


def _add_second_samples(record: Record, result: Record, backend: Backend) -> Record:
    if result.error:
        return mark_failed(record, f"the second model: {result.error}", result.retry)
    prompt, completion = sum_token_usage(result)
    second = SecondModelMeta(
        model=backend.model, revision=backend.revision, prompt_tokens=prompt, completion_tokens=completion
    )
    return replace(record, second_samples=result.samples, meta=record.meta | Meta(second=second))
