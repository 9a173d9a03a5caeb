"""The job task that only grades answers."""

import math
from collections.abc import Iterable, Iterator, Sequence

from consensus.core.config import Settings
from consensus.core.errors import ConsensusError, RowError
from consensus.core.records import Record, replace
from consensus.data.cells import parse_decimal
from consensus.pipeline.model_pool import ModelPool, ResourceRequirements
from consensus.pipeline.provenance import Provenance
from consensus.pipeline.stages.grading import GradingStage


class GradingTask:
    command = "grade"
    needs_question = False

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.model_pool = ModelPool(settings)
        self._grader = GradingStage(settings, self.model_pool)
        self.current_provenance = self._grader.current_provenance

    def predict_provenance(self, record: Record) -> Provenance:
        return self._grader.predict_provenance(record)

    def validate_inputs(self, records: Iterable[Record]) -> ResourceRequirements:
        requirements, has_valid_row, has_gradable_row = ResourceRequirements(), False, False
        for record in records:
            has_valid_row = has_valid_row or not record.error
            if record.answer is not None and record.answers is not None:
                has_gradable_row, requirements.needs_grader = (
                    True,
                    requirements.needs_grader or self._grader.needs_model(record),
                )
        if has_valid_row and not has_gradable_row:
            raise ConsensusError(
                "grading requires answer (the model's) and answers (the references), but no row has both; see --column"
            )
        return requirements

    def load_models(self, requirements: ResourceRequirements) -> int:
        if requirements.needs_grader:
            self._grader.load_models()
        return self.settings.batch_size or 256

    def score_batches(self, batches: Iterable[Sequence[Record]]) -> Iterator[list[Record]]:
        for batch in batches:
            yield self._grader.grade_records(
                [record if record.error else self._prepare_record(record) for record in batch]
            )

    def _prepare_record(self, record: Record) -> Record:
        """Set the record's kind and restore a user-supplied confidence, so that `evaluate` can read the output."""
        record = replace(record, kind=self.settings.kind or record.kind or ("choice" if record.choices else None))
        try:
            input_confidence = parse_decimal(record.extra.get("input_confidence"), "confidence")
        except RowError:
            return record
        return (
            record
            if math.isnan(input_confidence) or record.confidence_by
            else replace(record, confidence=input_confidence)
        )
