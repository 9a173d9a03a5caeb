"""Model access for scores that need more than the answer and the samples."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

from consensus.backends.base import Backend
from consensus.core.errors import ConsensusError, RowError
from consensus.core.masking import map_selected
from consensus.core.records import Record, ReplyInternals, get_internals, mark_failed, to_working_record
from consensus.core.requests import Prompt
from consensus.pipeline.model_pool import ModelPool
from consensus.pipeline.stages.generation import GenerationStage
from consensus.scores.evidence import Requirement
from consensus.scores.supervised import TrainedScore
from consensus.text.extraction.choices import CHOICE_LETTERS


class ModelAccess:
    def __init__(self, model_pool: ModelPool, generation_stage: GenerationStage) -> None:
        self._model_pool, self._generation_stage = model_pool, generation_stage
        self.get_template, self.compute_similarities = model_pool.get_template, model_pool.compute_similarities

    @property
    def backend(self) -> Backend:
        return self._model_pool.backend

    def capture_internals(self, records: Sequence[Record], needs: Sequence[Collection[Requirement]]) -> list[Record]:
        """Return `records` with the hidden states and attention that their scores require."""
        results, backend = list(records), self.backend
        extractors: dict[Requirement, tuple[str, Callable[[list[Record]], Sequence[Any]]]] = {
            Requirement.STATES: ("answer", lambda batch: self.compute_answer_internals(batch, backend)),
            Requirement.SAMPLE_STATES: (
                "samples",
                lambda batch: self._run_teacher_forcing(backend, batch, lambda r: r.samples or ()),
            ),
            Requirement.ATTENTION: (
                "attention",
                lambda batch: [self._compute_attention(backend, record) for record in batch],
            ),
        }
        for need, (field, extract) in extractors.items():
            mask = [need in required and not record.error for record, required in zip(results, needs, strict=True)]
            values = map_selected(extract, results, mask, [None] * len(results))
            results = list(map(partial(_set_internals_field, field), results, values, strict=True))
        return results

    def load_feature_extractor(self, trained_score: TrainedScore, tuned: bool = False) -> Backend:
        """Return the local model that a learned score was trained on, with its adapter if `tuned`."""
        feature_extractor = self._model_pool.load_feature_extractor(trained_score.reader, trained_score.chat)
        if feature_extractor.revision != trained_score.revision:
            raise ConsensusError(
                f"{trained_score.name} was trained on another revision of {trained_score.reader}; train it again"
            )
        return self._model_pool.load_adapter(feature_extractor, trained_score.directory) if tuned else feature_extractor

    def compute_answer_internals(
        self, records: Sequence[Record], feature_extractor: Backend, temperatures: Sequence[float] = ()
    ) -> list[ReplyInternals | RowError]:
        """Return each answer's internals: those captured during generation, else from teacher forcing."""
        is_answering_model = feature_extractor is self._model_pool.selected_backend and not temperatures
        captured = [get_internals(record).answer if is_answering_model else None for record in records]

        def read_answers(batch: list[Record]) -> list[Any]:
            results = self._run_teacher_forcing(
                feature_extractor, batch, lambda record: [record.answer or ""], temperatures
            )
            return [result if isinstance(result, RowError) else result[0] for result in results]

        return map_selected(read_answers, records, [inner is None for inner in captured], captured)  # type: ignore[arg-type]

    def _run_teacher_forcing(
        self,
        reader: Any,
        records: Sequence[Record],
        get_replies: Callable[[Record], Sequence[str]],
        temperatures: Sequence[float] = (),
    ) -> list[list[ReplyInternals] | RowError]:
        def read_batch(indices: list[int]) -> Any:
            texts = [
                [_to_generated_text(records[index], text) for text in get_replies(records[index])] for index in indices
            ]
            return reader.engine.run_teacher_forcing([prompts[index] for index in indices], texts, temperatures)

        prompts: list[Any] = list(map(self._build_prompt, records))
        return map_selected(read_batch, range(len(prompts)), [isinstance(p, Prompt) for p in prompts], prompts)

    def _compute_attention(self, reader: Any, record: Record) -> Any:
        prompt, answer = self._build_prompt(record), get_internals(record).answer
        reply_text = "".join(answer.tokens if answer else ()).strip()
        return prompt if isinstance(prompt, RowError) else reader.engine.compute_attention_weights(prompt, reply_text)

    def _build_prompt(self, record: Record) -> Prompt | RowError:
        template = self._generation_stage.find_original_template(record)
        return template if isinstance(template, RowError) else template.render_prompt(record)


def _set_internals_field(field: str, record: Record, value: Any) -> Record:
    if isinstance(value, RowError):
        return mark_failed(record, str(value), value.retryable)
    if value is None:
        return record
    return to_working_record(record, internals=get_internals(record)._replace(**{field: value}))


def _to_generated_text(record: Record, answer: str) -> str:
    """Return the text that the model generated: an option's letter, where the record stores the option's text."""
    is_option = record.kind == "choice" and answer in (record.choices or ())
    return CHOICE_LETTERS[(record.choices or []).index(answer)] if is_option else answer
