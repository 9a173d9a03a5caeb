"""Invalidates each record's stale results, and determines which stages it still needs."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from consensus.core.errors import ConsensusError
from consensus.core.records import (
    FORMAT,
    Message,
    Meta,
    Question,
    Record,
    clear_comparisons,
    compute_digest,
    is_stopped_before_sampling,
    mark_failed,
    replace,
)
from consensus.pipeline.model_pool import ModelPool, ResourceRequirements
from consensus.pipeline.provenance import (
    GENERATION_FIELDS,
    SCORING_STAGES,
    AnswerProvenance,
    ComparisonProvenance,
    Provenance,
    SamplingProvenance,
    SecondModelProvenance,
    SelfEvaluationProvenance,
    find_stale_fields,
    format_version_key,
    get_explicit_provenance_fields,
    read_provenance,
)
from consensus.pipeline.stages.generation import GenerationStage, check_form
from consensus.pipeline.stages.grading import GradingStage
from consensus.pipeline.stages.scoring import ScoringStage
from consensus.scores.evidence import INTERNALS_REQUIREMENTS, JUDGE_REQUIREMENTS, Requirement
from consensus.semantics.answers import has_choices
from consensus.semantics.claims.conversation import get_passages

if TYPE_CHECKING:
    from consensus.pipeline.stages.decision import DecisionStage

log = logging.getLogger("consensus")

_INPUT_FIELDS = (*Question.__struct_fields__, "labels", "passage_ends", "request_options")
_PER_RUN_META_KEYS = frozenset({"line", "policy"})


class Planner:
    def __init__(
        self,
        model_pool: ModelPool,
        generation_stage: GenerationStage,
        scoring_stage: ScoringStage,
        grading_stage: GradingStage,
        decision_stage: DecisionStage | None,
    ) -> None:
        self.model_pool, self.generation_stage, self.scoring_stage, self.grading_stage = (
            model_pool,
            generation_stage,
            scoring_stage,
            grading_stage,
        )
        self.decision_stage, self._selection, settings = (
            decision_stage,
            scoring_stage.selection,
            generation_stage.settings,
        )
        self._explicit_fields = get_explicit_provenance_fields(
            settings.explicit_fields | ({"model"} if model_pool.has_explicit_model else set())
        )
        methods = [
            method
            for method in self._selection.methods
            if method.name in (self._selection.sufficient_names or [method.name])
        ]
        self.current_provenance = {format_version_key(method.name): method.version for method in methods}
        """The current version of each score that every row must have."""

    def validate_inputs(self, records: Iterable[Record]) -> ResourceRequirements:
        """Validate `records` and return the models that they require, without loading any."""
        requirements, distinct_inputs, resampled_counts, imported_count, columns = (
            ResourceRequirements(),
            set(),
            Counter[str](),
            0,
            None,
        )
        for stored in filter(self._can_process, records):
            record = self.invalidate_stale_fields(stored)
            if stored.sampled_by and not record.sampled_by:
                stale_fields = [field for field in self._find_stale_fields(stored) if field in GENERATION_FIELDS]
                resampled_counts[
                    f"their {stale_fields[0]} differs from the one given" if stale_fields else "they lack samples"
                ] += 1
            if will_generate := self.needs_generation(record):
                self._require_model(stored)
                requirements.prompt_fingerprints.add(self.generation_stage.get_template(record).fingerprint)
            imported_count += record.meta.get("samples") == "user"
            if self.decision_stage:
                self.decision_stage.check_provenance(self.predict_provenance(record))
                columns = (columns or set()) | record.extra.keys()
            available_inputs = self.scoring_stage.get_available_inputs(record, will_generate)
            distinct_inputs.add(
                available_inputs | {Requirement.SAMPLES}
                if is_stopped_before_sampling(record.meta)
                else available_inputs
            )
            plan = self.scoring_stage.plan_scores(record, available_inputs)
            requirements.needs_self_evaluation = (
                requirements.needs_self_evaluation
                or Requirement.MODEL in plan.requirements
                or bool(INTERNALS_REQUIREMENTS & plan.requirements)
            )
            for learned in (method.trained_score for method in plan.model_methods if method.trained_score):
                learned.check_provenance(*self.get_answer_source(record, will_generate))
                requirements.needs_feature_extractor = True
            requirements.needs_judge = requirements.needs_judge or (
                self.scoring_stage.needs_judge(record, plan, will_generate)
                and "language" not in self.scoring_stage.get_judge_meta(record)
            )
            requirements.needs_second_model = requirements.needs_second_model or self.needs_second_model(record)
            requirements.needs_grader = requirements.needs_grader or self.grading_stage.needs_model(record)
        if self.decision_stage and columns is not None:
            self.decision_stage.require_columns(columns)
        if imported_count and "model" in self.model_pool.settings.explicit_fields:
            log.info(f"{imported_count:,} rows have imported samples, so none are generated for them")
        for note in self._selection.validate_requirements(distinct_inputs):
            log.warning(note)
        for reason, count in resampled_counts.items():
            log.warning(f"sampling {count:,} scored rows again, since {reason}")
        return requirements

    def invalidate_stale_fields(self, record: Record) -> Record:
        """Return `record` with its `kind` set and the fields that are stale under these settings cleared."""
        if not self._can_process(record):
            return record
        kind = self.generation_stage.get_kind(record)
        if record.kind:  # Only a previously processed record has a kind.
            stale_fields = self._find_stale_fields(record)
            if GENERATION_FIELDS.intersection(stale_fields) or (record.sampled_by and self.needs_generation(record)):
                record = _clear_generated_fields(record)
            elif stale_fields:
                record = self._clear_stale_scores(record, stale_fields)
        meta = record.meta.copy()
        for name in _PER_RUN_META_KEYS.intersection(meta):
            del meta[name]  # type: ignore[misc]
        if record.messages:
            meta["system"] = _hash_system_prompt(record.messages)
        record = replace(record, kind=kind, error=None, retry=False, decision=None, meta=meta)
        if meta.get("samples") == "user" and "k" in self._explicit_fields:
            return _truncate_samples(record, self.generation_stage.settings.k)
        return check_form(record) if meta.get("samples") == "model" else record

    def needs_generation(self, record: Record) -> bool:
        if record.samples is not None or record.answer is None:
            return record.samples is None
        if not self._selection.needs_samples or (self.decision_stage and self.decision_stage.can_skip_sampling(record)):
            return False
        # These inputs suffice to score an imported answer, unless the user names the model that generated it.
        has_evidence = get_passages(record) is not None or record.choice_probs is not None or record.second_samples
        is_checked = bool(has_evidence) and not record.sampled_by and not self.model_pool.has_explicit_model
        return self._selection.explicitly_needs_samples or not is_checked

    def get_answer_source(self, record: Record, will_generate: bool = False) -> tuple[str | None, str]:
        """Return the name of the model behind the answer, if it is known, and the prompt's fingerprint."""
        if sampling := record.meta.get("sampling"):
            return sampling["model"], sampling["prompt"]
        is_named = self.model_pool.has_explicit_model or (will_generate and record.answer is None)
        logged = record.extra.get("model")
        model = self.model_pool.selected_backend.model if is_named else logged if isinstance(logged, str) else None
        return model, self.generation_stage.get_template(record).fingerprint

    def needs_second_model(self, record: Record) -> bool:
        return (
            bool(self.model_pool.second_model_pool)
            and not record.second_samples
            and Requirement.SECOND in self._selection.requirements
        )

    def predict_provenance(self, record: Record) -> Provenance:
        """Predict the provenance of a record without stale fields, as far as is known without loading a model."""
        will_generate, provenance = (
            self.needs_generation(record),
            read_provenance(record.stored_meta, record.confidence_by),
        )
        provenance = AnswerProvenance(answer="greedy" if will_generate else "majority").to_dict() | provenance
        provenance |= AnswerProvenance(source="records").to_dict()
        if will_generate:
            samples = "drawn" if self._selection.needs_samples else None
            provenance |= (
                self.generation_stage.predict_provenance(record) | SamplingProvenance(samples=samples).to_dict()
            )
        elif record.samples:
            provenance = SamplingProvenance(k=len(record.samples)).to_dict() | provenance
        if self.needs_second_model(record):
            provenance |= self._get_second_model_provenance()
        elif record.second_samples:
            provenance = SecondModelProvenance(second_model="imported").to_dict() | provenance
            provenance |= SecondModelProvenance(second_k=len(record.second_samples)).to_dict()
        plan = self.scoring_stage.plan_scores(record, self.scoring_stage.get_available_inputs(record, will_generate))
        if self.scoring_stage.needs_judge(record, plan, will_generate):
            provenance |= self.scoring_stage.get_judge_meta(record)
        if Requirement.MODEL in plan.requirements:
            provenance |= SelfEvaluationProvenance(assessor=self.model_pool.selected_backend.model).to_dict()
        return provenance | {
            format_version_key(method.name): method.version for method in (*plan.evidence_methods, *plan.model_methods)
        }

    def _get_second_model_provenance(self) -> Provenance:
        settings = self.generation_stage.settings
        return SecondModelProvenance(second_model=settings.second_model, second_k=settings.second_k).to_dict()

    def _find_stale_fields(self, record: Record) -> list[str]:
        stored, model_pool = read_provenance(record.stored_meta, record.confidence_by), self.model_pool
        expected = AnswerProvenance(kind=self.generation_stage.get_kind(record)).to_dict()
        if record.sampled_by and GENERATION_FIELDS & self._explicit_fields:
            expected |= self.generation_stage.predict_provenance(record, self._explicit_fields)
            if (
                "revision" in self._explicit_fields & stored.keys()
                and model_pool.selected_backend.model == record.sampled_by
            ):
                with suppress(ConsensusError):  # Rescoring must work when the model is unavailable.
                    expected |= AnswerProvenance(revision=model_pool.selected_backend.revision).to_dict()
        if "assessor" in stored and "assessor" in self._explicit_fields:
            expected |= SelfEvaluationProvenance(assessor=model_pool.selected_backend.model).to_dict()
        if "second" in record.meta and model_pool.second_model_pool:
            expected |= {
                field: value
                for field, value in self._get_second_model_provenance().items()
                if field in self._explicit_fields
            }
        # Under a policy, a score at the version that the policy was calibrated on is never stale.
        pinned = self.decision_stage.versions if self.decision_stage else {}
        expected |= {
            field: version
            for field, version in self.current_provenance.items()
            if stored.get(field) != pinned.get(field, version)
        }
        if not has_choices(record) and self._should_replace_judge(record, find_stale_fields(stored, expected)):
            expected |= ComparisonProvenance(meaning=model_pool.select_judge(record).name).to_dict()
        return find_stale_fields(stored, expected)

    def _should_replace_judge(self, record: Record, stale_fields: list[str]) -> bool:
        """The default judge replaces a stored one, unless this run needs no comparisons."""
        if "meaning" in self._explicit_fields:
            return True
        available_inputs = self.scoring_stage.get_available_inputs(record)
        if (
            self._selection.sufficient_names is not None
            and not stale_fields
            and not self.scoring_stage.plan_scores(record, available_inputs).requirements
        ):
            return False
        return bool(self._selection.get_plan(available_inputs).requirements & JUDGE_REQUIREMENTS)

    def _clear_stale_scores(self, record: Record, stale_fields: list[str]) -> Record:
        stages = [stage for stage in SCORING_STAGES if set(stage.get_keys()).intersection(stale_fields)]
        if SecondModelProvenance in stages:
            record = replace(record, second_samples=None)
        valid_scores = {
            name: score
            for name, score in record.confidence_by.items()
            if format_version_key(name) not in stale_fields
            and not any(s.affects_score(name, self._selection.method_by_name) for s in stages)
        }
        if ComparisonProvenance not in stages:
            return replace(record, confidence_by=valid_scores)
        return _clear_majority_answer(replace(clear_comparisons(record), confidence_by=valid_scores))

    def _can_process(self, record: Record) -> bool:
        """A failed record is retried, unless it could not be parsed or needs sampling from an unknown model."""
        if not record.error:
            return True
        return bool(record.kind) and (self.model_pool.has_explicit_model or not self.needs_generation(record))

    def _require_model(self, record: Record) -> None:
        sampled_by = record.sampled_by
        if (record.answer is not None or sampled_by) and not self.model_pool.can_use_model(sampled_by):
            raise ConsensusError(
                f"row {record.id} has an answer and needs samples, which must come from the model that gave it; "
                f"name it with --model{f' ({sampled_by})' if sampled_by else ''}"
            )


def _hash_system_prompt(messages: Sequence[Message]) -> str:
    texts = [" ".join(message["content"].split()) for message in messages if message["role"] in ("system", "developer")]
    return f"{compute_digest(texts):016x}"[:8] if texts else "none"


def _truncate_samples(record: Record, count: int) -> Record:
    samples = record.samples or []
    if len(samples) < count:
        return mark_failed(record, f"the row has {len(samples)} samples, and k is {count}")
    if len(samples) == count:
        return record
    logprobs = record.sample_logprobs and record.sample_logprobs[:count]
    record = replace(clear_comparisons(record), samples=samples[:count], sample_logprobs=logprobs, confidence_by={})
    return _clear_majority_answer(record)


def _clear_majority_answer(record: Record) -> Record:
    """Clear an answer that was selected by majority vote, unless the user has labelled it."""
    if record.meta.get("answer") == "majority" and record.meta.get("correct") != "user":
        return replace(record, answer=None, answer_logprobs=None, confidence_by={})
    return record


def _clear_generated_fields(record: Record) -> Record:
    """Clear the generated replies and everything derived from them, keeping the user's inputs."""
    meta = Meta(format=FORMAT)
    cleared = Record(**{name: getattr(record, name) for name in _INPUT_FIELDS})
    if record.meta.get("samples") == "user":
        meta["samples"] = "user"
        cleared = replace(cleared, samples=record.samples, sample_logprobs=record.sample_logprobs)
    if "second" not in record.meta:
        cleared = replace(cleared, second_samples=record.second_samples)
    if record.meta.get("answer") == "user":
        meta["answer"] = "user"
        if "entity_token" in record.meta:
            meta["entity_token"] = record.meta["entity_token"]
        cleared = replace(cleared, answer=record.answer, answer_logprobs=record.answer_logprobs)
    if record.meta.get("correct") == "user":
        if record.answer == cleared.answer:
            meta["correct"] = "user"
            cleared = replace(cleared, correct=record.correct)
        else:  # The label belongs to the cleared answer.
            cleared = replace(
                cleared, extra=cleared.extra | {"input_answer": record.answer, "input_correct": record.correct}
            )
    return replace(cleared, meta=meta)
