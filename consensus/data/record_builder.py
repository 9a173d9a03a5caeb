"""Build a record from the input fields of an unscored row."""

import unicodedata
from collections.abc import Mapping
from typing import Any

from consensus.core.config import MAX_K
from consensus.core.errors import RowError
from consensus.core.records import (
    FORMAT,
    Meta,
    Record,
    encode,
)
from consensus.data.cells import parse_bool, parse_text
from consensus.data.field_parsers import (
    parse_choice_probs,
    parse_choices,
    parse_context,
    parse_logprobs,
    parse_messages,
    parse_reply,
    parse_request_options,
    parse_sample_logprobs,
    parse_samples,
    parse_second_samples,
    parse_tokens,
)
from consensus.data.gold_answers import parse_gold_answers
from consensus.text.extraction.entity import find_entity_token_index

MAX_ROW_BYTES = 1_000_000
"""Excludes `_REQUEST_FIELDS`, which may contain images or documents and are bounded by the line or HTTP body limit."""
_REQUEST_FIELDS = ("messages", "context", "request_options")
_MESSAGE_END_LENGTH = 4000


def normalize_id(value: Any) -> str:
    return "" if value is None else parse_text(value, "id") if isinstance(value, float) else str(value).strip()


def _truncate_message(content: str) -> str:
    """Truncate the middle of a message that is too long for `question`. `messages` retains the full text for replay."""
    if len(content) <= MAX_ROW_BYTES:
        return content
    return f"{content[:_MESSAGE_END_LENGTH]} ... {content[-_MESSAGE_END_LENGTH:]}"


def build_record(fields: dict[str, Any], extra: dict[str, Any], needs_question: bool, is_table_row: bool) -> Record:
    if isinstance(fields.get("answer"), RowError):  # The log's own failure also explains a missing question.
        raise fields["answer"]
    if len(encode({name: value for name, value in fields.items() if name not in _REQUEST_FIELDS})) > MAX_ROW_BYTES:
        raise RowError(f"the row, excluding messages and context, is over the limit of {MAX_ROW_BYTES:,} bytes")
    if isinstance(nested := fields.get("question"), Mapping) and "stem" in nested:  # ARC's original layout.
        fields = {"choices": nested.get("choices") or []} | fields | {"question": nested["stem"]}
    messages = parse_messages(fields["messages"]) if "messages" in fields else None
    user_messages = [message["content"] for message in messages or () if message["role"] == "user"]
    question = parse_text(
        fields.get("question", _truncate_message(user_messages[-1]) if user_messages else ""), "question"
    )
    # Visually identical questions must produce identical prompts, regardless of the program that saved them.
    question = unicodedata.normalize("NFC", question).replace("\xa0", " ").strip()
    if needs_question and not question:
        raise RowError("the row has no question")
    choices, labels = parse_choices(fields["choices"]) if "choices" in fields else (None, None)
    samples = parse_samples(fields["samples"]) if "samples" in fields else None
    answer = parse_reply(fields["answer"], "answer") if "answer" in fields else None
    context, passage_ends = parse_context(fields["context"]) if "context" in fields else (None, None)
    correct = parse_bool(fields.get("correct"), "correct")
    meta = Meta(format=FORMAT)
    if answer is not None:
        meta["answer"] = "user"
    if correct is not None:
        meta["correct"] = "user"
    if samples is not None:
        meta["samples"] = "user"
        if not 2 <= len(samples) <= MAX_K:
            raise RowError(f"expected from 2 to {MAX_K} samples (one agrees with itself), got {len(samples)}")
    sample_logprobs = parse_sample_logprobs(fields["sample_logprobs"]) if "sample_logprobs" in fields else None
    if sample_logprobs is not None and len(sample_logprobs) != len(samples or ()):
        raise RowError(f"sample_logprobs must have one list for each sample, got {len(sample_logprobs)} lists")
    answer_logprobs = (
        parse_logprobs(fields["answer_logprobs"], "answer_logprobs") if "answer_logprobs" in fields else None
    )
    if answer_logprobs is not None and answer is None:
        raise RowError("answer_logprobs requires answer, which is missing")
    if answer_logprobs and (entity_index := find_entity_token_index(question, parse_tokens(fields["answer_logprobs"]))):
        meta["entity_token"] = entity_index
    return Record(
        id=normalize_id(fields.get("id")),
        question=question,
        messages=messages,
        context=context,
        passage_ends=passage_ends,
        request_options=parse_request_options(fields["request_options"]) if "request_options" in fields else None,
        choices=choices,
        labels=labels,
        answers=parse_gold_answers(fields["answers"], choices, labels, is_table_row) if "answers" in fields else None,
        extra=extra,
        answer=answer,
        samples=samples,
        answer_logprobs=answer_logprobs,
        sample_logprobs=sample_logprobs,
        second_samples=parse_second_samples(fields["second_samples"]) if "second_samples" in fields else None,
        choice_probs=parse_choice_probs(fields["choice_probs"], choices) if "choice_probs" in fields else None,
        correct=correct,
        meta=meta,
    )
