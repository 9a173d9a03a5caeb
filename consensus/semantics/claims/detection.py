"""Converts the grounding detector's token logits to a probability, a verdict and spans for each claim."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

from consensus.core.errors import RowError
from consensus.core.records import Record
from consensus.semantics.claims.conversation import get_background, get_passages, get_question
from consensus.semantics.claims.grounding import ClaimSupport
from consensus.semantics.claims.value_formats import align_value_formats
from consensus.text.extraction.claims import Claim, clean_claim_text
from consensus.text.reasoning_tags import find_reply_span, strip_span
from consensus.text.segmentation import find_sentence_spans

if TYPE_CHECKING:
    from consensus.inference.detector.detector import Detector
    from consensus.inference.detector.encoding import GroundingInput
    from consensus.inference.detector.model import TokenLogits

_FINAL_ANSWER_KINDS = ("choice", "reasoning")
"""Only the final answer of these kinds is checked."""


class _Token(NamedTuple):
    start: int
    end: int
    unsupported_logit: float
    contradicted_logit: float


def detect_support(
    detector: Detector, records: Sequence[Record], claims: Sequence[Sequence[Claim]]
) -> list[list[ClaimSupport] | RowError]:
    """Check each record's `claims`, of which there is at least one, in one batch.

    A sentence that is not among the claims, such as a sign-off with an invented link, is added if it is unsupported.
    """
    inputs = list(map(_build_input, records, claims, strict=True))
    results = _predict_support(detector, records, claims, dict(enumerate(inputs)))
    aligned_inputs = {}
    for index, item in enumerate(inputs):
        if not isinstance(supports := results[index], RowError):
            passages = align_value_formats(tuple(item.passages), item.question, supports)
            if passages != item.passages:
                aligned_inputs[index] = item._replace(passages=passages)
    return list((results | _predict_support(detector, records, claims, aligned_inputs)).values())


def _build_input(record: Record, claims: Sequence[Claim]) -> GroundingInput:
    from consensus.inference.detector.encoding import GroundingInput

    reply = record.answer or ""
    is_final_answer = record.kind in _FINAL_ANSWER_KINDS
    text = " ".join(claim.text for claim in claims) if is_final_answer else reply[slice(*find_reply_span(reply))]
    return GroundingInput(get_question(record), get_passages(record) or (), text, get_background(record))


def _predict_support(
    detector: Detector,
    records: Sequence[Record],
    claims: Sequence[Sequence[Claim]],
    inputs: Mapping[int, GroundingInput],
) -> dict[int, list[ClaimSupport] | RowError]:
    return {
        index: logits if isinstance(logits, RowError) else _assign_tokens(records[index], claims[index], logits)
        for index, logits in zip(inputs, detector.predict(list(inputs.values())), strict=True)
    }


def _assign_tokens(record: Record, claims: Sequence[Claim], logits: TokenLogits) -> list[ClaimSupport]:
    reply = record.answer or ""
    reply_start, reply_end = find_reply_span(reply)
    offsets = logits.offsets + reply_start

    def get_token(index: int) -> _Token:
        start, end = offsets[index].tolist()
        return _Token(start, end, logits.unsupported.item(index), logits.contradicted.item(index))

    if record.kind in _FINAL_ANSWER_KINDS:
        worst = get_token(int(logits.unsupported.argmax()))
        return [_summarize_tokens(reply, claim, [worst._replace(start=claim.start, end=claim.end)]) for claim in claims]
    flagged = list(map(get_token, (logits.unsupported > 0).nonzero()[0].tolist()))
    if flagged and "input_sentences" not in record.extra:
        claims = sorted([*claims, *_find_unlisted_claims(reply, reply_start, reply_end, claims, flagged)])
    # Text between claims, such as a list marker, counts for the next claim, so that every token counts.
    edges = [0, *offsets[:, 0].searchsorted([claim.end for claim in claims[:-1]]).tolist(), len(offsets)]
    supports = []
    for claim, (first, last) in zip(claims, pairwise(edges), strict=True):
        # Only a claim's flagged tokens and its least supported token affect its result.
        indices = (logits.unsupported[first:last] > 0).nonzero()[0].tolist()
        indices = indices or ([int(logits.unsupported[first:last].argmax())] if first < last else [])
        supports.append(_summarize_tokens(reply, claim, [get_token(first + index) for index in indices]))
    return supports


def _find_unlisted_claims(
    reply: str, reply_start: int, reply_end: int, claims: Sequence[Claim], flagged: Sequence[_Token]
) -> Iterator[Claim]:
    for start, end in find_sentence_spans(reply, reply_start, reply_end):
        if _has_overlap(flagged, start, end) and not _has_overlap(claims, start, end):
            yield Claim(start, end, clean_claim_text(reply[start:end]))


def _has_overlap(spans: Sequence[Claim | _Token], start: int, end: int) -> bool:
    """`spans` are sorted and disjoint."""
    index = bisect_right(spans, start, key=lambda span: span.end)
    return index < len(spans) and spans[index].start < end


def _summarize_tokens(reply: str, claim: Claim, tokens: Sequence[_Token]) -> ClaimSupport:
    if not tokens:
        return ClaimSupport(claim, 1.0, False, [])
    spans: list[list[int]] = []
    for token in (token for token in tokens if token.unsupported_logit > 0):
        start, end = max(token.start, claim.start), min(token.end, claim.end)
        if spans and not reply[spans[-1][1] : start].strip():
            spans[-1][1] = end
        elif reply[start:end].strip():
            spans.append(list(strip_span(reply, start, end)))
    worst = max(tokens, key=lambda token: token.unsupported_logit)
    probability = round(1 / (1 + math.exp(worst.unsupported_logit)), 4)
    return ClaimSupport(claim, probability, worst.contradicted_logit > 0, spans)
