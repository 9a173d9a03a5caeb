"""Finds the retrieved passages that a RAG application has inserted into a prompt.

Only explicit structure counts: a tag, a JSON key, a label, or a line that introduces a block of sources.
"""

import json
import re
from bisect import bisect
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

type Span = tuple[int, int]

_MIN_PASSAGE_LENGTH = 12
_SOURCE = (
    r"(?:[ck]onte[xs]t[eo]?s?|do[ck]ument(?:os?|en?|s|ation)?|docs?|passages?|sources?|excerpts?|extracts?|extraits?"
    r"|snippets?|articles?|chunks?|fragment[oi]?s?|knowledge|references?|evidence|facts|quellen?|fuentes?"
    r"|search[ _-]results?|上下文|已知信息|参考(?:资料|信息|内容)|文档)"
)
_MATERIAL = (
    rf"(?:{_SOURCE}|informa[tc]i[oó]n(?:en|s)?|info|data|text|content|material|notes|entries|results|records|sections"
    r"|matches)"
)
"""These nouns name a source only with a qualifier, as in "relevant information"."""
_QUALIFIER = r"(?:retrieved|relevant|related|provided|supporting|background|known|available|web|search)"
_NAME = (
    rf"(?:(?:\w+[ _-])?(?:{_QUALIFIER}|{_SOURCE})[ _-](?:\w+[ _-])?{_MATERIAL}|(?:\w+[ _-])?{_SOURCE}(?:[ _-]base)?)"
)
_MARKUP = r"[ \t#*=\[\]【】-]{0,40}+"
_SCOPE = r"(?:following|these|this|below|here|based|using|from|only|folgenden?|siguientes?|suivante?s?)"

_TAG = re.compile(rf"(?i)<(?P<slash>/?)(?P<name>{_NAME}(?:[ _-]?\d+)?)(?:\s[^<>]{{0,300}})?>")
_JSON_KEY = re.compile(rf'(?i)"{_NAME}"\s*:\s*(?="|\[)')
_FENCE = re.compile(r"(?m)(?:^|(?<=: ))[ \t]*(-{3,}+|={3,}+|\"{3}|'{3}|`{3}|~{3})(?:\w*[ \t]*$)?")
_MENTION = re.compile(rf"(?i)\b{_SOURCE}\b|\b{_SCOPE}\b[^.\n]{{0,40}}\b{_MATERIAL}\b")
_LABEL = re.compile(
    rf"(?im)^{_MARKUP}(?:(?:start|begin)(?: of)? )?{_NAME}(?: block)?(?: ?[#\[]?\d{{1,3}}\]?)?(?: \([^()\n]{{0,80}}\))?"
    rf"(?:{_MARKUP}(?:[:：]\**|$)|[\]】])|(?<=[.!?] )(?:context|documents|sources):"
)
_INTRODUCTION = re.compile(
    rf"(?i)\b{_SCOPE}\b[^.:\n]{{0,40}}\b{_MATERIAL}\b(?:[^:\n]{{0,160}}:[ \t]*\n|:)"
    r"|\bpieces of (?:retrieved )?context\b(?s:.{0,400}?)\n(?:-{3,})?\n"
)
"""The second alternative is LangChain's default prompts, whose passages follow the instructions with no label."""
_SECTION_END = re.compile(
    rf"(?im)^{_MARKUP}(?:(?:\w+ )?(?:question|query|frage|pregunta|问题|instructions?|history)|task|rules|guidelines)"
    rf"(?:{_MARKUP}(?:[:：]|$)|[\]】])|^{_MARKUP}end (?:of )?{_SOURCE}"
)
_DIRECTIVE = re.compile(
    r"(?i)\W*(?:\d+\W+)?(?:(?:always|never|only|please|do not|don't) )?"
    r"(?:answer|respond|reply|cite|quote|say|tell|prefer|describe|invent|mention|ignore|i|i'm|my|you are|you're)\b"
)
"""The start of an instruction to the model, or of the user's description of their own situation."""
_STATEMENT = re.compile(r"[.|}](?:\s|$)|。|(?: \S{1,30}+){6}")
"""A sentence, a table or a record, which an outline or a checklist lacks."""
_STRUCTURE = re.compile(r"[\n:：【]|</")


class SplitPrompt(NamedTuple):
    passages: tuple[str, ...]
    remainder: str
    """The instructions and the question."""


def split_prompt(prompt: str) -> SplitPrompt:
    """Separate the passages in one system or user message from its other text."""
    return _split_prompt(prompt) if _STRUCTURE.search(prompt) else SplitPrompt((), prompt)


@lru_cache(maxsize=1024)
def _split_prompt(prompt: str) -> SplitPrompt:
    edges = [0, *(edge for span in _find_passages(prompt) for edge in span), len(prompt)]
    parts = [prompt[start:end].strip() for start, end in pairwise(edges)]
    return SplitPrompt(tuple(parts[1::2]), "\n".join(filter(None, parts[::2])))


def _find_passages(text: str) -> list[Span]:
    def filter_passages(blocks: Iterable[Span]) -> list[Span]:
        return [(start, end) for start, end in blocks if _is_passage(text[start:end])]

    if spans := filter_passages(_find_tagged(text)) or filter_passages(_find_json_values(text)):
        return spans
    # A passage may itself contain a fence or a label, which then covers only a small part of it.
    candidates = [filter_passages(find(text)) for find in (_find_fenced, _find_labeled, _find_introduced)]
    longest = max(map(_sum_lengths, candidates))
    return next(spans for spans in candidates if 2 * _sum_lengths(spans) >= longest)


def _sum_lengths(spans: list[Span]) -> int:
    return sum(end - start for start, end in spans)


def _is_passage(block: str) -> bool:
    return len(block.strip()) >= _MIN_PASSAGE_LENGTH and bool(_STATEMENT.search(block)) and not _DIRECTIVE.match(block)


def _find_tagged(text: str) -> list[Span]:
    """Return the innermost elements that hold much of the text: a `<source>` inside a document is only its name."""
    spans: list[Span] = []
    starts: dict[str, int] = {}
    for tag in _TAG.finditer(text):
        if not tag["slash"]:
            starts[tag["name"]] = tag.end()  # An earlier, unclosed one was only mentioned in the instructions.
        elif (start := starts.pop(tag["name"], None)) is not None:
            first_child = bisect(spans, (start, 0))
            is_crossing = first_child > 0 and spans[first_child - 1][1] > start
            if not is_crossing and 3 * _sum_lengths(spans[first_child:]) < tag.start() - start:
                spans[first_child:] = [(start, tag.start())]
    return spans


def _find_json_values(text: str) -> Iterator[Span]:
    """Yield the first source field of a message that is a JSON object."""
    if text.lstrip().startswith("{") and (key := _JSON_KEY.search(text)):
        with suppress(ValueError, RecursionError):
            yield key.end(), json.JSONDecoder().raw_decode(text, key.end())[1]


def _find_fenced(text: str) -> Iterator[Span]:
    """Yield the blocks between two rules or fences, if the text before them mentions a source."""
    position, is_introduced = 0, False
    while (opening := _FENCE.search(text, position)) and (end := text.find(opening[1], opening.end())) >= 0:
        is_introduced = is_introduced or bool(_MENTION.search(text, position, opening.start()))
        if is_introduced:
            yield opening.end(), end
        position = end + len(opening[1])


def _find_labeled(text: str) -> Iterator[Span]:
    """A label that repeats with no number is a field of few-shot examples, and one in a code block is code."""
    matches = list(_LABEL.finditer(text))
    counts, fences = Counter(match[0] for match in matches), [fence.start() for fence in re.finditer("```", text)]
    labels = [match for match in matches if counts[match[0]] == 1 and bisect(fences, match.start()) % 2 == 0]
    for label, limit in zip(labels, [*(label.start() for label in labels[1:]), len(text)], strict=False):
        yield label.end(), _find_section_end(text, label.end(), limit)


def _find_introduced(text: str) -> Iterator[Span]:
    if introduction := _INTRODUCTION.search(text):
        yield introduction.end(), _find_section_end(text, introduction.end(), len(text))


def _find_section_end(text: str, start: int, limit: int) -> int:
    """A label that repeats, as in an FAQ, is part of the passage. A final question or instruction is not."""
    labels = list(_SECTION_END.finditer(text, start, limit))
    last_offsets = {label[0]: label.start() for label in labels}
    end = min(last_offsets.values(), default=limit)
    body, _, paragraph = text[start:end].rstrip().rpartition("\n\n")
    is_request = paragraph.endswith(("?", "？")) or _DIRECTIVE.match(paragraph)
    return start + len(body) if is_request and body.strip() else end
