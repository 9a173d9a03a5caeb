"""Input features for what a small encoder computes poorly: exact n-gram matches and arithmetic."""

import math
import re
from collections.abc import Iterator
from enum import IntEnum
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from consensus.inference.detector.packing import TokenIds

MAX_MATCH_LENGTH = 6
_NUMBER = re.compile(r"\d(?:\d{0,2}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d*(?:[.,]\d+)?)")
_UNIT_FACTORS = [7, 12, 24, 60, 100, 1000]
_MAX_OPERANDS = 64


class NumberOrigin(IntEnum):
    """How a number in the answer can be obtained. The first that applies is used."""

    STATED = 1
    """It equals a number in the context or the question."""
    DERIVED_IN_ANSWER = 2
    """One operation on numbers in the question or the answer gives it."""
    DERIVED_FROM_CONTEXT = 3
    UNKNOWN = 4


def compute_match_lengths(left: TokenIds, right: TokenIds) -> tuple[TokenIds, TokenIds]:
    """For each token of each sequence, return the length of the longest n-gram through it that the other one has."""
    left_lengths, right_lengths = np.zeros_like(left), np.zeros_like(right)
    is_equal = np.zeros((len(left) + 1, len(right) + 1), bool)  # The extra row and column end every match.
    np.equal(left[:, None].astype(np.int32), right.astype(np.int32), out=is_equal[:-1, :-1])
    left_ends, right_ends = np.divmod(np.flatnonzero(is_equal), len(right) + 1)
    for n in range(1, MAX_MATCH_LENGTH + 1):
        offsets = np.arange(n)[:, None]
        left_lengths[left_ends - offsets] = right_lengths[right_ends - offsets] = n
        continues = is_equal[left_ends + 1, right_ends + 1]
        left_ends, right_ends = left_ends[continues] + 1, right_ends[continues] + 1
    return left_lengths, right_lengths


def classify_numbers(context: str, question: str, answer: str) -> Iterator[tuple[int, int, NumberOrigin]]:
    """Yield the start offset, end offset and origin of each number in `answer`."""
    if not (matches := list(_NUMBER.finditer(answer))):
        return
    in_context, in_question, in_answer = map(_find_numbers, (context, question, answer))
    stated, from_context = {*in_context, *in_question}, None
    for match in matches:
        value, tolerance = _parse_number(match[0])
        if value in stated:
            yield *match.span(), NumberOrigin.STATED
            continue
        operands = [number for number in in_question + in_answer if number != value]
        if (abs(_apply_operations(operands, _UNIT_FACTORS) - value) <= tolerance).any():
            yield *match.span(), NumberOrigin.DERIVED_IN_ANSWER
            continue
        if from_context is None:
            from_context = _apply_operations(in_question + in_context, _UNIT_FACTORS)
        is_derived = (abs(from_context - value) <= tolerance).any()
        yield *match.span(), NumberOrigin.DERIVED_FROM_CONTEXT if is_derived else NumberOrigin.UNKNOWN


def _find_numbers(text: str) -> list[float]:
    return list(dict.fromkeys(_parse_number(number)[0] for number in _NUMBER.findall(text)))


@lru_cache(maxsize=1 << 12)
def _parse_number(text: str) -> tuple[float, float]:
    """Return the value and its rounding tolerance. A comma is a decimal separator unless it groups thousands."""
    is_grouped = "." in text or len(text.rpartition(",")[2]) == 3
    text = text.replace(",", "" if is_grouped else ".")
    decimal_count = len(text.partition(".")[2])
    return float(text), 0.5 * math.pow(10, -decimal_count) if decimal_count else 0.005


def _apply_operations(operands: list[float], factors: list[int]) -> NDArray[np.float64]:
    """Return every sum, difference, product, quotient, percentage and unit conversion of two operands."""
    values = np.array(operands[:_MAX_OPERANDS])
    left, right = values[:, None], values[None, :]
    with np.errstate(all="ignore"):
        fraction, percentage = left * right / 100, 100 * left / right
        results = [left + right, left - right, left * right, left / right, left * factors, left / factors]
        results += [fraction, left + fraction, left - fraction, percentage, abs(percentage - 100)]
    return np.concatenate([result.ravel() for result in results])
