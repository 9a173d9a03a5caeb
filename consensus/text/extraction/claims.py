"""Splitting of a reply into claims."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from consensus.text.boilerplate import is_boilerplate
from consensus.text.keywords import has_substring
from consensus.text.reasoning_tags import Span, find_reply_span
from consensus.text.refusals import is_refusal
from consensus.text.segmentation import chunk_sentence, find_sentence_spans
from consensus.text.structured import canonicalize_code, extract_json_fields

_SOURCE = r"(?:passages?|documents?|docs?|sources?|context|article|text|information|(?:structured )?data|excerpts?)"
_SOURCE_ID = r"(?:passages?|documents?|docs?|sources?) ?#?\d+(?:(?:,|,? and|,? &) (?:passage )?\d+)*"
_MODIFIER = r"(?:the |these |this )?(?:(?:provided|given|above|retrieved|three|available) )*"
_CITATION_PATTERN = re.compile(
    rf" ?(?:\[\^?\d{{1,3}}\^?(?:[,-] ?\d{{1,3}})*\](?:\([^()\s]*\))?|【[^【】]{{1,40}}】"
    rf"|[(\[](?:(?:see|from|in|source:|as \w+ in|according to|\w+ed in) )?{_SOURCE_ID}[^()\[\]]{{0,20}}[)\]])"
    rf"|,? ?\b(?:based on|according to|as (?:\w+ed (?:in|by)|per)|(?<![\w,] )(?:in|from)) {_MODIFIER}(?:{_SOURCE_ID}"
    rf"|{_SOURCE})"
    rf"(?: (?:provided|given|in {_MODIFIER}(?:{_SOURCE_ID}|{_SOURCE})))*(?:,|(?=[.:]))"
    rf"|\b{_MODIFIER}(?:{_SOURCE_ID}|{_SOURCE}) (?:also )?(?:states?|says?|mentions?|notes?|suggests?|explains?"
    r"|indicates?) that"
    rf"|^{_SOURCE_ID}:",
    re.IGNORECASE,
)
_CITATION_SUBSTRINGS = ("[", "【", "passage", "doc", "source", "text", "article", "information", "data", "excerpt")
_LABEL_PATTERN = re.compile(r"(?:\d{1,3}[.)]|step \d+[:.]|(?:final )?answer:) ", re.IGNORECASE)
_DISCOURSE_MARKER_PATTERN = re.compile(
    r"(?:(?:sure|certainly|of course|well|so|therefore|however|additionally|furthermore|moreover|overall|finally"
    r"|in (?:summary|conclusion|short|addition))[,!] |(?:please )?note(?: that|:) "
    r"|it(?:'s| is) (?:important|worth) \w+ \w* ?that )+",
    re.IGNORECASE,
)
_PREAMBLE_PATTERN = re.compile(r"(?:here(?:'s| is| are)|below (?:is| are)|the following)\b[^\d]*$", re.IGNORECASE)
_DISCLAIMER_PATTERN = re.compile(
    r"(?:please |always |be sure to |it(?:'s| is) (?:always )?\w+ to |(?:i|we)(?: would|'d)? recommend )*"
    r"(?:consult|check|talk|speak|seek)\w* .{0,30}\b(?:doctor|physician|pharmacist|professional|provider|lawyer"
    r"|advis[eo]r)",
    re.IGNORECASE,
)
_ADDRESS_PATTERN = re.compile(r"\b(?:[Yy]our?|I)\b|[你您]")
_HEADING_PATTERN = re.compile(r"(?m)^[ \t]*(?:#{1,6}[ \t]+|\*\*[^*\n.]{1,60}\*\*:?[ \t]*$)")
_LIST_MARKER_PATTERN = re.compile(r"[ \t]*(?:[-*+•]|\d{1,3}[.)])[ \t]*")
_PRONOUN_PATTERN = re.compile(r"(?:It|Its|He|His|She|Her|They|Their|This|These)\b")
_MIN_SENTENCE_WORDS = 5


class Claim(NamedTuple):
    start: int
    end: int
    text: str
    """The claim without citations, emphasis markup and attribution phrases."""
    antecedent: str = ""
    """The header of the claim's list, or the previous claim if this one starts with a pronoun."""
    is_list_item: bool = False

    @property
    def is_fragment(self) -> bool:
        return len(self.text.split()) < _MIN_SENTENCE_WORDS and len(self.text) < 40 and not self.text.endswith("。")


@lru_cache(maxsize=1 << 12)
def extract_claims(reply: str) -> tuple[Claim, ...]:
    """Split `reply` into claims: one per sentence, JSON field or code block.

    If no sentence qualifies as a claim, the whole reply is returned as one claim.
    """
    start, end = find_reply_span(reply)
    if fields := extract_json_fields(reply[start:end]):
        return tuple(Claim(start + field.start, start + field.end, str(field)) for field in fields)
    spans = [(start, end)] if canonicalize_code(reply[start:end]) else find_sentence_spans(reply, start, end)
    claims = tuple(_iter_claims(reply, spans)) if len(spans) > 1 or end - start > 300 else ()
    return claims or ((Claim(start, end, clean_claim_text(reply[start:end])),) if start < end else ())


def build_claims_from_spans(reply: str, spans: Sequence[Span]) -> tuple[Claim, ...]:
    """Return one claim per user-supplied span, without filtering."""
    return tuple(Claim(start, end, clean_claim_text(reply[start:end])) for start, end in spans)


def clean_claim_text(sentence: str) -> str:
    """Strip markup, citations and leading discourse markers from `sentence`. Code is returned unchanged."""
    if canonicalize_code(sentence):
        return sentence
    text = sentence[label.end() :] if (label := _LABEL_PATTERN.match(sentence)) else sentence
    text = text.replace("__", "").replace("*", "").replace("`", "")
    if has_substring(text, _CITATION_SUBSTRINGS):
        text = _CITATION_PATTERN.sub("", text)
    text = " ".join(text.split())
    discourse_marker = _DISCOURSE_MARKER_PATTERN.match(text)
    text = text[discourse_marker.end() :] if discourse_marker else text
    return text or (sentence if len(sentence) < 8 else "")


def _iter_claims(reply: str, spans: Sequence[Span]) -> Iterator[Claim]:
    """Yield the claims in `spans`, skipping headings, boilerplate, follow-up questions, disclaimers and refusals."""
    list_header = previous_claim = ""
    for start, end in spans:
        sentence, line_start = reply[start:end], reply.rfind("\n", max(0, start - 12), start) + 1
        if canonicalize_code(sentence):
            yield Claim(start, end, sentence)
            continue
        text = clean_claim_text(sentence)
        is_list_item = start - line_start < 12 and bool(_LIST_MARKER_PATTERN.fullmatch(reply, line_start, start))
        is_heading = start - line_start < 12 and _HEADING_PATTERN.match(reply, line_start)
        if is_heading or _PREAMBLE_PATTERN.match(text) or (text.endswith((":", "：")) and not re.search(r"\d", text)):
            list_header = "" if _PREAMBLE_PATTERN.match(text) else text
        elif any(map(str.isalnum, text)) and not (
            is_boilerplate(text)
            or (text.endswith(("?", "？")) and _ADDRESS_PATTERN.search(text))
            or _DISCLAIMER_PATTERN.match(text)
            or is_refusal(sentence)
        ):
            antecedent = previous_claim if _PRONOUN_PATTERN.match(text) else ""
            for first, last in chunk_sentence(reply, start, end):
                chunk = text if (first, last) == (start, end) else clean_claim_text(reply[first:last])
                yield Claim(first, last, chunk, list_header if is_list_item else antecedent, is_list_item)
            previous_claim = antecedent or text
