"""`Estimator`, which runs the stages in order: generate, cluster, score, grade, decide."""

import asyncio
import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import batched, chain
from typing import TYPE_CHECKING, Any, Self

from consensus.core.config import Options, Settings, use_signature
from consensus.core.errors import ConsensusError
from consensus.core.masking import map_selected
from consensus.core.progress import show_progress
from consensus.core.records import Record, to_working_record
from consensus.core.request_context import RequestContext, request_context
from consensus.data.record_parser import parse_records
from consensus.pipeline.model_pool import ModelPool, ResourceRequirements
from consensus.pipeline.overlap import score_continuously, score_with_prefetch, submit_cancellable
from consensus.pipeline.planner import Planner
from consensus.pipeline.provenance import Provenance, SamplingProvenance, get_field_settings
from consensus.pipeline.stages.generation import EarlyStopping, GenerationStage, raise_on_form_mismatch
from consensus.pipeline.stages.grading import GradingStage
from consensus.pipeline.stages.model_access import ModelAccess
from consensus.pipeline.stages.scoring import ScoringStage
from consensus.pipeline.stages.second_model import SecondModelStage
from consensus.pipeline.stages.tool_calls import score_by_part
from consensus.pipeline.stages.usage import finalize_record
from consensus.scores.evidence import Requirement
from consensus.scores.selection import MethodSelection

if TYPE_CHECKING:
    from consensus.pipeline.stages.decision import DecisionStage
    from consensus.policy.policy import Policy

_BATCH_SIZE_WITHOUT_SAMPLING = 256
_MODEL_OPTIONS = {"model", "backend", "base_url", "chat", "device", "dtype", "engine", "judge_model", "second_model"}
_MODEL_OPTIONS |= {"second_base_url", "prompt_for", "top_p", "top_k", *get_field_settings("meaning")}

type Stage = Callable[[list[Record]], list[Record]]


class Estimator:
    """Estimates how likely a language model's answers are to be correct.

    The keyword parameters are the options of `consensus score`. `backend`, `cluster` and each of `methods` also accept
    a custom object or function; see docs/extending.md. Models load on first use, and stay loaded until `close` or
    the end of a `with` block.

    Attributes:
        settings: The validated options.
    """

    command = "score"
    needs_question = True

    @use_signature(Options)
    def __init__(self, model: Any = None, **options: Any) -> None:
        """Validate the options. No model is loaded until it is needed.

        None selects an option's default. An option that is passed, even at its default, invalidates stored results
        that were computed with another value; one that is omitted does not.

        Args:
            model: A Hugging Face model ID, a directory, a server's model name, or a loaded transformers model.
            tokenizer: The tokenizer of a loaded `model`. Default: the one stored under the model's name.
            **options: The fields of `Options`.

        Raises:
            ConsensusError: An option is unknown, has an invalid value, or conflicts with another.
        """
        settings = Settings.from_options(model=model, **options)
        self._build_stages(settings, ModelPool(settings))

    def _build_stages(
        self, settings: Settings, model_pool: ModelPool, required_methods: Sequence[str] | None = None
    ) -> None:
        self.settings, self.model_pool = settings, model_pool
        self._decision_stage = _load_policy(settings.policy)
        self._generation_stage = GenerationStage(settings, model_pool)
        version_suffixes = {name: model_pool.get_template(name).version_suffix for name in settings.prompt_for or ()}
        selection = MethodSelection(
            settings.methods,
            self._decision_stage.methods if self._decision_stage else required_methods,
            version_suffixes,
        )
        self.models = ModelAccess(model_pool, self._generation_stage)
        self._scoring_stage = ScoringStage(selection, model_pool, self.models)
        self._generation_stage.captures_hidden_states = Requirement.STATES in selection.requirements or any(
            method.trained_score for method in selection.methods
        )
        if self._decision_stage and self._decision_stage.stopping_counts:
            self._early_stopping_stage = ScoringStage(
                MethodSelection(self._decision_stage.methods), model_pool, self.models
            )
        self._second_model_stage = (
            SecondModelStage(settings, model_pool.second_model_pool) if model_pool.second_model_pool else None
        )
        self._grading_stage = GradingStage(settings, model_pool)
        self.planner = Planner(
            model_pool, self._generation_stage, self._scoring_stage, self._grading_stage, self._decision_stage
        )
        self.current_provenance = (
            self.planner.current_provenance
            | self._grading_stage.current_provenance
            | {"meaning": model_pool.selected_judge.name}
        )

    def score(self, rows: Any, progress: bool = True) -> list[Record]:
        """Generate any missing answers and samples, then score, grade and apply the policy.

        Args:
            rows: A question, a dict, a `Record`, an iterable of these, or a data frame. Results that a row already
                has are reused unless they are stale.
            progress: Whether to show a progress bar if there is more than one batch.

        Returns:
            One record for each row, in input order. A row that fails has `error` set.

        Raises:
            ConsensusError: An error affects every row, such as a model that cannot be loaded, a method whose inputs
                no row has, or a policy that was calibrated with other settings.
        """
        return self._score_records(parse_records(rows, self.settings), progress)

    def check(self, answer: Any, context: Any = None, question: str | None = None) -> Record:
        """Score one answer that a model has already given.

        With `context`, the answer's claims are checked against it. If `model` was set, the answer is also compared
        with that model's samples for `question`.

        Args:
            answer: The model's reply.
            context: The retrieved passage, or a list of passages or of a retriever's documents.
            question: The question that was asked. It is required only for sampling.

        Returns:
            The scored record. If it could not be scored, `error` is set and `confidence` is None.

        Raises:
            ConsensusError: `answer` is None, sampling is needed but `question` or `model` is not set, or a model
                cannot be loaded.
        """
        if answer is None:
            raise ConsensusError("answer must be the model's reply, got None; use score to generate an answer")
        [record] = parse_records(
            {"question": question, "answer": answer, "context": context},
            dataclasses.replace(self.settings, column=None),
            needs_question=False,
        )
        if not record.question and not record.error and self.planner.needs_generation(record):
            raise ConsensusError(
                f"question is required to sample the model, got {question!r}; to check the answer against passages "
                "only, pass context to an Estimator that has no model"
            )
        return self._score_records([record], progress=False)[0]

    def _score_records(self, records: list[Record], progress: bool) -> list[Record]:
        batch_size = self.load_models(self.validate_inputs(records))
        scored: list[Record] = []
        with show_progress(len(records), enabled=progress and len(records) > batch_size) as advance:
            for batch in self.score_batches(batched(records, batch_size, strict=False)):
                if not scored:
                    raise_on_form_mismatch(batch)
                scored += batch
                advance(len(batch))
        return scored

    async def ascore(self, rows: Any) -> list[Record]:
        """Score rows as `score` does, without blocking the event loop. Concurrent calls share batches.

        Args:
            rows: A question, a dict, a `Record`, an iterable of these, or a data frame.

        Returns:
            One record for each row, in input order. A row that fails has `error` set.

        Raises:
            ConsensusError: An error affects every row.
        """
        records = parse_records(rows, self.settings)
        batch_size = await asyncio.to_thread(lambda: self.load_models(self.validate_inputs(records)))
        scored = await asyncio.wrap_future(self.submit_records(records, batch_size))
        raise_on_form_mismatch(scored)
        return scored

    def close(self) -> None:
        """Free the models, their GPU memory and the inference engine, also for estimators from `varied`.

        Call it when no scoring is in progress. If the estimator is used again, the models are loaded again.
        """
        self.model_pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def varied(self, **changes: Any) -> Estimator:
        """Create an estimator that shares this one's loaded models.

        Args:
            **changes: Options to override, such as `k`, `methods` or `policy`.

        Returns:
            The new estimator. This one is unchanged.

        Raises:
            ConsensusError: A value is invalid, or an option determines which models are loaded or how.
        """
        for name in changes.keys() & _MODEL_OPTIONS:
            raise ConsensusError(f"{name} cannot be changed on loaded models; it needs a new Estimator")
        clone = copy.copy(self)
        explicit_fields = self.settings.explicit_fields.union(changes)
        clone._build_stages(
            dataclasses.replace(self.settings, **changes, explicit_fields=explicit_fields), self.model_pool
        )
        return clone

    @property
    def max_extra_completions(self) -> int:
        """The maximum number of completions that scoring an existing answer requires."""
        selection = self._scoring_stage.selection
        second_sample_count = self.settings.second_k if self._second_model_stage else 0
        return (
            self.settings.k * selection.needs_samples
            + second_sample_count
            + sum(Requirement.MODEL in method.requirements for method in selection.methods)
        )

    @property
    def policy(self) -> Policy | None:
        """The loaded policy, if the estimator has one."""
        return self._decision_stage.policy if self._decision_stage else None

    @property
    def uses_answer_logprobs(self) -> bool:
        """Whether a method that was requested by name reads the answer's token log-probabilities."""
        selection = self._scoring_stage.selection
        return any(
            Requirement.ANSWER_LOGPROBS in selection.method_by_name[name].requirements
            for name in selection.requested_names
        )

    def validate_policy(self) -> None:
        """Check the model and the sampling options against the policy, before there are any rows.

        Raises:
            ConsensusError: No row that this estimator samples could match the policy's provenance.
        """
        if self._decision_stage and any("model" in origin for origin in self._decision_stage.policy.origins):
            provenance = self._generation_stage.predict_provenance(
                Record(id="", question=""), ("model", "k", "temperature", "top_p", "top_k")
            )
            self._decision_stage.check_provenance(provenance | SamplingProvenance(samples="drawn").to_dict())

    def submit_records(self, records: Sequence[Record], batch_size: int) -> Future[list[Record]]:
        """Queue validated records for scoring, in batches that are shared with other callers.

        Args:
            records: Records that have passed `validate_inputs`.
            batch_size: The result of `load_models`.

        Returns:
            A future of the scored records. Cancelling it skips the work, unless that shares a batch that has started.
        """
        if not self.model_pool.batches_continuously:
            return self.model_pool.batcher.submit_request(self.score_batch, records, batch_size)
        scored_batches = score_continuously(
            self._run_generation_stages,
            partial(self._run_in_shared_batch, self._run_scoring_stages),
            batched(records, batch_size, strict=False),
        )
        return submit_cancellable(self.model_pool.request_threads, lambda: list(chain.from_iterable(scored_batches)))

    def copy_for_model(self, model: str, with_policy: bool) -> Estimator:
        """Create an estimator for another model on the same server, which shares this one's judges.

        Args:
            model: The server's name for the model.
            with_policy: Whether to keep this estimator's policy. A policy that needs no samples still selects the
                methods, since the default ones would draw some.

        Returns:
            The new estimator.
        """
        clone, model_pool = copy.copy(self), self.model_pool
        if model != self.settings.model:
            model_pool = model_pool.copy_for_model(model)
        policy = self.policy if with_policy else None
        needs_samples = self._scoring_stage.selection.needs_samples
        required_methods = self._decision_stage.methods if self._decision_stage and not needs_samples else None
        settings = dataclasses.replace(self.settings.copy_for_model(model), policy=policy)
        clone._build_stages(settings, model_pool, required_methods)
        return clone

    def validate_inputs(self, records: Iterable[Record]) -> ResourceRequirements:
        """Check that records can be scored with these options, without loading a model.

        Args:
            records: The parsed input rows.

        Returns:
            The models that the records require, for `load_models`.

        Raises:
            ConsensusError: The records lack a method's inputs, need a model that is not set, or do not match the
                policy.
        """
        return self.planner.validate_inputs(records)

    def predict_provenance(self, record: Record) -> Provenance:
        """Predict a record's provenance after scoring, without loading a model.

        Args:
            record: A parsed input row.

        Returns:
            The provenance fields that are known in advance, by stored key.
        """
        record = self.planner.invalidate_stale_fields(record)
        return self.planner.predict_provenance(record) | self._grading_stage.predict_provenance(record)

    def load_models(self, requirements: ResourceRequirements) -> int:
        """Load the required models, so that a wrong model name fails before any row is scored.

        Args:
            requirements: The result of `validate_inputs`.

        Returns:
            The `batch_size` option if it is set, else the size that suits the loaded models.

        Raises:
            ConsensusError: A model cannot be loaded.
        """
        with self.model_pool.loading_lock:
            batch_size = (
                self.model_pool.backend.batch_size if requirements.uses_backend else _BATCH_SIZE_WITHOUT_SAMPLING
            )
            if requirements.needs_second_model and self.model_pool.second_model_pool:
                batch_size = min(batch_size, self.model_pool.second_model_pool.backend.batch_size)
            for method in self._scoring_stage.selection.methods:
                if method.trained_score and requirements.needs_feature_extractor:
                    self.models.load_feature_extractor(method.trained_score, method.trained_score.kind == "tuned")
            if requirements.needs_judge:
                _ = self.model_pool.judge
            if requirements.needs_grader:
                self._grading_stage.load_models()
        return self.settings.batch_size or batch_size

    def score_batches(self, batches: Iterable[Sequence[Record]]) -> Iterator[list[Record]]:
        """Score batches lazily. A concurrent backend keeps sampling while finished rows are clustered.

        Args:
            batches: Batches of records that have passed `validate_inputs`.

        Returns:
            An iterator over the scored batches, in order.
        """

        def score_generated(records: list[Record]) -> list[Record]:
            with self.model_pool.scoring_lock:  # Several threads of a Ray actor share one judge.
                return self._run_scoring_stages(records)

        if self.model_pool.batches_continuously:
            return score_continuously(self._run_generation_stages, score_generated, batches)
        if self.model_pool.can_overlap:
            return score_with_prefetch(self._run_generation_stages, score_generated, batches)
        return map(self.score_batch, batches)

    def score_batch(self, records: Sequence[Record]) -> list[Record]:
        """Score one batch in the calling thread.

        Args:
            records: Records that have passed `validate_inputs`.

        Returns:
            The scored records, in order.
        """
        return self._run_scoring_stages(self._run_generation_stages(records))

    def score_request(self, context: RequestContext, records: Sequence[Record]) -> list[Record]:
        """Score one server request in the calling thread, concurrently with others. The backend must be remote.

        Only the judge's comparisons are batched with those of other requests.

        Args:
            context: The request's deadline and trace headers.
            records: Records that have passed `validate_inputs`.

        Returns:
            The scored records, in order.
        """

        def compare_in_shared_batch(valid_records: list[Record]) -> list[Record]:
            if not self.model_pool.selected_judge.models:
                return self._scoring_stage.compute_scores(valid_records)
            return self._run_in_shared_batch(self._scoring_stage.compute_scores, valid_records)

        with request_context.set(context):
            return self._run_scoring_stages(
                self._run_generation_stages(records, is_concurrent=True), compare_in_shared_batch, is_concurrent=True
            )

    def _run_in_shared_batch(self, stage: Stage, records: list[Record]) -> list[Record]:
        """Run `stage` in the batcher's thread, on `records` together with those of other threads."""
        return self.model_pool.batcher.submit_request(stage, records, _BATCH_SIZE_WITHOUT_SAMPLING).result()

    def _run_generation_stages(self, records: Sequence[Record], is_concurrent: bool = False) -> list[Record]:
        batch: list[Record] = [to_working_record(self.planner.invalidate_stale_fields(record)) for record in records]
        batch = _apply_stage(
            partial(self._generate_replies, is_concurrent=is_concurrent), batch, self.planner.needs_generation
        )
        if self._scoring_stage.needs_internals:
            with self.model_pool.get_backend_lock(is_concurrent):
                batch = _apply_stage(self._scoring_stage.capture_internals, batch)
        if self._second_model_stage:
            batch = _apply_stage(
                partial(self._second_model_stage.generate_samples, is_concurrent=is_concurrent),
                batch,
                self.planner.needs_second_model,
            )
        return batch

    def _run_scoring_stages(
        self, records: list[Record], compare: Stage | None = None, is_concurrent: bool = False
    ) -> list[Record]:
        with self.model_pool.get_judge_lock():
            records = _apply_stage(
                partial(score_by_part, self._scoring_stage, compare or self._scoring_stage.compute_scores), records
            )
        uses_backend = self._scoring_stage.needs_model_requests or self.settings.grader == "judge"
        uses_local_model = any(method.trained_score for method in self._scoring_stage.selection.methods)
        with (
            self.model_pool.get_backend_lock(is_concurrent and not uses_local_model)
            if uses_backend
            else self.model_pool.get_judge_lock()
        ):
            records = _apply_stage(self._scoring_stage.compute_model_scores, records)
            records = _apply_stage(self._grading_stage.grade_records, records)
        records = [
            finalize_record(record, self.settings)
            for record in _apply_stage(self._scoring_stage.set_confidence, records)
        ]
        return self._decision_stage.apply_policy(records) if self._decision_stage else records

    def _generate_replies(self, records: list[Record], is_concurrent: bool) -> list[Record]:
        count = self.settings.k if self._scoring_stage.selection.needs_samples else 0
        stopping = EarlyStopping(
            self._decision_stage.stopping_counts if self._decision_stage else (), self._should_stop
        )
        backend = self.model_pool.backend
        with self.model_pool.get_backend_lock(is_concurrent or backend.batches_continuously):
            return self._generation_stage.generate_replies(backend, records, count, stopping)

    def _should_stop(self, records: list[Record]) -> list[bool]:
        assert self._decision_stage
        compare: Stage = self._early_stopping_stage.compute_scores
        if self.model_pool.batches_continuously and not self.model_pool.selected_judge.is_lexical:
            compare = partial(self._run_in_shared_batch, compare)
        score = partial(score_by_part, self._early_stopping_stage, compare)
        return self._decision_stage.should_stop(_apply_stage(score, records))


def _apply_stage(stage: Stage, records: list[Record], predicate: Callable[..., bool] | None = None) -> list[Record]:
    """Apply `stage` to the `records` that have no error and satisfy `predicate`, preserving order."""
    selected_mask = [not record.error and (predicate is None or predicate(record)) for record in records]
    return map_selected(stage, records, selected_mask, records)


def _load_policy(policy: Any) -> DecisionStage | None:
    if policy is None:
        return None
    from consensus.pipeline.stages.decision import DecisionStage  # Imported lazily, since it imports NumPy.

    decision_stage = DecisionStage(policy)
    if decision_stage.policy.is_for_tables:
        raise ConsensusError("policy must be calibrated on scored records, got one for a table of confidences")
    return decision_stage
