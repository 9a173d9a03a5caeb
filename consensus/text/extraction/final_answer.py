"""Extraction of the final answer from a reply that contains reasoning steps."""

import re
from collections.abc import Iterator

from consensus.text.boilerplate import is_boilerplate
from consensus.text.keywords import has_substring
from consensus.text.normalization import NUMBER_WORD_PATTERN
from consensus.text.reasoning_tags import Span, strip_span
from consensus.text.segmentation import find_sentence_spans
from consensus.text.values.datetimes import DATETIME_PATTERN
from consensus.text.values.parsing import find_values, is_quantity_question, parse_value
from consensus.text.values.quantities import QUANTITY_PATTERN, Quantity, find_quantities

_BOX_PATTERN = re.compile(r"\\(?:boxed|fbox|framebox)(?![a-z]) *|<\|begin_of_box\|>")
_BRACE_PATTERN = re.compile(r"\\.|[{}]", re.DOTALL)
_BOX_SEPARATOR_PATTERN = re.compile(
    r"(?:[\s$,;&]|\\[()\[\], ]|\\q?quad|\\text\{ ?(?:and|or) ?\}|\b(?:and|or)\b|[a-z](?:_\{?\d\}?)? ?=)*"
)
_TAG_PATTERN = re.compile(r"<(?:final_)?answer>|\[answer\]", re.IGNORECASE)
_END_TAG_PATTERN = re.compile(r"</(?:final_)?answer>|\[/answer\]|\Z", re.IGNORECASE)
_ANSWER_WORD = r"answer|antwort|réponse|respuesta|resposta|risposta|ответ|答案|答え|정답|उत्तर|উত্তর"
_MARKER_SUBSTRINGS = (*_ANSWER_WORD.split("|"), "box", "guess", "option", "choice", "正解", "####", "a:")
"""Every box, tag, label and phrase that marks an answer contains one of these."""
_MODIFIER = r"(?:(?:the|my|our|final|correct|exact|best|short|right) )*"
_LABEL_PATTERN = re.compile(
    rf"(?:(?:^|(?<=[.!?。] )|(?<=: ))[ \t>#*_-]*{_MODIFIER}(?:{_ANSWER_WORD}|guess|(?<=correct )(?:option|choice))"
    r"|final answer|答案)"
    rf"(?:[*_ ]*[:：]|[*_ ]*$(?=\n))|^#### *(?=[-$\d][^\n ]*(?: \w+)?[ \t]*$)(?!\d+\. )|^A: *(?=[^\n]*\Z)",
    re.IGNORECASE | re.MULTILINE,
)
_PHRASE_PATTERN = re.compile(
    r"\b(?:the|my|our|final|correct|so) (?:(?:final|correct|best|right) )?(?:answer|(?<=correct )(?:option|choice)"
    r"|(?<=best )(?:option|choice))"
    r"(?: to [^.:\n]{1,60}?)? (?:is|would be|must be|should be|will be)\b(?: therefore| thus| then| indeed)?,?"
    r"|^answer is\b"
    r"|\b(?:antwort (?:ist|lautet)|réponse(?: correcte)? est|respuesta(?: correcta)? es|resposta(?: correta)? é"
    r"|risposta(?: corretta)? è)\b|答案[是为為]|答えは|正解は|정답은"
    r"|উত্তর হল",
    re.IGNORECASE | re.MULTILINE,
)
_COMMENTARY_PATTERN = re.compile(
    r"(?:not|correct|right|wrong|incorrect|consistent|based|reasonable|valid|unclear|that|as follows|in the|\w+ed)\b"
)
_LABEL_SEPARATOR_PATTERN = re.compile(r"[\s:：]*(?:(?<=\S)[*_]{1,2}(?=\s)|(?<=:)\*\*)?\s*")
_MATH_OR_BOLD_PATTERN = re.compile(
    r"\\\[(.+?)\\\]|\\\((.+?)\\\)|\$\$(.+?)\$\$|\$(?!\d[\d,.]* [a-z]{2})([^$\n]+?)\$(?!\d)|\*\*([^*\n]+)\*\*", re.DOTALL
)
_EXPLANATION_PATTERN = re.compile(
    r",? (?:because|since|which|as (?:it|this|shown|the))\b|, (?:so|as|i hope)\b|; | [-–—] (?=[a-z]{2})|[。।]"
)
_TRUNCATION_PATTERN = re.compile(r"(?:[,:=+*/(\\{-]|\b(?:and|then|so|but|the|an?|of|is|to|we|by|with|that|which))$")
_TRAILING_PREPOSITION_PATTERN = re.compile(
    r"\b(?:for|in|over|after|with|per|of|on|at|from|across|during|all|among|step) (?:the |all |a )?$", re.I
)
_CONCLUSION_PREFIX_PATTERN = re.compile(r".*\b(?:so|therefore|thus|hence),? ", re.DOTALL)
_VERIFICATION_PATTERN = re.compile(
    r"[\W_]*(?:(?:let's|let me|to|we can|quick|double|sanity)[ -])*(?:check|verif\w+)\b", re.IGNORECASE
)
_CONCLUSION_PATTERN = re.compile(r"[\W_]*(?:so|therefore|thus|hence)\b", re.IGNORECASE)
_BULLET_PATTERN = re.compile(r"\n[ \t]*[-*•] $")
_MAX_ANSWER_LENGTH = 500
"""Maximum number of characters from an answer marker to the end of the answer."""


def find_explicit_answer(text: str, start: int, end: int) -> list[Span] | None:
    """Return the spans of the last boxed, tagged or labeled answer. Adjacent boxes form one multi-part answer."""
    if not has_substring(text, _MARKER_SUBSTRINGS):
        return None
    boxes = list(_iter_boxes(text, start, end))
    markers = [
        marker
        for pattern in (_TAG_PATTERN, _LABEL_PATTERN, _PHRASE_PATTERN)
        for marker in pattern.finditer(text[:end], start)
    ]
    last_box_end = boxes[-1][1] if boxes else start - 1
    trailing_markers = sorted((marker for marker in markers if marker.end() > last_box_end), key=re.Match.end)[-8:]
    candidates = [(marker, span) for marker in trailing_markers if (span := _find_marked_answer(text, marker, end))]
    has_value = bool(boxes) or any(parse_value(text[slice(*span)]) for _, span in candidates)
    for marker, span in reversed(candidates):
        content = text[slice(*span)]
        # After a value, a phrase such as "The answer is small enough" is commentary, not a new answer.
        if marker.re is not _PHRASE_PATTERN or not has_value or parse_value(content) or not content[0].islower():
            return [span]
    if not boxes:
        return None
    first_index = len(boxes) - 1
    while first_index and _BOX_SEPARATOR_PATTERN.fullmatch(text, boxes[first_index - 1][1], boxes[first_index][0]):
        first_index -= 1
    return list({text[slice(*content_span)]: content_span for *_, content_span in boxes[first_index:]}.values())


def find_implicit_answer(text: str, start: int, end: int, question: str) -> Span:
    """Return the span of the final result of reasoning that has no answer marker. It is empty for truncated text."""
    spans = [span for span in find_sentence_spans(text, start, end) if not is_boilerplate(text[slice(*span)])]
    # A box that `find_explicit_answer` did not return is unclosed, so the reply is truncated.
    if (
        not spans
        or _BOX_PATTERN.search(text, start, end)
        or _TRUNCATION_PATTERN.search(text[slice(*spans[-1])][-12:].rstrip("*"))
    ):
        return end, end
    expects_quantity = is_quantity_question(question)
    spans = _drop_verification_sentences(text, spans)
    # A bold answer at the start takes precedence over the numbers in a trailing list.
    if _BULLET_PATTERN.search(text, max(0, spans[-1][0] - 8), spans[-1][0]):
        spans = [span for span in spans[:2] if "**" in text[slice(*span)] and _is_result_sentence(text[slice(*span)])][
            :1
        ] or spans
    for first, last in reversed(spans[-3:] if expects_quantity else spans[-1:]):
        matches = [*_MATH_OR_BOLD_PATTERN.finditer(text, max(first, last - _MAX_ANSWER_LENGTH), last)]
        for match in reversed(matches):
            span = _trim_answer_span(text, *match.span(match.lastindex or 0))
            if (parse_value(text[slice(*span)]) or (match[5] and not expects_quantity)) and not re.search(
                r"\d|:$", text[match.end() : last] + text[span[1] - 1].strip("0123456789")
            ):
                return span
        if parse_value(text[slice(*(span := _trim_answer_span(text, first, last)))]):
            return span
        if value_span := _find_result_value(text, max(first, last - _MAX_ANSWER_LENGTH), last, question):
            return value_span
    return spans[-1]


def _drop_verification_sentences(text: str, spans: list[Span]) -> list[Span]:
    indices = [index for index, span in enumerate(spans) if index and _VERIFICATION_PATTERN.match(text, *span)]
    # Keep all sentences if a conclusion follows the verification.
    return spans[: indices[0]] if indices and not _CONCLUSION_PATTERN.match(text, *spans[-1]) else spans


def _is_result_sentence(sentence: str) -> bool:
    return bool(QUANTITY_PATTERN.search(sentence)) and not re.search(r"(?i)\bstep\b|[:=]", sentence)


def _iter_boxes(text: str, start: int, end: int) -> Iterator[tuple[int, int, Span]]:
    """Yield the start, end and content span of each outermost box."""
    while box := _BOX_PATTERN.search(text, start, end):
        content_start = box.end()
        if text.startswith("{", content_start):
            depth = 0
            for brace in _BRACE_PATTERN.finditer(text, content_start, end):
                if not (depth := depth + {"{": 1, "}": -1}.get(brace[0], 0)):
                    break
            else:
                return
            span, start = strip_span(text, content_start + 1, brace.start()), brace.end()
        else:
            terminator = re.compile(r"<\|end_of_box\|>|\Z" if box[0][0] == "<" else r"\$|\\[)\]]|\.?(?:\s|\Z)").search(
                text, content_start, end
            )
            assert terminator
            span, start = (content_start, terminator.start()), max(terminator.start(), content_start)
        while inner := re.compile(r"\\(?:boxed|fbox|text(?:bf)?|math(?:bf|rm))\{([^{}]*|\\\w+\{[^{}]*\})\}").fullmatch(
            text, *span
        ):
            span = strip_span(text, *inner.span(1))
        if span[0] < span[1]:
            yield box.start(), start, span


def _find_marked_answer(text: str, marker: re.Match[str], end: int) -> Span | None:
    if marker.re is _TAG_PATTERN:
        closing_tag = _END_TAG_PATTERN.search(text, marker.end(), end)
        start, end = strip_span(text, marker.end(), closing_tag.start() if closing_tag else end)
        return _trim_answer_span(text, start, end) if start < end else None
    start = _LABEL_SEPARATOR_PATTERN.match(text, marker.end(), end).end()  # type: ignore[union-attr]
    end = min(end, start + _MAX_ANSWER_LENGTH)
    if marker.re is _PHRASE_PATTERN and _COMMENTARY_PATTERN.match(text, start, end):
        return None
    spans = find_sentence_spans(text, start, end)
    if not spans:
        return None
    # The sentence splitter parses "18. Done" as a list item.
    number = re.compile(r"\d+(?=[.)] )").match(text, start)
    answer_start, answer_end = number.span() if number else spans[0]
    delimited = _MATH_OR_BOLD_PATTERN.match(text, start, end)
    if delimited and not re.match(r" ?(?:,|and|or) ?[$\\*]| (?:thousand|\w+illion)", text[delimited.end() : end]):
        answer_start, answer_end = strip_span(text, *delimited.span(delimited.lastindex or 0))
    elif explanation := _EXPLANATION_PATTERN.search(text, answer_start + 1, answer_end):
        answer_end = explanation.start()
    span = _trim_answer_span(text, answer_start, answer_end)
    return span if span[0] < span[1] and not text[span[0] : span[1]].endswith(":") else None


def _trim_answer_span(text: str, start: int, end: int) -> Span:
    """Trim a final period, brackets around a single number, a computation before "=", or text after a quantity."""
    start, end = strip_span(text, start, end)
    part = text[start:end].rstrip("*_")
    end = start + len(part.removesuffix(".").removesuffix("。").rstrip("*_ "))
    start = end - len(text[start:end].lstrip("*_ "))
    if wrapped := re.compile(r"[\[(]([-$\d./]+)[\])]|([-$\d,./]+)!+|\\?\[\s*(.+?)\s*\\\]").fullmatch(text, start, end):
        start, end = wrapped.span(wrapped.lastindex or 0)
    left, equals, _ = text[start:end].rpartition("=")
    if equals and not re.search(r"[<>!,]|\b(?:and|or)\b|\\[lg]e", re.sub(r"\d,\d", "", left)):
        result = strip_span(text, start + len(left) + 1, end)
        is_equation = (
            re.search(r"(?<![\\a-zA-Z])[a-z](?![a-z])", left) and re.search(r"[-+^\d]", left) and "=" not in left
        )
        if (
            (not is_equation and isinstance(parse_value(text[slice(*result)]), Quantity))
            or (not re.search("[a-z]", re.sub(r"\\[a-z]+", "", left)) and left.strip())
            or "=" in left
        ):
            start, end = result
    quantity = QUANTITY_PATTERN.match(text, start, end)
    if (
        quantity
        and not DATETIME_PATTERN.match(text, start, end)
        and re.match(r", [^\W\d]{2}| \(|,? (?:in|for|left|each|per|on|at)\b", text[quantity.end() : end])
    ):
        return start, end if re.search(r"\b(?:or|and) \W?\d", text[quantity.end() : end]) else quantity.end()
    return start, end


def _find_result_value(text: str, start: int, end: int, question: str) -> Span | None:
    """Return the span of the value most likely to be the sentence's result.

    This is the last number, preferring those that neither follow a preposition nor appear in `question`.
    """
    if (datetime_match := DATETIME_PATTERN.search(text, start, end)) and not is_quantity_question(question):
        return datetime_match.span()
    start = max(start, text.rfind("=", start, end) + 1, text.rfind(">>", start, end) + 2)
    if (conclusion := _CONCLUSION_PREFIX_PATTERN.match(text, start, end)) and find_values(text[conclusion.end() : end]):
        start = conclusion.end()
    spans = [
        (start + match.start(), start + match.end(), quantity) for match, quantity in find_quantities(text[start:end])
    ]
    if len(spans) == 2 and text[spans[0][1] : spans[1][0]].strip(" ,") in ("and", "or"):
        return spans[0][0], spans[1][1]
    if text[start - 1 : start] in ("=", ">"):
        spans = spans[:1]
    spans += [
        (*word.span(), value)
        for word in NUMBER_WORD_PATTERN.finditer(text, start, end)
        if word[0] != "one" and isinstance(value := parse_value(word[0]), Quantity)
    ]
    spans.sort()
    question_numbers = {value.number for *_, value in find_values(question) if isinstance(value, Quantity)}
    for predicate in (
        lambda offset, quantity: not _TRAILING_PREPOSITION_PATTERN.search(text, max(0, offset - 16), offset),
        lambda offset, quantity: quantity.number not in question_numbers,
    ):
        spans = [span for span in spans if predicate(span[0], span[2])] or spans  # type: ignore[no-untyped-call]
    if (
        spans
        and not is_quantity_question(question)
        and _TRAILING_PREPOSITION_PATTERN.search(text, 0, spans[-1][0])
        and re.match(r"\W*wh(?:o|ich|ere)\b", question, re.I)
    ):
        return None
    return spans[-1][:2] if spans else None
