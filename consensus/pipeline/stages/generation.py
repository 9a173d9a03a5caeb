"""The generation stage: produces each record's greedy answer and samples."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import accumulate, compress
from statistics import median
from typing import NamedTuple, cast

from consensus.backends.base import Backend, is_reasoning_only
from consensus.core.config import Settings
from consensus.core.errors import ConsensusError, RowError
from consensus.core.records import (
    Generation,
    Kind,
    Meta,
    ModelInternals,
    Record,
    SamplingMeta,
    add_precision,
    mark_failed,
    replace,
    to_working_record,
)
from consensus.core.request_parameters import OUTPUT_CONSTRAINTS
from consensus.core.requests import NO_TRUNCATION, Prompt, Replies, Request, Rounds, run_rounds
from consensus.core.seeding import derive_row_seed, sample_indices
from consensus.core.tool_calls import is_tool_call, join_reply, split_reply
from consensus.data.templates import ReplayTemplate, Template, load_generation_template
from consensus.pipeline.model_pool import ModelPool
from consensus.pipeline.provenance import (
    GENERATION_FIELDS,
    AnswerProvenance,
    Provenance,
    SamplingProvenance,
    merge_stages,
)
from consensus.semantics.answers import get_comparable_answer
from consensus.text.extraction.answer import Answer, extract_generated_answer
from consensus.text.extraction.choices import CHOICE_LETTERS, match_choice
from consensus.text.extraction.entity import find_entity_token_index

_FORM_MISMATCH = "the answer and the samples differ in form"
_TRUNCATED_IN_REASONING = (
    "the model's reasoning reached the token limit before any answer; raise --max-tokens or the context window, "
    "or lower the model's reasoning effort"
)
_MIN_LETTER_PROBABILITY = 0.01
"""If the option letters have less total probability than this, a whole reply is generated and parsed instead."""


class EarlyStopping(NamedTuple):
    counts: Sequence[int]
    """The sample counts at which a row may stop early."""
    should_stop: Callable[[list[Record]], list[bool]]


class GenerationStage:
    def __init__(self, settings: Settings, model_pool: ModelPool) -> None:
        self.settings, self._model_pool = settings, model_pool
        self._load_template = cache(lambda default: load_generation_template(default, settings))
        self._load_stored_template = cache(
            lambda name, shots, limit: load_generation_template(
                "short", Settings(prompt=name, shots=shots, max_tokens=limit)
            )
        )
        self.captures_hidden_states = False
        """Whether a score needs hidden states from the greedy reply."""
        self._replay = ReplayTemplate(settings.max_tokens)
        if settings.truncation != NO_TRUNCATION and model_pool.selected_backend.truncation != settings.truncation:
            raise ConsensusError(f"the {model_pool.selected_backend.name} backend does not support top_p or top_k")
        self._letter_bias: dict[tuple[str, int], list[float]] = {}

    def get_kind(self, record: Record) -> Kind:
        default_kind: Kind = "sentence" if record.messages else "choice" if record.choices else "short"
        return self.settings.kind or record.kind or default_kind

    def get_template(self, record: Record) -> Template | ReplayTemplate:
        if record.messages:
            return self._replay
        kind = self.get_kind(record)
        return self._load_template("context" if kind == "short" and record.context else kind)

    def find_original_template(self, record: Record) -> Template | ReplayTemplate | RowError:
        """Return the template that produced a stored answer. A built-in one is found without the settings naming it."""
        template, sampling = self.get_template(record), record.meta.get("sampling")
        if not sampling or sampling["prompt"] == template.fingerprint:
            return template
        with suppress(ConsensusError):
            name, limit = sampling["prompt"].partition(":")[0], sampling["max_tokens"]
            template = self._load_stored_template(name, sampling["shots"], limit)
            if sampling["prompt"] == template.fingerprint:
                return template
        return RowError("the answer was generated with a custom prompt; pass the same --prompt and --examples")

    def predict_provenance(self, record: Record, fields: Collection[str] = GENERATION_FIELDS) -> Provenance:
        """Return the provenance `fields` that sampling `record` would have. Others are not looked up."""
        settings, model_pool = self.settings, self._model_pool
        template = self.get_template(record) if "prompt" in fields else None
        answer = AnswerProvenance(
            chat=settings.chat,
            debias=settings.debias,
            model=model_pool.selected_backend.model if "model" in fields else None,
            backend=model_pool.selected_backend.name if "backend" in fields else None,
            shots=template.shots if template else None,
            max_tokens=template.max_tokens if template else None,
            prompt=template.fingerprint if template else None,
        )
        sampling = SamplingProvenance(
            k=settings.k,
            temperature=settings.temperature,
            top_p=settings.top_p,
            top_k=settings.top_k,
            seed=settings.seed,
        )
        return {field: value for field, value in merge_stages(sampling, answer).items() if field in fields}

    def generate_replies(
        self, backend: Backend, records: Sequence[Record], sample_count: int, stopping: EarlyStopping
    ) -> list[Record]:
        """Generate each record's missing answer, and `sample_count` samples unless it stops early."""
        results = dict(enumerate(records))
        requests = {}
        for index, record in enumerate(records):
            if isinstance(prompt := self._build_prompt(record, backend), RowError):
                results[index] = self._add_replies(record, prompt, backend)
            else:
                seed = derive_row_seed(self.settings.seed, record.id)
                requests[index] = Request(
                    prompt,
                    record.answer is None,
                    range(sample_count),
                    seed,
                    self.captures_hidden_states and backend.supports_hidden_states,
                )
        if (
            sample_count
            and 0 in stopping.counts
            and (answered_indices := [i for i, request in requests.items() if not request.greedy])
        ):
            for index in compress(
                answered_indices, stopping.should_stop([records[index] for index in answered_indices])
            ):
                results[index] = self._add_replies(records[index], Replies(None, ()), backend)
                del requests[index]
        records = self._compute_choice_probabilities(backend, records, requests)
        for has_choice_probs in (True, False):
            if indices := [
                index for index in requests if (records[index].choice_probs is not None) == has_choice_probs
            ]:
                group = self._generate_group(
                    backend, [records[i] for i in indices], [requests[i] for i in indices], stopping
                )
                results.update(zip(indices, group, strict=True))
        return [
            _mark_unsampled(result) if sample_count and not result.samples and not result.error else result
            for result in results.values()
        ]

    def _generate_group(
        self, backend: Backend, records: list[Record], requests: list[Request], stopping: EarlyStopping
    ) -> list[Record]:
        def select_unfinished_records(paused: Mapping[int, Replies]) -> set[int]:
            partial_records = [self._add_replies(records[index], replies, backend) for index, replies in paused.items()]
            return {
                index
                for index, is_stopped in zip(paused, stopping.should_stop(partial_records), strict=True)
                if not is_stopped
            }

        rounds, temperature = Rounds(stopping.counts, select_unfinished_records), self.settings.temperature
        if records[0].choice_probs is not None:
            replies = run_rounds(
                lambda parts: [self._sample_letters(records[i], parts[i]) for i in parts], requests, rounds
            )
        else:
            replies = backend.generate_in_rounds(requests, temperature, rounds)
        return [
            self._add_replies(record, record_replies, backend)
            for record, record_replies in zip(records, replies, strict=True)
        ]

    def _build_prompt(self, record: Record, backend: Backend) -> Prompt | RowError:
        if self.get_kind(record) == "choice" and not record.choices:
            return RowError("--kind choice needs choices in each row")
        if not backend.supports_full_replay and (feature := _find_server_only_feature(record)):
            return RowError(f"the {backend.name} backend cannot replay a request with {feature}; set --base-url")
        return self.get_template(record).render_prompt(record)

    def _compute_choice_probabilities(
        self, backend: Backend, records: Sequence[Record], requests: dict[int, Request]
    ) -> list[Record]:
        """Compute `choice_probs` in one forward pass, so that multiple choice needs no decoding."""
        results = list(records)
        indices = [
            index
            for index, request in requests.items()
            if request.prompt.task in ("choice", "custom") and self.get_kind(records[index]) == "choice"
            if records[index].choice_probs is None and not records[index].samples
        ]
        if not indices or not backend.supports_label_probabilities:
            return results
        letters = CHOICE_LETTERS[: max(len(records[index].choices or ()) for index in indices)]
        for index, weights in zip(indices, backend.weigh([requests[i].prompt for i in indices], letters), strict=True):
            record = records[index]
            if (
                not isinstance(weights, RowError)
                and sum(choice_weights := weights[: len(record.choices or ())]) > _MIN_LETTER_PROBABILITY
            ):
                choice_weights = [
                    weight / bias
                    for weight, bias in zip(choice_weights, self._estimate_letter_bias(backend, record), strict=True)
                ]
                results[index] = replace(
                    record, choice_probs=[weight / sum(choice_weights) for weight in choice_weights]
                )
        return results

    def _estimate_letter_bias(self, backend: Backend, record: Record) -> list[float]:
        """Return each option letter's probability for a content-free question (Zhao et al. 2021)."""
        count = len(record.choices or ())
        if not self.settings.debias:
            return [1.0] * count
        template = self.get_template(record)
        key = (template.fingerprint, count)
        if key not in self._letter_bias:
            blank = template.render_prompt(
                replace(record, question="N/A", context=None, answers=None, choices=["N/A"] * count)
            )
            weights = blank if isinstance(blank, RowError) else backend.weigh([blank], CHOICE_LETTERS[:count])[0]
            if isinstance(weights, RowError):
                raise weights
            # A server returns only the top tokens, so the smallest probability is an upper bound for a missing one.
            min_weight = min(filter(None, weights), default=1.0)
            self._letter_bias[key] = [weight or min_weight for weight in weights]
        return self._letter_bias[key]

    def _sample_letters(self, record: Record, request: Request) -> Replies:
        probabilities = record.choice_probs or []
        letters = [
            Generation(letter, (letter,), (math.log(max(probability, 1e-300)),))
            for letter, probability in zip(CHOICE_LETTERS, probabilities, strict=False)
        ]
        indices = sample_indices(
            probabilities, self.settings.temperature, request.seed, request.samples, self.settings.truncation
        )
        return Replies(
            letters[probabilities.index(max(probabilities))] if request.greedy else None, [letters[i] for i in indices]
        )

    def _add_replies(self, record: Record, replies: Replies | RowError, backend: Backend) -> Record:
        if isinstance(replies, RowError):
            return mark_failed(record, str(replies), replies.retryable)
        if _is_truncated_in_reasoning([replies.greedy] if replies.greedy else ()) or _is_truncated_in_reasoning(
            replies.samples
        ):
            return mark_failed(record, _TRUNCATED_IN_REASONING)
        kind = self.get_kind(record)
        generations = [*replies.samples, replies.greedy] if replies.greedy else replies.samples
        parsed = {
            reply: _parse_reply(_truncate_at_stop_string(reply, record), kind, record) for reply in set(generations)
        }
        meta = add_precision(record.meta, "sampling", backend.precision) | Meta(
            sampling=self._build_sampling_meta(record, backend)
        )
        if cut_off := sum(reply.cut_off for reply in generations):
            meta["cut_off"] = cut_off
        if replies.greedy:
            meta["answer"] = "greedy"
            answer, logprobs, tokens = parsed[replies.greedy]
            if len(tokens) > 1 and (entity_index := find_entity_token_index(record.question, tokens)):
                meta["entity_token"] = entity_index
            full_reply = replies.greedy.text if kind == "reasoning" else None
            record = replace(record, answer=answer, answer_logprobs=logprobs, answer_reply=full_reply)
            # If the answer is only a part of the reply, it is teacher-forced later, as it is in training.
            if replies.greedy.inner and "".join(replies.greedy.inner.tokens).strip() == answer:
                record = to_working_record(record, internals=ModelInternals(replies.greedy.inner))
            if record.extra.get("input_answer") == answer and "input_correct" in record.extra:
                # Regeneration reproduced the answer that the user had labelled.
                record, meta["correct"] = replace(record, correct=record.extra["input_correct"]), "user"
        if replies.samples:
            meta["samples"] = "model"
            answers = [parsed[reply] for reply in replies.samples]
            samples = [answer.text for answer in answers]
            sample_logprobs = [answer.logprobs for answer in answers if answer.logprobs is not None]
            record = replace(
                record,
                samples=samples,
                sample_logprobs=sample_logprobs if len(sample_logprobs) == len(samples) else None,
            )
            if kind == "reasoning":
                record = replace(record, sample_replies=[reply.text for reply in replies.samples])
        return check_form(replace(record, meta=meta))

    def _build_sampling_meta(self, record: Record, backend: Backend) -> SamplingMeta:
        settings, template = self.settings, self.get_template(record)
        sampling = SamplingMeta(
            backend=backend.name,
            model=backend.model,
            revision=backend.revision,
            chat=backend.chat,
            prompt=template.fingerprint,
            shots=template.shots,
            max_tokens=template.max_tokens,
            debias=settings.debias,
            k=settings.k,
            temperature=settings.temperature,
            seed=settings.seed,
        )
        return cast("SamplingMeta", sampling | settings.truncation.get_active_fields())


def raise_on_form_mismatch(first_batch: Sequence[Record]) -> None:
    """Raise if most rows of the first batch have a form mismatch, which means that the prompt is unsuitable."""
    mismatches = [record.error for record in first_batch if record.error and record.error.startswith(_FORM_MISMATCH)]
    if 2 * len(mismatches) > len(first_batch):
        raise ConsensusError(mismatches[0])


def _is_truncated_in_reasoning(replies: Sequence[Generation]) -> bool:
    return bool(replies) and all(reply.cut_off and is_reasoning_only(reply.text) for reply in replies)


def _mark_unsampled(record: Record) -> Record:
    return replace(record, meta=record.meta | Meta(samples_used=0))


def _find_server_only_feature(record: Record) -> str | None:
    """Return the first feature of a logged request that only a server can replay, or None."""
    options = record.request_options or {}
    if any("parts" in message for message in record.messages or ()):
        return "content that is not text"
    is_disabled = {
        "tools": options.get("tool_choice") == "none",
        "functions": options.get("function_call") == "none",
        "response_format": options.get("response_format") == {"type": "text"},
    }
    return next((name for name in OUTPUT_CONSTRAINTS if options.get(name) and not is_disabled.get(name)), None)


def _truncate_at_stop_string(reply: Generation, record: Record) -> Generation:
    """Truncate `reply` at a logged request's first stop string, for backends that do not support stop strings."""
    stop = (record.request_options or {}).get("stop") or ()
    offsets = [
        reply.text.find(stop_string)
        for stop_string in ([stop] if isinstance(stop, str) else stop)
        if stop_string and stop_string in reply.text
    ]
    if not offsets:
        return reply
    count = sum(start < min(offsets) for start in accumulate(map(len, reply.tokens or ()), initial=0))
    return Generation(
        reply.text[: min(offsets)], reply.tokens and reply.tokens[:count], reply.logprobs and reply.logprobs[:count]
    )


def _parse_reply(reply: Generation, kind: Kind, record: Record) -> Answer:
    text, calls_json = split_reply(reply.text)
    if calls_json:
        return Answer(
            join_reply(extract_generated_answer(Generation(text), kind, record.question).text, calls_json), None
        )
    answer, choices = extract_generated_answer(reply, kind, record.question), record.choices
    if choices and kind in ("choice", "reasoning"):
        index = match_choice(answer.text, choices, label_first=True)
        return answer if index is None else answer._replace(text=choices[index])
    return answer


def check_form(record: Record) -> Record:
    """Fail a record whose imported answer and samples differ greatly in length.

    A paragraph and a single word never entail each other in both directions, so a correct answer would score 0.
    """
    if record.meta.get("answer") != "user" or not record.samples or record.kind in ("choice", "reasoning"):
        return record
    if any(is_tool_call(reply) or split_reply(reply)[1] for reply in (record.answer or "", *record.samples)):
        return record  # Whether a model adds text to a tool call varies between samples.
    answer_words = len(get_comparable_answer(record).split())
    sample_words = median(len(sample.split()) for sample in record.samples)
    min_words, max_words = sorted((answer_words, sample_words))
    if min_words == 0 or max_words < 15 or max_words < 6 * min_words:
        return record
    return mark_failed(
        record,
        f"{_FORM_MISMATCH} ({answer_words} words against {sample_words:g}); give the logged request as messages, "
        "or choose a --kind or --prompt that gives answers like yours",
    )
