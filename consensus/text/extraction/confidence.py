"""Parsing of verbalized confidence. Ambiguous input returns None rather than a possibly wrong number."""

import re

from consensus.text.reasoning_tags import strip_reasoning

_NUMBER = r"(?:\d+(?:[.,]\d+)?|\.\d+)(?:e-\d+)?"
_PERCENT = r"\s?(?:\\?%|per ?cent\b)"
_VALUE = (
    rf"(?P<low>{_NUMBER})(?P<low_percent>{_PERCENT})?(?:\s?(?:-|–|to)\s?(?P<high>{_NUMBER}))?"
    rf"(?:(?P<percent>{_PERCENT})|\s?(?:/|out of|in)\s?(?P<scale>\d+(?:\.0)?))?(?![.,]?\d|\w)"
)
_MARKUP = r"""[\s*_"'`$<\[({~≈]{0,24}"""
_HEDGE = r"(?:(?:is|of|at|about|around|approximately|approx\.|roughly|maybe|probably)\s+)*"
_LABEL = r"\b(?:probability|confidence|certainty|likelihood|prob\b\.?)"
_LABELED_VALUE_PATTERN = re.compile(
    rf"{_LABEL}(?: (?:score|level))?(?P<hint> ?\([^()\n]*\))?[*_\"' ]*(?:[:=：>\n]|- |(?=[\d.]))"
    rf"{_MARKUP}{_HEDGE}{_VALUE}",
    re.IGNORECASE,
)
_INLINE_VALUE_PATTERN = re.compile(
    rf"{_LABEL}(?: score| level| (?:that|of|in|for) [^\n.:]{{0,80}}?(?:correct|right|answer|guess))?"
    rf"(?: is| of| would be|:){_MARKUP}{_HEDGE}{_VALUE}",
    re.IGNORECASE,
)
_VALUE_BEFORE_LABEL_PATTERN = re.compile(
    rf"(?<![\w.,-]){_VALUE}\s(?:confident|sure|certain|confidence|probability)\b", re.IGNORECASE
)
_STANDALONE_VALUE_PATTERN = re.compile(rf"{_MARKUP}{_HEDGE}{_VALUE}[\s*_\"'`$>\])}}.]*(?:\([^\n]*)?", re.IGNORECASE)
_VALUE_AFTER_ANSWER_PATTERN = re.compile(r"\S.*?(?:[,;:|(]| - )\s*(?P<low>0\.\d+|1\.0+)\)?\.?")
_ANSWER_LABEL_PATTERN = re.compile(r"(?:guess|answer)\W*$", re.IGNORECASE)
_ANSWER_LINE_PATTERN = re.compile(
    r"^[^\w\n]*(?:(?:final |exact )?answer|guess|explanation|reasoning|solution)[*_ ]*:.*", re.IGNORECASE | re.MULTILINE
)
_SELF_ASSESSMENT_PATTERN = re.compile(
    r"\b(?:I am|I'm|my)\b|[,;|(] ?(?:0\.\d+|1\.0+)\)?\.?$|, with|[.,;(] ?(?:probability|confidence)\b", re.IGNORECASE
)
_PLACEHOLDER_PATTERN = re.compile(r"<[^<>\n]*\b(?:between|from|number)\b[^<>\n]*>")


def parse_confidence(reply: str) -> float | None:
    """Parse the confidence that a model states in its reply.

    Accepts `0.8`, `80%`, `8/10`, `80`, and ranges, which yield their midpoint. The number must be next to a label
    such as "Probability" or "Confidence", or stand alone. If several numbers are labeled, the first is used.

    Args:
        reply: The model's reply. Reasoning blocks are ignored.

    Returns:
        A probability in [0, 1], or None if the reply states no confidence or is ambiguous.
    """
    text = _PLACEHOLDER_PATTERN.sub("", strip_reasoning(reply))
    if match := _STANDALONE_VALUE_PATTERN.fullmatch(text.strip()):
        return _parse_probability(match)
    if match := next((match for match in _LABELED_VALUE_PATTERN.finditer(text) if _is_field_label(match)), None):
        return _parse_probability(match)
    text = _ANSWER_LINE_PATTERN.sub(_mask_answer_digits, text)
    if match := _LABELED_VALUE_PATTERN.search(text):
        return _parse_probability(match)
    probability = _parse_unlabeled_confidence([line.strip() for line in text.splitlines() if line.strip()])
    # Prose has the lowest priority, because it often comments on a number stated earlier.
    match = _INLINE_VALUE_PATTERN.search(text) or _VALUE_BEFORE_LABEL_PATTERN.search(text)
    return _parse_probability(match) if probability is None and match else probability


def _is_field_label(match: re.Match[str]) -> bool:
    """Return whether the label starts a line or sentence, as a field name does, rather than being answer text."""
    before = match.string[max(0, match.start() - 40) : match.start()].rpartition("\n")[2]
    field_start = re.search(r"(?:^|[.,;|({<])[\W\d]*(?:(?:my|your|overall|final) )?$", before, re.IGNORECASE)
    return bool(field_start) or (":" in match[0] and not _ANSWER_LABEL_PATTERN.search(before) and match[0][0].isupper())


def _mask_answer_digits(line: re.Match[str]) -> str:
    """Mask the digits in an answer or explanation line, up to any statement of the model's own confidence."""
    self_assessment = _SELF_ASSESSMENT_PATTERN.search(line[0])
    end = self_assessment.start() if self_assessment else len(line[0])
    return re.sub(r"\d", "x", line[0][:end]) + line[0][end:]


def _parse_unlabeled_confidence(lines: list[str]) -> float | None:
    """Parse a confidence that has no label. Integers are rejected, because they may be a year or the answer."""
    for index, line in enumerate(lines[:3]):
        if index and _ANSWER_LABEL_PATTERN.search(lines[index - 1]):
            continue
        match = _STANDALONE_VALUE_PATTERN.fullmatch(line)
        is_fraction = match and (match["percent"] or match["scale"] or re.fullmatch(r"0?[.,]\d+|1\.0+", match["low"]))
        if match and is_fraction:
            # A number on the first line is the answer if another number follows it.
            if index == 0 and len(lines) > 1 and _STANDALONE_VALUE_PATTERN.fullmatch(lines[1]):
                continue
            return _parse_probability(match)
    match = _VALUE_AFTER_ANSWER_PATTERN.fullmatch(lines[0]) if lines else None
    return float(match["low"]) if match and not _ANSWER_LABEL_PATTERN.search(lines[0][: match.start("low")]) else None


def _parse_probability(match: re.Match[str]) -> float | None:
    bounds = [float(match[group_name].replace(",", ".")) for group_name in ("low", "high") if match[group_name]]
    scale_hint = re.search(r"(?:-|–|to|of|/) ?(\d+)\b|%", match.groupdict().get("hint") or "")
    if match["percent"] or match["low_percent"]:
        scale = 100.0
    elif match["scale"]:
        scale = float(match["scale"])
    elif scale_hint:
        scale = float(scale_hint[1] or 100)
    elif max(bounds) <= 1:
        scale = 1.0
    elif min(bounds) > 10:
        scale = 100.0
    else:
        return None  # Ambiguous scale: 8 may mean 8/10 or 8/100.
    return round(sum(bounds) / len(bounds) / scale, 10) if scale and max(bounds) <= scale else None
