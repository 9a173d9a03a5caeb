"""The grading stage: labels each answer against the gold answers."""

from collections.abc import Sequence
from typing import Any
from zlib import crc32

from consensus.core.config import Settings
from consensus.core.errors import ConsensusError, RowError
from consensus.core.masking import map_selected
from consensus.core.records import FORMAT, Meta, Record, add_version, encode, mark_failed, replace
from consensus.pipeline.model_pool import ModelPool
from consensus.pipeline.provenance import (
    GRADER_VERSION,
    GradingProvenance,
    Provenance,
    find_stale_fields,
    format_version_key,
    get_explicit_provenance_fields,
    is_current,
)
from consensus.semantics.answers import get_comparable_answer, get_voted_sample
from consensus.semantics.grading import grade_by_entailment, grade_by_llm, grade_by_rule


class GradingStage:
    def __init__(self, settings: Settings, model_pool: ModelPool) -> None:
        self._settings, self._model_pool = settings, model_pool
        # If clustering uses no NLI model, the default grader does not load one either.
        self.strategy = settings.grader or ("entailment" if model_pool.selected_judge.tells_entailment else "match")
        nli = model_pool.selected_entailment_judge.name.removeprefix("nli:")
        models = {"judge": settings.judge_model or settings.model, "entailment": nli}
        self.name = f"{self.strategy}:{models[self.strategy]}" if self.strategy in models else self.strategy
        self.name += model_pool.get_template("judge").version_suffix if self.strategy == "judge" else ""
        self._expected_provenance = (
            GradingProvenance(grader=self.name).to_dict()
            if "grader" in get_explicit_provenance_fields(settings.explicit_fields)
            else {}
        )
        self.current_provenance: Provenance = {format_version_key(GRADER_VERSION[0]): GRADER_VERSION[1]}

    def should_grade(self, record: Record) -> bool:
        """A user's label is never replaced. A grader's label is kept until the answers or the grader change."""
        label_source = record.meta.get("correct")
        if record.answers is None or label_source == "user":
            return False
        if record.meta.get("graded") != _compute_checksum(record) or (record.vote and record.vote_correct is None):
            return True
        # Applying a policy to scored rows must not load a model, so outdated labels are kept.
        if label_source == self.name and self._settings.policy is None and not is_current(record.meta, *GRADER_VERSION):
            return True
        return bool(find_stale_fields(GradingProvenance(grader=label_source).to_dict(), self._expected_provenance))

    def predict_provenance(self, record: Record) -> Provenance:
        return self.current_provenance if self.should_grade(record) else {}

    def needs_model(self, record: Record) -> bool:
        return self.strategy in ("judge", "entailment") and not record.choices and self.should_grade(record)

    def load_models(self) -> None:
        if self.strategy == "entailment":
            _ = self._model_pool.entailment_judge
        elif self.strategy == "judge":
            if not (self._model_pool.has_explicit_model or self._settings.judge_model):
                raise ConsensusError("--grader judge needs a capable model; name it with --judge-model or --model")
            _ = self._model_pool.grading_backend

    def grade_records(self, records: Sequence[Record]) -> list[Record]:
        mask = [record.answer is not None and self.should_grade(record) for record in records]
        return map_selected(self._grade_batch, records, mask, records)

    def _grade_batch(self, records: list[Record]) -> list[Record]:
        answers = [replace(record, answer=get_comparable_answer(record)) for record in records]
        votes = [replace(record, answer=get_voted_sample(record)) for record in records if record.vote]
        verdicts = self._compute_verdicts(answers + votes)
        vote_verdicts = iter(verdicts[len(answers) :])
        return [
            self._set_verdict(record, verdict, next(vote_verdicts) if record.vote else False)
            for record, verdict in zip(records, verdicts, strict=False)
        ]

    def _set_verdict(self, record: Record, correct: bool | RowError, vote_correct: bool | RowError) -> Record:
        if isinstance(correct, RowError) or isinstance(vote_correct, RowError):
            error = next(verdict for verdict in (correct, vote_correct) if isinstance(verdict, RowError))
            return mark_failed(record, f"grading: {error}", error.retryable)
        # `meta` keeps a copy of the verdict, so that a later edit of `correct` is detected as the user's label.
        meta = add_version(record.meta, *GRADER_VERSION) | Meta(
            format=FORMAT, correct=self.name, verdict=correct, graded=_compute_checksum(record)
        )
        return replace(record, correct=correct, vote_correct=None if record.vote is None else vote_correct, meta=meta)

    def _compute_verdicts(self, records: Sequence[Record]) -> list[bool | RowError]:
        verdicts: list[Any] = [grade_by_rule(record, self.strategy) for record in records]
        return map_selected(self._grade_with_model, records, [verdict is None for verdict in verdicts], verdicts)

    def _grade_with_model(self, records: Sequence[Record]) -> list[bool | RowError]:
        if self.strategy == "judge":
            return grade_by_llm(self._model_pool.grading_backend, self._model_pool.get_template("judge"), records)
        return grade_by_entailment(self._model_pool.entailment_judge, records)


def _compute_checksum(record: Record) -> int:
    return crc32(encode((record.answer, record.answers, record.vote)))
