"""Extraction of the answer that is compared and graded, and of its tokens, from a reply."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import jiter

from consensus.core.records import Generation, Kind
from consensus.text.boilerplate import is_boilerplate
from consensus.text.extraction.final_answer import find_explicit_answer, find_implicit_answer
from consensus.text.reasoning_tags import Span, find_reply_span, strip_span
from consensus.text.refusals import is_refusal
from consensus.text.segmentation import find_sentence_spans
from consensus.text.values.parsing import is_quantity_question

_PLAIN_TEXT_PATTERN = re.compile(r"[^\n<\[{\\:：*!?◁=]*")
_PREFILTER_PATTERN = re.compile(
    r"answer|option|choice|antwort|réponse|respuesta|r[ei]sposta|答|正解|정답|উত্তর|assistantfinal|\. "
)
_LEADING_LABEL_PATTERN = re.compile(r"(?:\**(?:(?:final )?answer|guess)\**:\**\s*)*", re.IGNORECASE)
_JSON_OBJECT_PATTERN = re.compile(r"(?:```(?:json)?\s*)?(\{.*\})\s*(?:```)?", re.DOTALL)
_JSON_ANSWER_PATTERN = re.compile(
    r'"(?:final[_ ]?)?answer"\s*:\s*("(?:[^"\\]|\\.)*"|\[[^\[\]]*\]|[^,}\s]+)', re.IGNORECASE
)
_ARITHMETIC_PATTERN = re.compile(r"[\d)] ?[-+*/x×÷] ?\$?[\d(][^=\n]{0,40}= ?\$?[-<\d]")
_MAX_ANSWER_WORDS = 8


class Answer(NamedTuple):
    text: str
    """The answer, or an empty string if the reply has no final answer."""
    logprobs: list[float] | None
    """Log probabilities of the tokens that overlap `text`."""
    tokens: Sequence[str] = ()


def extract_generated_answer(reply: Generation, kind: Kind, question: str = "") -> Answer:
    """Extract the answer from a reply to this library's prompt template, where a short answer is a single line."""
    text = _join_spans(reply.text, _find_answer_spans(reply.text, kind, question, reply.cut_off, True))
    if reply.tokens is None or reply.logprobs is None:
        return Answer(text, None)
    # Search again in the joined tokens, which differ from the text if a character spans two tokens.
    spans = _find_answer_spans("".join(reply.tokens), kind, question, reply.cut_off, True)
    answer_start, answer_end = spans[0][0], spans[-1][1]
    token_ends = accumulate(map(len, reply.tokens))
    answer_tokens = [
        (token, round(logprob, 5))
        for token, token_end, logprob in zip(reply.tokens, token_ends, reply.logprobs, strict=True)
        if token_end > answer_start and token_end - len(token) < answer_end and answer_start < answer_end
    ]
    return Answer(text, [logprob for _, logprob in answer_tokens], [token for token, _ in answer_tokens])


def extract_answer(reply: str, kind: Kind = "short", question: str = "") -> str:
    """Extract the answer from a reply to an arbitrary prompt, with no assumption about its format."""
    if _is_bare_answer(reply, kind):
        return reply.strip()
    return _join_spans(reply, _find_answer_spans(reply, kind, question, False, False))


def _is_bare_answer(reply: str, kind: Kind) -> bool:
    """Fast check that `reply` has no markup, label, reasoning or second sentence."""
    if kind == "reasoning" or not _PLAIN_TEXT_PATTERN.fullmatch(reply):
        return False
    lowercase = reply.lower()
    return not (lowercase.startswith("analysis") or _PREFILTER_PATTERN.search(lowercase))


def _join_spans(reply: str, spans: list[Span]) -> str:
    text = ", ".join(reply[start:end] for start, end in spans)
    start, end = spans[0]
    if "\\" in text and reply[start - 1 : start] == '"' == reply[end : end + 1]:
        with suppress(ValueError):  # Decode the escapes of a JSON string.
            return str(jiter.from_json(reply[start - 1 : end + 1].encode()))
    return text


@lru_cache(maxsize=1 << 13)
def _find_answer_spans(reply: str, kind: Kind, question: str, is_truncated: bool, uses_template: bool) -> list[Span]:
    if _is_bare_answer(reply, kind):
        return [strip_span(reply, 0, len(reply))]
    start, end = find_reply_span(reply)
    if kind == "long" or start == end:
        return [(_LEADING_LABEL_PATTERN.match(reply, start, end).end(), end)]  # type: ignore[union-attr]
    if span := _find_json_answer(reply, start, end):
        return [span]
    if uses_template and kind == "short":
        start, end = _find_first_content_line(reply, start, end)
    if kind == "reasoning":
        if (explicit_spans := find_explicit_answer(reply, start, end)) or is_truncated:
            return explicit_spans or [(end, end)]
        return [(start, end) if is_refusal(reply[start:end]) else find_implicit_answer(reply, start, end, question)]
    start = _LEADING_LABEL_PATTERN.match(reply, start, end).end()  # type: ignore[union-attr]
    explicit_spans = find_explicit_answer(reply, start, end)
    # In prose, a long sentence after "the answer is" or "Answer:" is only the start of the answer.
    if explicit_spans and (
        reply.count(" ", *explicit_spans[0]) < _MAX_ANSWER_WORDS
        or reply[: explicit_spans[0][0]].rstrip().endswith(("{", ">"))
    ):
        return explicit_spans
    if "=" in reply and _ARITHMETIC_PATTERN.search(reply, start, end) and is_quantity_question(question):
        return [find_implicit_answer(reply, start, end, question)]
    return [_trim_boilerplate(reply, start, end, kind)]


def _find_json_answer(reply: str, start: int, end: int) -> Span | None:
    object_match = _JSON_OBJECT_PATTERN.fullmatch(reply, start, end)
    matches = object_match and [*_JSON_ANSWER_PATTERN.finditer(reply, *object_match.span(1))]
    if not matches:
        return None
    answer_start, answer_end = matches[-1].span(1)
    return (
        (answer_end, answer_end)
        if matches[-1][1] == "null"
        else None
        if reply[answer_start] == "{"
        else (answer_start + 1, answer_end - 1)
        if reply[answer_start] == '"'
        else (answer_start, answer_end)
    )


def _find_first_content_line(reply: str, start: int, end: int) -> Span:
    start = _LEADING_LABEL_PATTERN.match(reply, start, end).end()  # type: ignore[union-attr]
    while (line_end := reply.find("\n", start, end)) >= 0:
        line = reply[start:line_end].strip()
        if not is_boilerplate(line) and not line.endswith(":"):
            return strip_span(reply, start, line_end)
        start, end = strip_span(reply, line_end, end)
    return start, end


def _trim_boilerplate(reply: str, start: int, end: int, kind: Kind) -> Span:
    """Trim leading and trailing boilerplate. A short first line followed by prose is taken as the whole answer."""
    spans = find_sentence_spans(reply, start, end)
    content_spans = [span for span in spans if not is_boilerplate(reply[slice(*span)])]
    if not content_spans or len(spans) == 1:
        return start, end
    start, end = (
        start if content_spans[0] == spans[0] else content_spans[0][0],
        end if content_spans[-1] == spans[-1] else content_spans[-1][1],
    )
    line, _, rest = reply[start:end].partition("\n")
    is_short_answer_line = (
        len(line.split()) <= 4
        and not re.match(r"[-*#•]|\d+[.)] |```", line)
        and not line.rstrip("* \r").endswith((":", ",", "：", "!"))
    )
    if (
        kind != "sentence"
        and is_short_answer_line
        and len(content_spans) > 1
        and content_spans[1][0] > start + len(line)
        and (reply.count(" ", *content_spans[1]) > 2 or ": " in reply[slice(*content_spans[1])])
        and not re.match(r"\s*(?:[-*•]|\d+[.)]|\(?[B-Z][.)]) ", rest)
    ):
        return strip_span(reply, start, start + len(line))
    return start, end
