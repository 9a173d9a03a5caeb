"""Removal of reasoning blocks before a reply, and of hallucinated conversation turns after it."""

import re

type Span = tuple[int, int]

_NAME = r"(?:seed:)?(?:think(?:ing)?|thoughts?|reason(?:ing)?|analysis|scratchpad|reflection|inner_monologue)"
_OPENING_TAG = rf"<{_NAME}>|\[{_NAME}\]|◁think▷|<\|(?:begin_of_thought|start_thinking|think)\|>|<\|channel>thought"
_CLOSING_TAG = rf"</{_NAME}>|\[/{_NAME}\]|◁/think▷|<\|(?:end_of_thought|end_thinking|/think)\|>|<channel\|>"
# Harmony channels, with their special tokens or after the decoder has removed them.
_CHANNEL = r"<\|channel\|>\s*(?:analysis|commentary)|(?-i:\A\s*analysis(?=[A-Z][a-z' ]))"
_FINAL_CHANNEL = r"<\|channel\|>\s*final\s*(?:<\|message\|>)?|assistantfinal"
_TAG_PATTERN = re.compile(rf"(?P<opens>{_OPENING_TAG}|{_CHANNEL})|{_CLOSING_TAG}|{_FINAL_CHANNEL}", re.IGNORECASE)
_RESPONSE_START_PATTERN = re.compile(
    r"\s*(?:<(?:response|output|solution)>|<\|(?:begin_of_solution|start_response)\|>)?\s*", re.I
)
_RESPONSE_END_PATTERN = re.compile(
    r"</(?:response|output|solution)>|<\|(?:end|return|end_of_solution|end_response)\|>", re.I
)
_NEXT_TURN_PATTERN = re.compile(r"\n[ \t]*(?:Q|Question|Passage|Human|User)[ \t]*:")


def find_reply_span(text: str) -> Span:
    """Return the span of the reply outside reasoning blocks. It is empty if `text` is one unclosed reasoning block."""
    start, end = 0, len(text)
    if "<" in text or "[" in text or "◁" in text or "analysis" in text or "assistantfinal" in text:
        start, end = _find_span_outside_reasoning(text)
        start = min(end, _RESPONSE_START_PATTERN.match(text, start).end())  # type: ignore[union-attr]
        if end_tag := _RESPONSE_END_PATTERN.search(text, start, end):
            end = end_tag.start()
    start, end = strip_span(text, start, end)
    if (
        "\n" in text
        and (turn := _NEXT_TURN_PATTERN.search(text, start, end))
        and not _is_preamble(text[start : turn.start()])
    ):
        return strip_span(text, start, turn.start())
    return start, end


def strip_reasoning(text: str) -> str:
    return text[slice(*find_reply_span(text))]


def has_reasoning_end_tag(text: str) -> bool:
    return any(not tag["opens"] for tag in _TAG_PATTERN.finditer(text))


def is_reasoning_tag(token: str) -> bool:
    return bool(_TAG_PATTERN.fullmatch(token))


def get_reasoning_end_tag(prompt: str) -> str:
    """Return the tag that closes a reasoning block left open at the end of `prompt`, or "" if there is none."""
    opening_tag = re.search(rf"(?:<({_NAME})>|\[({_NAME})\])\s*$", prompt[-40:], re.IGNORECASE)
    return "" if not opening_tag else f"\n</{opening_tag[1]}>\n\n" if opening_tag[1] else f"[/{opening_tag[2]}]"


def strip_span(text: str, start: int, end: int) -> Span:
    part = text[start:end]
    start += len(part) - len(part.lstrip())
    return start, start + len(part.strip())


def _find_span_outside_reasoning(text: str) -> Span:
    """Return the last non-blank span outside reasoning blocks. An unmatched end tag closes a block from the prompt."""
    span, start, in_reasoning = (len(text), len(text)), 0, False
    for tag in _TAG_PATTERN.finditer(text):
        if not tag["opens"]:
            span, start, in_reasoning = span if in_reasoning else (tag.end(), tag.end()), tag.end(), False
        elif not in_reasoning and (not (before := text[start : tag.start()].strip(" \t")) or before[-1] in "\n>"):
            # An opening tag counts only at a line start or after another tag. Elsewhere it is literal text.
            span, in_reasoning = (start, tag.start()) if before.strip() else span, True
    return span if in_reasoning or not text[start:].strip() else (start, len(text))


def _is_preamble(text: str) -> bool:
    """Return whether `text` introduces the next line, as a heading or a restated passage does."""
    return text.rstrip().endswith(":") or bool(_NEXT_TURN_PATTERN.match(f"\n{text}"))
