"""The scoring stage: clusters the samples, checks claims, and computes each score and the confidence."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from consensus.core.errors import RowError
from consensus.core.records import (
    FORMAT,
    Meta,
    Record,
    Sentence,
    add_precision,
    add_version,
    clear_comparisons,
    mark_failed,
    replace,
)
from consensus.core.registry import call_user_code
from consensus.data.record_parser import compute_checksums
from consensus.pipeline.model_pool import ModelPool
from consensus.pipeline.provenance import COMPARISONS_VERSION, is_current
from consensus.pipeline.stages.model_access import ModelAccess
from consensus.scores.evidence import INTERNALS_REQUIREMENTS, JUDGE_REQUIREMENTS, Evidence, Requirement, gather_evidence
from consensus.scores.registry import Method, select_confidence_method
from consensus.scores.sample_consistency import compute_entropies
from consensus.scores.second_model import (
    compute_joint_claim_support,
    compute_joint_main_support,
    compute_second_main_support,
)
from consensus.scores.selection import MethodSelection, ScoringPlan
from consensus.scores.self_evaluation import VerbalizedResult
from consensus.scores.support import compute_main_support
from consensus.semantics.answers import format_vote, has_choices
from consensus.semantics.claims.conversation import get_passages
from consensus.semantics.claims.verification import check_claims, is_single_claim_record
from consensus.semantics.judge import Judge, MultipleChoiceJudge
from consensus.semantics.judges.exact import ExactJudge
from consensus.text.extraction.claims import clean_claim_text

_VOTING_KINDS = ("choice", "reasoning")


class ScoringStage:
    def __init__(self, selection: MethodSelection, model_pool: ModelPool, models: ModelAccess) -> None:
        self.selection, self._model_pool, self._models = selection, model_pool, models
        self.needs_internals = bool(INTERNALS_REQUIREMENTS & selection.requirements)
        self._needs_label_probabilities = Requirement.MODEL_LOGPROBS in selection.requirements
        self._model_methods = [method for method in selection.methods if method.asks]
        self.needs_model_requests = bool(self._model_methods)

    def get_available_inputs(self, record: Record, will_generate: bool = False) -> frozenset[Requirement]:
        """Return the score inputs that `record` has, or will have after generation."""
        model_pool = self._model_pool
        logprobs = will_generate and model_pool.selected_backend.has_logprobs
        has_model = will_generate or model_pool.can_use_model(record.sampled_by)
        sample_logprobs = logprobs or any(record.sample_logprobs or ())
        has_internals = self.needs_internals and has_model and model_pool.selected_backend.supports_hidden_states
        availability = {
            Requirement.STATES: has_internals and (will_generate or record.answer is not None),
            Requirement.ATTENTION: has_internals and (will_generate or record.answer is not None),
            Requirement.SAMPLE_STATES: has_internals,
            Requirement.SAMPLES: will_generate or record.samples,
            Requirement.PARAGRAPHS: record.kind == "long" and (will_generate or record.samples),
            Requirement.SAMPLE_LOGPROBS: sample_logprobs,
            Requirement.ANSWER_LOGPROBS: sample_logprobs if record.answer is None else record.answer_logprobs,
            Requirement.CHOICE_PROBS: record.choice_probs
            or (logprobs and record.kind == "choice" and model_pool.selected_backend.supports_label_probabilities),
            Requirement.FREE_TEXT: record.kind != "choice",
            Requirement.CONTEXT: get_passages(record) is not None
            and (record.kind != "choice" or "context_support" in self.selection.requested_names),
            Requirement.SECOND: record.second_samples or model_pool.second_model_pool,
            Requirement.ENTAILMENT: model_pool.selected_judge.tells_entailment,
            Requirement.MODEL: has_model,
            Requirement.MODEL_LOGPROBS: has_model
            and self._needs_label_probabilities
            and model_pool.selected_backend.supports_label_probabilities,
        }
        return frozenset(need for need, present in availability.items() if present)

    def plan_scores(self, record: Record, available_inputs: frozenset[Requirement] | None = None) -> ScoringPlan:
        """Select the scores to compute. A stored null is recomputed, unless that needs a model request."""
        scores, model_method_names = record.confidence_by, [method.name for method in self._model_methods]
        stored = frozenset(
            name for name in scores if scores[name] is not None or record.refused or name in model_method_names
        )
        return self.selection.get_plan(
            self.get_available_inputs(record) if available_inputs is None else available_inputs, stored
        )

    def needs_judge(self, record: Record, plan: ScoringPlan, will_generate: bool = False) -> bool:
        """Options are mutually exclusive, so multiple choice needs a judge only for a context."""
        if has_choices(record):
            return Requirement.CONTEXT in plan.requirements
        return bool(plan.requirements & JUDGE_REQUIREMENTS) or (record.answer is None and not will_generate)

    def get_judge_meta(self, record: Record) -> Meta:
        judge = self._model_pool.select_judge(record)
        return Meta(meaning=judge.name) | (
            Meta() if judge is self._model_pool.selected_judge else Meta(language="not English")
        )

    def capture_internals(self, records: Sequence[Record]) -> list[Record]:
        needs = [self.plan_scores(record).requirements & INTERNALS_REQUIREMENTS for record in records]
        return self._models.capture_internals(records, needs) if any(needs) else list(records)

    def compute_scores(self, records: Sequence[Record]) -> list[Record]:
        """Add clusters, claims and every score that needs no further model request."""
        plans, scored = [self.plan_scores(record) for record in records], list(records)
        groups: dict[tuple[Judge | None, bool], list[int]] = {}
        for index, (record, plan) in enumerate(zip(records, plans, strict=True)):
            if (
                plan.requirements & JUDGE_REQUIREMENTS
                and "meaning" in record.meta
                and not is_current(record.meta, *COMPARISONS_VERSION)
            ):
                scored[index] = clear_comparisons(record)
            if not record.error and (plan.evidence_methods or not record.confidence_by):
                judge = self._model_pool.select_judge(record) if self.needs_judge(record, plan) else None
                groups.setdefault((judge, has_choices(record)), []).append(index)
        for (judge, is_multiple_choice), members in groups.items():
            results = self._score_group(
                [scored[i] for i in members], [plans[i] for i in members], judge, is_multiple_choice
            )
            for index, record in zip(members, results, strict=True):
                scored[index] = record
        return scored

    def _score_group(
        self, records: list[Record], plans: list[ScoringPlan], judge: Judge | None, is_multiple_choice: bool
    ) -> list[Record]:
        """Score records that all use `judge`, or all need none."""
        if judge is self._model_pool.selected_judge:
            judge = self._model_pool.judge
        comparer = MultipleChoiceJudge() if is_multiple_choice else judge or ExactJudge()
        evidence_list = gather_evidence(records, [plan.requirements for plan in plans], comparer)
        check_indices = []
        for index, (evidence, plan) in enumerate(zip(evidence_list, plans, strict=True)):
            if isinstance(evidence, Evidence):
                judge_meta = (
                    self.get_judge_meta(records[index])
                    if judge
                    else Meta(meaning=comparer.name)
                    if evidence.clusters
                    else None
                )
                record = records[index] = _add_evidence(records[index], evidence, plan, judge_meta)
                if (
                    judge
                    and Requirement.CLAIMS in plan.requirements
                    and not evidence.refused
                    and not is_single_claim_record(record)
                ):
                    check_indices.append(index)
        with_second = [Requirement.SECOND in plans[index].requirements for index in check_indices]
        results = check_claims([records[index] for index in check_indices], judge or comparer, with_second)
        checked_claims = dict(zip(check_indices, results, strict=True))
        for index, (record, evidence, plan) in enumerate(zip(records, evidence_list, plans, strict=True)):
            sentences = checked_claims.get(index, [])
            if isinstance(evidence, RowError) or isinstance(sentences, RowError):
                error = evidence if isinstance(evidence, RowError) else sentences
                records[index] = mark_failed(record, str(error), getattr(error, "retryable", False))
                continue
            evidence.compute_similarities = self._models.compute_similarities
            if sentences:
                evidence.sentences = sentences
                record = replace(
                    record, sentences=_add_sample_support(evidence, Requirement.FROM_ANSWER in plan.requirements)
                )
            if judge and (judge.precision or "precision" in record.meta):
                record = replace(record, meta=add_precision(record.meta, "meaning", judge.precision))
            records[index] = _add_scores(
                record, plan.evidence_methods, [_compute_score(method, evidence) for method in plan.evidence_methods]
            )
        return records

    def compute_model_scores(self, records: Sequence[Record]) -> list[Record]:
        """Add the scores that need one more model request each."""
        scored = list(records)
        for method in self._model_methods:
            indices = [
                i
                for i, record in enumerate(scored)
                if not record.error and method in self.plan_scores(record).model_methods
            ]
            answered = [index for index in indices if not scored[index].refused]
            results = method(self._models, [scored[index] for index in answered]) if answered else ()
            results_by_index = dict(zip(answered, results, strict=True))
            for index in indices:
                record, result = scored[index], results_by_index.get(index, 0.0)
                if Requirement.MODEL in method.requirements:
                    backend = self._model_pool.selected_backend
                    meta = add_precision(record.meta, "assessor", backend.precision) | Meta(assessor=backend.model)
                    record = replace(record, meta=meta)
                if method.trained_score:
                    others = [name for name in record.meta.get("trained", ()) if name != method.name]
                    trained = others + [method.name] * method.trained_score.was_trained_on(record)
                    record = replace(record, meta=record.meta | Meta(trained=trained))
                if method.name == "verbalized":
                    result, reply = result if isinstance(result, VerbalizedResult) else (result, None)
                    record = replace(record, verbalized_reply=reply)
                if isinstance(result, RowError):
                    result = RowError(f"{method.name}: {result}", result.retryable)
                scored[index] = _add_scores(record, [method], [result])
        return scored

    def set_confidence(self, records: Sequence[Record]) -> list[Record]:
        """Set `confidence`, and a null score for each requested method whose inputs a record lacks."""
        results = []
        for record in records:
            if record.verbalized_reply is not None and "verbalized" not in record.confidence_by:
                record = replace(record, verbalized_reply=None)  # The score was stale, and was not computed again.
            if missing_methods := [
                self.selection.method_by_name[n]
                for n in self.selection.requested_names
                if n not in record.confidence_by
            ]:
                record = _add_scores(record, missing_methods, [None] * len(missing_methods))
            source = select_confidence_method(self.selection.method_by_name, record.confidence_by)
            confidence = 0.0 if record.refused else record.confidence_by[source] if source else None
            meta = record.meta | Meta(checksums=compute_checksums(record))
            if source:
                meta["confidence_from"] = source
            sentences = record.sentences
            if confidence is not None and not record.refused and is_single_claim_record(record):
                answer = record.answer or ""
                sentences = [Sentence(text=answer, start=0, end=len(answer), confidence=confidence)]
            results.append(replace(record, confidence=confidence, sentences=sentences, meta=meta))
        return results


def _compute_score(method: Method, evidence: Evidence) -> float | RowError | None:
    if evidence.refused:  # On a custom score's scale, 0 may mean the highest confidence.
        return 0.0 if method.is_builtin or method.about_answer else None
    if Requirement.ANSWER_LOGPROBS in method.requirements and not evidence.answer_logprobs:
        return None  # The majority sample is the answer, and only other samples have log-probabilities.
    if not method.is_builtin:
        return call_user_code(method.name, partial(_compute_custom_score, method, evidence))
    score: float | None = evidence.compute_cached(method)
    return None if score is None else min(max(score, 0.0), 1.0)


def _compute_custom_score(method: Method, evidence: Evidence) -> float | None:
    result: Any = method(evidence)
    if result is None or math.isnan(result):
        return None
    if math.isinf(result) or (method.about_answer and not 0 <= result <= 1):
        raise RowError(f"the score must be {'from 0 to 1' if method.about_answer else 'finite'}, got {result:g}")
    return float(result)


def _add_scores(record: Record, methods: Sequence[Method], results: Sequence[float | RowError | None]) -> Record:
    scores, meta = dict(record.confidence_by), record.meta | Meta(format=FORMAT)
    versions, reversed_scores = dict(meta.pop("versions", {})), set(meta.pop("lower_is_surer", ()))
    for method, result in zip(methods, results, strict=True):
        if isinstance(result, RowError):
            return mark_failed(record, str(result), result.retryable)
        scores[method.name] = result
        versions[method.name] = method.version
        if reversed_scores or method.lower_is_surer:
            reversed_scores = (
                reversed_scores | {method.name} if method.lower_is_surer else reversed_scores - {method.name}
            )
    if versions:
        meta["versions"] = versions
    if reversed_scores:
        meta["lower_is_surer"] = sorted(reversed_scores)
    return replace(record, confidence_by=scores, meta=meta)


def _add_sample_support(evidence: Evidence, uses_primary_samples: bool) -> list[Sentence]:
    """Include the samples' support in the main claim's confidence, and the second model's in every claim's."""
    if not uses_primary_samples and not evidence.second:
        return evidence.sentences
    score_main_claim = (
        compute_main_support
        if not evidence.second
        else compute_joint_main_support
        if uses_primary_samples
        else compute_second_main_support
    )
    sentences = []
    for sentence in evidence.sentences:
        is_main_claim = len(evidence.sentences) == 1 or "by_context" not in sentence
        if "by_second" in sentence:
            sentence = sentence | {
                "confidence": sentence.get("by_context", 1.0) * compute_joint_claim_support(sentence)
            }
        elif "by_samples" not in sentence and (
            is_main_claim or evidence.main_claim == clean_claim_text(sentence["text"])
        ):
            sentence = sentence | {"confidence": sentence["confidence"] * evidence.compute_cached(score_main_claim)}
            if evidence.second:
                sentence["by_second"] = evidence.compute_cached(compute_second_main_support)
        sentences.append(sentence)
    return sentences


def _add_evidence(record: Record, evidence: Evidence, plan: ScoringPlan, judge_meta: Meta | None) -> Record:
    meta = record.meta.copy()
    if record.samples:
        meta["samples_used"] = len(record.samples)
    if record.second_samples:
        meta["second_used"] = len(record.second_samples)
    if judge_meta:
        meta.pop("language", None)
        meta = add_version(meta, *COMPARISONS_VERSION) | judge_meta
    if Requirement.FROM_ANSWER in plan.requirements and evidence.relations:
        record = replace(record, entailment=[relation.entailment for relation in evidence.from_answer])
    record = replace(record, refused=evidence.refused, meta=meta)
    if evidence.majority_index is None or not record.samples:
        return record
    if record.answer is None:
        meta["answer"] = "majority"
        record = replace(
            record, answer=record.samples[evidence.majority_index], answer_logprobs=evidence.answer_logprobs or None
        )
    return replace(
        record,
        clusters=evidence.clusters,
        answer_cluster=evidence.answer_cluster,
        entropy=evidence.compute_cached(compute_entropies),
        vote=format_vote(record, evidence.samples[evidence.majority_index]) if record.kind in _VOTING_KINDS else None,
    )
