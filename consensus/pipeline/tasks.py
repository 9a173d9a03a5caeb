"""The task that `score` and `serve` run: an estimator, or a policy applied to a table of confidences."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from consensus.core.config import Settings
from consensus.core.errors import ConsensusError
from consensus.core.records import Record, mark_failed, replace
from consensus.data.columns import INPUT_FIELDS
from consensus.pipeline.estimator import Estimator
from consensus.pipeline.model_pool import ModelPool, ResourceRequirements
from consensus.pipeline.provenance import Provenance, read_provenance

if TYPE_CHECKING:
    from consensus.pipeline.stages.decision import DecisionStage


def create_scoring_task(options: dict[str, Any]) -> Estimator | TablePolicyTask:
    if options.get("policy"):
        from consensus.pipeline.stages.decision import DecisionStage

        if (decision_stage := DecisionStage(options["policy"])).policy.is_for_tables:
            return TablePolicyTask(decision_stage, options)
    return Estimator(**options)


class TablePolicyTask:
    command = "score"
    needs_question = False

    def __init__(self, decision_stage: DecisionStage, options: dict[str, Any]) -> None:
        column = options.get("column") or {}
        self._decision_stage = decision_stage
        self._score_columns = {field: header for field, header in column.items() if field not in INPUT_FIELDS}
        input_columns = {field: header for field, header in column.items() if field in INPUT_FIELDS}
        self.settings = Settings.from_options(**options | {"column": input_columns})
        self.model_pool = ModelPool(self.settings)
        self.current_provenance: Provenance = {}

    def predict_provenance(self, record: Record) -> Provenance:
        return self.current_provenance

    def validate_inputs(self, records: Iterable[Record]) -> ResourceRequirements:
        has_scores, reason = False, None
        for record in records:
            self._decision_stage.check_provenance(read_provenance(record.meta))
            if not has_scores:
                [parsed] = self._parse_scores([record])
                has_scores, reason = not parsed.error, reason or parsed.error
        if reason and not has_scores:
            raise ConsensusError(reason)
        return ResourceRequirements()

    def load_models(self, requirements: ResourceRequirements) -> int:
        return self.settings.batch_size or 4096

    def score_batches(self, batches: Iterable[Sequence[Record]]) -> Iterator[list[Record]]:
        return (self._decision_stage.apply_policy(self._parse_scores(batch)) for batch in batches)

    def _parse_scores(self, records: Sequence[Record]) -> list[Record]:
        """Parse the table's score columns into `confidence_by`. A batch with an invalid cell is bisected to find it."""
        from consensus.data.score_table_builder import build_table_from_rows
        from consensus.policy.policy import get_input_matrix

        if all(record.confidence_by or record.error for record in records):
            return list(records)
        policy = self._decision_stage.policy
        rows = [{name.removeprefix("input_"): cell for name, cell in r.extra.items()} | r.extra for r in records]
        try:
            table = build_table_from_rows(
                "the input",
                rows,
                ["this row"] * len(rows),
                self._score_columns,
                self._decision_stage.columns,
                bool(policy.scales),
            )
        except ConsensusError as error:
            if len(records) == 1:
                return [mark_failed(records[0], str(error).removeprefix("this row: "))]
            return self._parse_scores(records[: len(records) // 2]) + self._parse_scores(records[len(records) // 2 :])
        return [
            record
            if record.confidence_by or record.error
            else replace(
                record,
                confidence_by={
                    name: None if math.isnan(x) else x for name, x in zip(policy.inputs, scores, strict=True)
                },
                correct=record.correct if record.correct is not None or math.isnan(label) else bool(label),
            )
            for record, scores, label in zip(
                records, get_input_matrix(table, policy.inputs).tolist(), table.correct.tolist(), strict=True
            )
        ]
