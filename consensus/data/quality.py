"""Continuous answer quality, read from a column or computed as token F1 against the gold answers."""

import dataclasses
import string
from collections import Counter
from collections.abc import Sequence

import numpy as np

from consensus.core.errors import ConsensusError
from consensus.data.score_table import ScoreTable, find_header
from consensus.data.score_table_builder import to_float_array

_STRIP_PUNCTUATION = str.maketrans("", "", string.punctuation)


def add_quality(score_table: ScoreTable, source: str) -> ScoreTable:
    """Add `quality` from `source`, a column name or `token_f1`. Without labels, binarize it at its midpoint."""
    if source == "token_f1" and score_table.has_records and not find_header(score_table.rows[0], source):
        pairs = ((row.get("answer"), row.get("answers")) for row in score_table.rows)
        quality = np.array([compute_token_f1(answer or "", gold) if gold else np.nan for answer, gold in pairs])
    else:
        quality = to_float_array(score_table.get_column(source), source)
    valid_quality = quality[~np.isnan(quality)]
    if not len(valid_quality) or np.isinf(valid_quality).any():
        raise ConsensusError(f"{source} in {score_table.name} is all blank or has inf; token_f1 needs gold answers")
    if not np.isnan(score_table.correct).all():
        return dataclasses.replace(score_table, quality=quality)
    midpoint = (
        0.5
        if valid_quality.min() >= 0 and valid_quality.max() <= 1
        else float(valid_quality.min() + valid_quality.max()) / 2
    )
    correct = np.where(np.isnan(quality), np.nan, quality >= midpoint)
    return dataclasses.replace(score_table, quality=quality, correct=correct, quality_threshold=midpoint)


def compute_token_f1(answer: str, gold: Sequence[str]) -> float:
    """Return the SQuAD token F1: the maximum over the gold answers, ignoring case, punctuation and articles."""

    def compute_f1(gold_tokens: Counter[str]) -> float:
        return (
            2 * (answer_tokens & gold_tokens).total() / (answer_tokens.total() + gold_tokens.total())
            if answer_tokens or gold_tokens
            else 1.0
        )

    answer_tokens = _count_tokens(answer)
    return max(map(compute_f1, map(_count_tokens, gold)))


def _count_tokens(text: str) -> Counter[str]:
    return Counter(
        word for word in text.lower().translate(_STRIP_PUNCTUATION).split() if word not in ("a", "an", "the")
    )
