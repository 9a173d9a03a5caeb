"""Splits an answer into claims, and checks each against the context and the samples."""

import math
import re
from collections.abc import Sequence

from consensus.core.errors import RowError
from consensus.core.records import Record, Sentence
from consensus.data.cells import parse_list
from consensus.semantics.answers import get_comparable_answer, get_comparable_samples, substitute_second_samples
from consensus.semantics.batching import run_batched
from consensus.semantics.claims.consistency import compute_field_agreement, compute_sample_support
from consensus.semantics.claims.conversation import get_earlier_tool_results, get_passages, get_question
from consensus.semantics.claims.detection import detect_support
from consensus.semantics.claims.grounding import ClaimSupport, SupportCoroutine, cite_evidence, compute_claim_support
from consensus.semantics.claims.retrieval import get_sentence_index
from consensus.semantics.claims.tool_history import check_earlier_results
from consensus.semantics.judge import Judge
from consensus.text.extraction.claims import Claim, build_claims_from_spans, clean_claim_text, extract_claims
from consensus.text.extraction.main_claim import is_factoid_question, is_single_claim, select_main_claims
from consensus.text.reasoning_tags import strip_reasoning
from consensus.text.structured import extract_json_fields

_DERIVATION_PATTERN = re.compile(r'\\boxed|\\fbox|<answer>|\d ?= ?[-$\d]|"(?:final_)?answer"\s*:', re.IGNORECASE)


def is_single_claim_record(record: Record) -> bool:
    """Return whether clustering alone scores the record: it has one short claim and no context."""
    if record.messages or record.kind == "long" or get_passages(record) is not None:
        return False
    return record.kind in ("choice", "reasoning") or is_single_claim(record.answer or "")


def extract_record_claims(record: Record) -> tuple[Claim, ...]:
    """Return the claims with their offsets in `answer`. Of a derivation, only the final answer is a claim."""
    reply = record.answer or ""
    if (input_sentences := record.extra.get("input_sentences")) is not None:
        return build_claims_from_spans(reply, _locate_sentences(reply, input_sentences))
    if record.kind != "long" and (record.kind in ("choice", "reasoning") or _DERIVATION_PATTERN.search(reply)):
        answer = get_comparable_answer(record)
        if (start := reply.rfind(answer)) < 0:
            return (Claim(0, len(reply), clean_claim_text(answer)),)
        return tuple(
            claim._replace(start=start + claim.start, end=start + claim.end) for claim in extract_claims(answer)
        )
    return extract_claims(reply)


def check_claims(
    records: Sequence[Record], judge: Judge, with_second: Sequence[bool]
) -> list[list[Sentence] | RowError]:
    """Check each record's claims against its context and samples, and its second model's where `with_second` is set."""
    claims = [_try_extract_claims(record) for record in records]
    pending = {
        index: record_claims
        for index, record_claims in enumerate(claims)
        if not isinstance(record_claims, RowError) and record_claims and any(get_passages(records[index]) or ())
    }
    detected: dict[int, list[ClaimSupport] | RowError] = {}
    if pending and (detector := judge.detector):
        results = detect_support(detector, [records[index] for index in pending], list(pending.values()))
        detected = dict(zip(pending, results, strict=True))
    checks = [
        _check_record_claims(record, claims[index], detected.get(index), judge, with_second[index])
        for index, record in enumerate(records)
    ]
    return run_batched(judge.check_support, checks)


def _try_extract_claims(record: Record) -> tuple[Claim, ...] | RowError:
    try:
        return extract_record_claims(record)
    except RowError as error:
        return error


def _check_record_claims(
    record: Record,
    claims: tuple[Claim, ...] | RowError,
    supports: list[ClaimSupport] | RowError | None,
    judge: Judge,
    with_second: bool,
) -> SupportCoroutine[list[Sentence]]:
    """`supports` is the detector's result, if it ran."""
    if isinstance(claims, RowError):
        raise claims
    if isinstance(supports, RowError):
        raise supports
    question, answer, passages = get_question(record), record.answer or "", get_passages(record)
    if supports:
        claims = tuple(support.claim for support in supports)
    sentences = [Sentence(text=answer[c.start : c.end], start=c.start, end=c.end, confidence=1.0) for c in claims]
    if passages is not None:
        source = get_sentence_index(passages)
        supports = supports or (yield from compute_claim_support(question, claims, source, judge))
        for sentence, support in zip(sentences, supports, strict=True):
            sentence["by_context"], sentence["spans"] = support.probability, support.spans
            sentence["evidence"] = cite_evidence(support, question, answer, source)
    elif judge.tells_entailment and (results := get_earlier_tool_results(record)):
        for index, probability in (yield from check_earlier_results(question, claims, results, judge)).items():
            sentences[index]["by_context"] = probability
    if record.samples:
        for index, probability in (
            yield from _check_against_samples(record, claims, judge, passages is not None)
        ).items():
            sentences[index]["by_samples"] = probability
    if with_second and record.second_samples:
        second = yield from _check_against_samples(
            substitute_second_samples(record), claims, judge, passages is not None
        )
        for index, probability in second.items():
            sentences[index]["by_second"] = probability
    for sentence in sentences:
        sentence["confidence"] = math.prod([sentence.get("by_context", 1.0), sentence.get("by_samples", 1.0)])
    return sentences


def _check_against_samples(
    record: Record, claims: tuple[Claim, ...], judge: Judge, has_context: bool
) -> SupportCoroutine[dict[int, float]]:
    """Score every claim but the main one. If there is a context, secondary claims are checked against it alone."""
    question, answer = get_question(record), get_comparable_answer(record)
    if len(extract_json_fields(answer)) == len(claims) > 0:
        return dict(enumerate(compute_field_agreement(answer, get_comparable_samples(record))))
    has_main = record.kind != "long" and (
        len(claims) == 1 or is_factoid_question(question) or any("```" in c.text for c in claims)
    )
    main = select_main_claims(question, claims) if has_main else ()
    if len(main) > 1:  # Every item of a list must be supported, and the samples are lists too.
        has_main, main = False, ()
    if has_main and has_context:
        return {}
    others = {index: claim for index, claim in enumerate(claims) if claim not in main}
    samples = [strip_reasoning(sample) for sample in record.samples or ()]
    probabilities = yield from compute_sample_support(
        question, list(others.values()), samples, judge, has_main or has_context
    )
    if has_context:  # A sample's omission is weak evidence against a claim that the context supports.
        probabilities = [probability**0.5 for probability in probabilities]
    return dict(zip(others, probabilities, strict=True))


def _locate_sentences(answer: str, input_sentences: object) -> list[tuple[int, int]]:
    """Return the offsets of the sentences that the user supplied, to which the user's labels refer."""
    spans, start = [], 0
    for sentence in map(str.strip, parse_list(input_sentences, "sentences")):
        if (start := answer.find(sentence, start)) < 0:
            raise RowError(f"the sentence {sentence[:40]!r} is not in the answer, or is out of order")
        spans.append((start, start := start + len(sentence)))
    return spans
