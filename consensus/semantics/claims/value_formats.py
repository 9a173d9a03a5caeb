"""Rewrites a context's dates and quantities in an answer's format, since the detector cannot convert them."""

from collections.abc import Iterator, Sequence

from consensus.semantics.claims.grounding import ClaimSupport
from consensus.semantics.claims.retrieval import get_sentence_index
from consensus.text.values.parsing import are_values_equal, find_values, normalize_value_text
from consensus.text.values.quantities import Quantity


def align_value_formats(passages: tuple[str, ...], question: str, supports: Sequence[ClaimSupport]) -> tuple[str, ...]:
    """Where an unsupported claim's evidence has one of its values in another format, add the claim's format there."""
    source, aligned = get_sentence_index(passages), list(passages)
    for support in supports:
        if not support.spans or not any(map(str.isdigit, support.claim.text)):
            continue
        for excerpt in source.retrieve_evidence(support.claim, question, is_main_claim=True):
            original = passages[excerpt.passage][excerpt.start : excerpt.end]
            if insertions := dict(_find_equal_values(original, support.claim.text)):
                text = normalize_value_text(original)
                for offset in sorted(insertions, reverse=True):
                    text = f"{text[:offset]} ({insertions[offset]}){text[offset:]}"
                aligned[excerpt.passage] = aligned[excerpt.passage].replace(original, text, 1)
    return tuple(aligned)


def _find_equal_values(evidence: str, claim: str) -> Iterator[tuple[int, str]]:
    """Yield the end offset of each value in the normalized `evidence` that `claim` writes differently, and how."""
    for start, end, value in find_values(claim):
        spelling = normalize_value_text(claim)[start:end]
        if spelling in normalize_value_text(evidence):
            continue
        for _, offset, other in find_values(evidence):
            # A bare number equals a quantity with any unit.
            has_units = all(item.unit for item in (value, other) if isinstance(item, Quantity))
            if has_units and are_values_equal(value, other):
                yield offset, spelling
