"""Scoring a reply that has both text and tool calls. Each part is compared with the same part of the samples."""

import re
from collections.abc import Callable, Sequence
from itertools import islice

from consensus.core.records import Record, clear_comparisons, mark_failed, replace
from consensus.core.tool_calls import is_tool_call, split_reply
from consensus.pipeline.stages.scoring import ScoringStage
from consensus.scores.registry import select_confidence_method
from consensus.text.extraction.claims import extract_claims

_ANNOUNCEMENT = re.compile(r"(?i)(?:\w+, )?(?:let me|let['’]s|i['’]ll|i will|i['’]m going to|(?:one|just a) moment)\b")
_SUBORDINATE_CLAUSE = re.compile(r"(?i)[;:—]|, (?-i:[a-z])|\b(?:because|since|which|as|but)\b")


def score_by_part(
    scoring_stage: ScoringStage, score_batch: Callable[[list[Record]], list[Record]], records: Sequence[Record]
) -> list[Record]:
    """Score `records`, giving a reply with text and tool calls the lower score of its two parts.

    Args:
        scoring_stage: Determines which records have scores to compute.
        score_batch: Computes the scores of a batch.
        records: Records without errors.

    Returns:
        The scored records, with their replies unchanged.
    """
    parts = [
        _split_record(record)
        if _has_mixed_reply(record) and scoring_stage.plan_scores(record).evidence_methods
        else None
        for record in records
    ]
    batch = [part for record, record_parts in zip(records, parts, strict=True) for part in record_parts or [record]]
    scored = iter(score_batch(batch))
    return [
        _merge_parts(scoring_stage, record, list(islice(scored, len(record_parts)))) if record_parts else next(scored)
        for record, record_parts in zip(records, parts, strict=True)
    ]


def _has_mixed_reply(record: Record) -> bool:
    if not record.messages or record.answer is None:
        return False
    return any(
        split_reply(reply)[1] for reply in (record.answer, *(record.samples or ()), *(record.second_samples or ()))
    )


def _split_record(record: Record) -> list[Record]:
    def select_part(get_part: Callable[[str], str]) -> Record:
        return replace(
            clear_comparisons(record),
            answer=get_part(record.answer or ""),
            samples=record.samples and list(map(get_part, record.samples)),
            second_samples=record.second_samples and list(map(get_part, record.second_samples)),
        )

    def get_text(reply: str) -> str:
        return _find_asserted_text(reply, record.question) or _get_calls(reply)

    answer = record.answer or ""
    if not is_tool_call(_get_calls(answer)):
        return [select_part(get_text)]
    # A call's name and arguments are not claims that a context or an earlier tool result could support.
    messages = [message for message in record.messages or () if message["role"] not in ("tool", "function")]
    calls_part = replace(select_part(_get_calls), context=None, passage_ends=None, messages=messages)
    return [calls_part] if get_text(answer) == calls_part.answer else [select_part(get_text), calls_part]


def _get_calls(reply: str) -> str:
    return split_reply(reply)[1] or reply


def _find_asserted_text(reply: str, question: str) -> str:
    """Return the text from its first claim to its last, ignoring sentences that only announce the call."""
    text, calls_json = split_reply(reply)
    if calls_json is None:
        return reply
    known_numbers = set(re.findall(r"\d+", question + calls_json))
    claims = [
        claim
        for claim in extract_claims(reply)
        if claim.start < len(text)
        and not (
            (opening := _ANNOUNCEMENT.match(claim.text))
            and not _SUBORDINATE_CLAUSE.search(claim.text, opening.end())
            and known_numbers.issuperset(re.findall(r"\d+", claim.text))
        )
    ]
    return text[claims[0].start : claims[-1].end] if claims else ""


def _merge_parts(scoring_stage: ScoringStage, record: Record, parts: Sequence[Record]) -> Record:
    """Clusters and entropy are those of the part with the lower confidence."""
    for part in parts:
        if part.error:
            return mark_failed(record, part.error, part.retry)
    scores: dict[str, float | None] = {}
    for name in dict.fromkeys(name for part in parts for name in part.confidence_by):
        values = [value for part in parts if (value := part.confidence_by.get(name)) is not None]
        is_reversed = any(name in part.meta.get("lower_is_surer", ()) for part in parts)
        scores[name] = (max if is_reversed else min)(values, default=None)
    source = select_confidence_method(scoring_stage.selection.method_by_name, scores) or ""
    weakest = next(part for part in parts if part.confidence_by.get(source) == scores.get(source))
    sentences = []
    for part in parts:
        offset = (record.answer or "").find(part.answer or "")
        sentences += [
            sentence | {"start": sentence["start"] + offset, "end": sentence["end"] + offset}
            for sentence in part.sentences or ()
        ]
    versions = {name: version for part in parts for name, version in part.meta.get("versions", {}).items()}
    inputs = ("answer", "samples", "second_samples", "messages", "context", "passage_ends")
    return replace(
        weakest,
        **{name: getattr(record, name) for name in inputs},
        confidence_by=scores,
        sentences=sentences or None,
        meta=weakest.meta | {"versions": versions},
    )
