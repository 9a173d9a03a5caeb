"""Selects the claim to show to a reviewer, and formats its citation."""

from collections.abc import Mapping
from itertools import groupby
from typing import Any

from consensus.core.records import Sentence


def find_weakest_claim(row: Mapping[str, Any]) -> Sentence | None:
    """Return a stored record's lowest-confidence claim, or None if it has at most one claim and no citation."""
    sentences: list[Sentence] = row.get("sentences") or []
    has_detail = len(sentences) > 1 or any("evidence" in sentence or sentence.get("spans") for sentence in sentences)
    return min(sentences, key=lambda sentence: sentence["confidence"]) if has_detail else None


def format_citation(sentence: Sentence) -> str:
    """Format a claim's verdict and evidence, with passages numbered from 1."""
    evidence = sentence.get("evidence")
    if not evidence:
        return ""
    if "text" not in evidence:
        return evidence["verdict"]
    connector = "; nearest is" if evidence["verdict"] == "not mentioned" else " by"
    return f'{evidence["verdict"]}{connector} passage {evidence["passage"] + 1}: "{evidence["text"]}"'


def split_by_support(sentence: Sentence) -> list[tuple[str, bool]]:
    """Split a claim's text into maximal segments, each paired with whether it lies in an unsupported span."""
    spans = sentence.get("spans") or ()
    characters = enumerate(sentence["text"], sentence["start"] if spans else 0)
    segments = groupby(characters, lambda item: any(start <= item[0] < end for start, end in spans))
    return [("".join(character for _, character in items), is_unsupported) for is_unsupported, items in segments]
