"""Phrase-based refusal detection. If a judge is available, it makes the final decision (`semantics/zero_shot.py`)."""

import re
from functools import lru_cache

from consensus.text.boilerplate import is_boilerplate
from consensus.text.keywords import has_keyword
from consensus.text.normalization import is_blank, normalize_text
from consensus.text.segmentation import split_sentences

_SOURCE = (
    r"(?:contexts?|passages?|texts?|documents?|documentation|docs|articles?|sources?|excerpts?|snippets?|materials?"
    r"|information|data|search results?|knowledge base|records?|paragraphs?|content|files?|transcript|question)"
)
_ADVERB = r"(?:\b(?:\w+ly|just|still|also|quite|even|yet) )?"
_DO_NOT = r"(?:(?:do|does|did) not|don'?t|doesn'?t|didn'?t)"
_CANNOT = (
    r"(?:can'?t|cannot|can not|couldn't|could not|won't|will not|wouldn't"
    rf"|{_ADVERB}(?:unable|not {_ADVERB}(?:able|allowed"
    r"|permitted|in a position)) to|wasn't able to|failed to)"
)
_ANSWER_VERB = (
    r"(?:answer|determine|say|tell|know|find|locate|identify|confirm|verify|infer|ascertain|recall|remember|predict)"
)
_SOURCE_VERB = (
    r"(?:say|mention|provide|contain|specify|state|include|give|cover|address|discuss|indicate|offer|have|list|answer"
    r"|tell|name|identify|describe|explain|reveal|detail|show)"
)
_PASSIVE = r"(?:mentioned|stated|specified|provided|given|found|included|covered|addressed|available|listed|discussed)"
_INFO = r"(?:information|info|details?|data|knowledge|context|records?|mention|answer|reference|indication)"
_PHRASE_START = r"(?=\b\w|n't|[^\x00-\x7f])"
"""Saves trying every alternative at the positions inside a word."""
_REFUSAL_PATTERN = re.compile(
    f"{_PHRASE_START}(?:"
    + "|".join(
        (
            # The model lacks the knowledge.
            rf"\bi {_ADVERB}{_DO_NOT} {_ADVERB}(?:know|recall|remember|recogni[sz]e)\b",
            rf"\bi {_ADVERB}{_DO_NOT} {_ADVERB}(?:have|see|possess) (?:[\w'-]+,? ){{0,4}}(?:{_INFO}|access|ability|way"
            r"|idea|anything)\b",
            r"\bi(?: have|'ve| found| see| lack) (?:no(?! doubt)|never heard|the \w+ to|insufficient|enough)\b"
            r"|\bi haven't (?:heard|found)",
            rf"(?:^|\bi'm |\bi am ){_ADVERB}(?:not {_ADVERB}(?:too |100% )?(?:sure|certain|aware|familiar)|unsure"
            r"|unaware|unfamiliar)\b",
            # The model is unable or unwilling to answer.
            rf"(?:^|\b(?:i|we)(?:'m|'re| am| are| was)? ){_ADVERB}{_CANNOT} (?:be able to "
            rf"|seem to )?{_ADVERB}(?:{_ANSWER_VERB}|work out|figure out|provide|help|assist|do (?:that|this|so)"
            r"|give|share|comply|fulfil+|discuss|access|browse|see|offer|speculate|disclose|comment|respond|look"
            r"|be (?:sure|certain))\b",
            rf"\b(?:something|question|one) (?:that )?i {_CANNOT}"
            r"|\bnot something (?:that )?i(?: can| know| have| am|'m)",
            r"\bi(?: must| have to| will|'ll| need to|'ll have to)? (?:\w+ly )?(?:decline|refuse)\b"
            r"|\bi(?:'d| would) (?:rather|prefer) not\b",
            # The context lacks the answer.
            rf"\b{_SOURCE}\b(?: [\w']+){{0,4}} (?:{_DO_NOT}|fails? to) {_ADVERB}"
            rf"(?:(?:seem|appear) to )?{_SOURCE_VERB}\b",
            rf"\b{_SOURCE}\b(?: [\w']+){{0,3}} (?:(?:\w+s|contain|make|say|provide|give|have|offer) (?:no {_INFO}"
            rf"|nothing)|(?:is|are) (?:silent|insufficient|not (?:enough|sufficient))|lacks? (?:\w+ )?{_INFO})\b",
            rf"\b(?:none of|nothing in|neither of|nowhere in) (?:[\w']+ ){{0,3}}{_SOURCE}\b",
            rf"(?:\bnot|n't) {_ADVERB}{_PASSIVE} (?:anywhere )?(?:in|by|within|from) (?:[\w']+ ){{0,4}}{_SOURCE}\b",
            rf"\b(?:{_INFO}|that|this) (?:is not|isn't|was not|are not) {_ADVERB}(?:{_PASSIVE}(?: to me)?$"
            rf"|in (?:\w+ ){{1,2}}{_SOURCE})",
            r"(?:^|\bthere(?:'s| is| are| was| seems to be)? ?)(?:no|not enough|insufficient|n't (?:enough|any)"
            rf"|not any) (?:[\w-]+ ){{0,2}}{_INFO}(?: (?:[a-z]+ed|available|about|on|of|to|in|regarding|for|that|is"
            r"|was|here)\b|$)",
            rf"\bno (?:\w+ )?(?:{_SOURCE}|matches) (?:\w+ )?(?:found|retrieved|available|provided)\b",
            # The model requests clarification.
            r"^(?:(?:could|can|would) you (?:please )?|please )(?:clarify|specify|rephrase|be more specific)\b"
            r"|^wh\w+(?: \w+){0,3} (?:do you mean|are you (?:referring to|asking about))",
            r"\bi(?:'m| am) not (?:seeing|finding) (?:any|a |an )",
            # The question is unanswerable.
            rf"\b(?:impossible|not possible|n't possible|no way(?: for me)?) to {_ADVERB}(?:{_ANSWER_VERB}|provide)\b"
            r"|\bno way of knowing",
            rf"(?:^|\b(?:it|this|that|answer|question|information) ){_CANNOT} be {_ADVERB}(?:determined|answered"
            r"|found|inferred|known)\b",
            rf"{_CANNOT} be {_ADVERB}(?:determined|answered|found|inferred) (?:from|in|based on|with"
            rf"|using) (?:\w+ ){{0,3}}{_SOURCE}",
            r"\b(?:beyond|outside)(?: of)? (?:the scope of )?(?:my|what i)\b|\b(?:unclear|not clear) from\b"
            r"|\bi(?:'d| would)? need more (?:information|context|details)",
            r"^(?:(?:the )?answer is |it(?:'s| is) )?(?:unknown|unanswerable|no answer|no idea|no clue|n/a|idk"
            rf"|not {_PASSIVE}|not known)$|^no idea\b",
            # The most common refusals in several other languages.
            r"我?不知道|无法(?:回答|确定|提供)|(?:没有|未)(?:提到|提及|相关信息)|わかりません|分かりません"
            r"|\bje ne sais pas\b|\bich wei(?:ß|ss) (?:es )?nicht\b|\bno lo sé\b"
            r"|\bwei(?:ß|ss) ich (?:\w+ )?nicht\b|\bich habe (?:\w+ )?keine information"
            r"|\bno (?:tengo|dispongo de) (?:\w+ )?información|\bno puedo (?:responder|ayudar)|\bnão sei\b"
            r"|\bnon lo so\b"
            r"|\bje (?:ne peux pas répondre|(?:n'ai pas|ne dispose pas(?: de)?) (?:cette |d')information)|я не знаю",
        )
    )
    + ")"
)
_KEYWORD_LIST = """
i t n no not none nothing nowhere neither dont doesnt didnt cant cannot unsure unaware unfamiliar unable unclear unknown
unanswerable lack lacks insufficient fail fails failed silent impossible beyond outside clarify specify specific
rephrase mean referring asking idk pas nicht keine non
"""
_KEYWORDS = frozenset(_KEYWORD_LIST.split())
"""Every ASCII match of `_REFUSAL_PATTERN` has one of these. "t" is from "don't", and "n" from "n/a"."""
_PREFILTER_PATTERN = re.compile(
    r"n'?t\b|\bno|cannot|\bun|impossible|insufficient|decline|refuse|n/a|idk|never|neither|silent|lack|fail|beyond"
    r"|outside|need more|clarif|specif|rephrase|you mean|referring|asking about|[^\x00-\x7f]|\bpas\b|nicht"
)
"""Negative words, without which a text is no refusal."""
_NON_ANSWER_PATTERN = re.compile(
    r"(?:(?:i'm|i am) )?(?:\w+ )?(?:sorry|afraid)\W*$|(?:i|my) (?:\w+ )?apolog|sorry (?:for|about)"
    r"|as an? (?:ai|language|large|virtual|text)"
    r"|(?:i'm|i am) (?:just |only )?an? (?:ai|language|large|virtual|text)"
    r"|(?:unfortunately|regrettably|hmm+|honestly|therefore)\W*$"
    r"|(?:my|as of my) (?:\w+ )?(?:knowledge|training|data|information|update)"
    r"|i(?:'ve| have)? (?:looked|searched|checked|reviewed|read|understand|appreciate)\b"
    r"|(?:please|try|consider|check|consult|contact|refer|visit|ask|if you"
    r"|for (?:the most|more|accurate|up-to-date|this|that|such)|to (?:find|get|answer|learn))\b"
    r"|(?:you|i|we)(?:'d|'ll)? (?:\w+ ){0,2}(?:recommend|suggest|advise|encourage|try|want to|wish to|need|check"
    r"|consult|contact|find|help|look|ask)\b"
    r"|(?:could|can|would) you\b|it (?:would|may|might) be (?:best|helpful|better|worth)"
    r"|.*\b(?:may|might|could|would|should) (?:be able to|have|help|know)\b"
    rf"|(?:it|they|(?:\w+ ){{0,3}}{_SOURCE}(?: [\w']+){{0,2}}) (?:(?:\w+ly|just) )?(?:discuss|describe|cover|focus"
    r"|talk|deal|address|concern|(?:is|are) (?:\w+ )?about)"
    rf"|(?:it|they|(?:\w+ ){{0,3}}{_SOURCE}(?: [\w']+){{0,2}}) (?:(?:only|just|mainly|mostly) \w+"
    r"|(?:provides?|gives?|contains?) (?:\w+ )?information)"
    r"|it(?:'s| is) possible that|(?:it|this|he|she|they) (?:may|might|could) be an? (?:small|local|private|recent"
    r"|new|niche|minor|lesser)|.*\b(?:fictional|obscure|misspel|not (?:\w+ )?(?:well|widely))"
)
"""An apology, advice, a justification, or a description of the sources."""
_ELLIPTICAL_PATTERN = re.compile(
    rf"(?:it |they )?(?:{_DO_NOT} {_ADVERB}{_SOURCE_VERB}|(?:says?|makes?|gives?) no(?:thing)?"
    r"|not (?:who|what|when|where|how|the)"
    r"|n(?:one|either)(?: of (?:them|these))? \w+s?)\b"
)
_CONTRAST_PATTERN = re.compile(r"[,;—–]? ?\b(?:but|however|(?<=.)though|(?<=.)although|that said|still)\b,? ?|[;—]| - ")
_GUESS_PATTERN = re.compile(
    r"(?:^|, |\b(?:so|and) )(?:maybe|perhaps|probably|possibly|(?:most )?likely|i(?:'d| would) (?:say|guess)"
    r"|i (?:think|believe|guess|suspect)|my (?:best )?guess|it(?:'s| is| was) (?:probably|likely)"
    r"|it (?:might|may|could) be)\b"
)
_PREAMBLE_PATTERN = re.compile(
    r"based on|according to|from |given |without|after |since |because|while |although |as |in |with |to be|looking"
    r"|having "
    r"|(?:\w+ ){0,3}(?:sorry|afraid)|\w+ly\b|therefore|so\b|hmm|no\b|抱歉|对不起|lo siento"
    r"|(?:je suis )?désolée?|(?:es )?tut mir leid|desculpe"
)
_NAME_OR_NUMBER_PATTERN = re.compile(r"\d|(?<=[\w,] )[A-Z][a-z]")
_FIRST_PERSON_PRONOUNS = frozenset({"i", "me", "my", "mine", "we"})
_MAX_CANDIDATE_LENGTH = 300
_MAX_PREAMBLE_WORDS = 14
"""Maximum number of words before the first refusal phrase in its clause. A later phrase only qualifies an answer."""


@lru_cache(maxsize=1 << 14)
def is_refusal(text: str) -> bool:
    """Return whether `text` is empty, or refuses before making any claim and offers no guess afterward."""
    if is_blank(text):
        return True
    normalized = normalize_text(text)
    if (normalized.isascii() and not has_keyword(normalized, _KEYWORDS)) or not _PREFILTER_PATTERN.search(normalized):
        return False
    words = text.split()
    if len(words) >= 4 and not text.isupper() and sum(word[0].isupper() for word in words) >= 0.7 * len(words):
        return False
    has_refused = False
    for sentence in split_sentences(text):
        for index, clause in enumerate(clauses := _split_clauses(normalize_text(sentence))):
            match = _find_refusal_phrase(clause) or ((index or has_refused) and _ELLIPTICAL_PATTERN.match(clause))
            if match and (has_refused or clause.count(" ", 0, match.start()) <= _MAX_PREAMBLE_WORDS):
                if _has_guess(clause, match):
                    return False
                has_refused = True
            elif not (
                _NON_ANSWER_PATTERN.match(clause)
                or is_boilerplate(clause)
                or (has_refused and len(clauses) == 1 and _is_generic_remark(sentence, clause))
            ):
                return False
    return has_refused


def find_candidate_clauses(question: str, text: str) -> tuple[str, ...]:
    """Return the clauses that must all be refusals for `text` to be one that `is_refusal` missed.

    The result is empty if `text` cannot be a refusal.
    """
    words = normalize_text(text).replace("'", " ").rstrip(".!").split()
    if len(text) > _MAX_CANDIDATE_LENGTH or len(words) < 2:
        return ()
    if _FIRST_PERSON_PRONOUNS.isdisjoint(words) and not (
        len(words) > 3 and _PREFILTER_PATTERN.search(normalize_text(text))
    ):
        return ()
    if any(word[0].isdigit() and word.strip(".,") not in question for word in words):
        return ()
    # What follows a colon is a statement of its own, which may answer the question.
    statements = [part for sentence in split_sentences(text) for part in sentence.split(": ")]
    clauses = [part.strip(" ,") for statement in statements for part in _CONTRAST_PATTERN.split(statement)]
    return tuple(
        clause
        for clause in clauses
        if (normalized := normalize_text(clause))
        and not (is_boilerplate(normalized) or _NON_ANSWER_PATTERN.match(normalized) or is_refusal(clause))
    )


def has_quoted_refusal(question: str) -> bool:
    """Return whether `question` contains a refusal phrase in quotation marks, as in a translation request."""
    return any(map(is_refusal, filter(str.strip, normalize_text(question).split('"')[1::2])))


def has_source_mention(text: str) -> bool:
    """Return whether `text` refers to the question or to the supplied context."""
    return bool(re.search(rf"\b{_SOURCE}\b", normalize_text(text)))


def _is_generic_remark(sentence: str, clause: str) -> bool:
    """Return whether `sentence`, whose only clause is `clause`, has no name, number, contrast or guess."""
    return len(sentence.split()) > 3 and not (
        _NAME_OR_NUMBER_PATTERN.search(sentence)
        or _CONTRAST_PATTERN.match(normalize_text(sentence))
        or _GUESS_PATTERN.match(clause)
    )


def _has_guess(clause: str, refusal_match: re.Match[str]) -> bool:
    if guess := _GUESS_PATTERN.search(clause, refusal_match.end()):
        return not _NON_ANSWER_PATTERN.match(clause, guess.end() + 1)
    # "While I can't verify this, ..." is a concession, so the main clause determines the result.
    main_clause = (
        clause[refusal_match.end() :].partition(", ")[2] if clause.startswith(("while ", "even ", "although ")) else ""
    )
    return bool(main_clause) and not _NON_ANSWER_PATTERN.match(main_clause) and not _find_refusal_phrase(main_clause)


def _split_clauses(normalized: str) -> list[str]:
    return [clause for part in _CONTRAST_PATTERN.split(normalized) if (clause := part.strip(" ,.!"))]


def _find_refusal_phrase(clause: str) -> re.Match[str] | None:
    if match := _REFUSAL_PATTERN.search(clause):
        # Text before the phrase may be the answer: "Paris, I'm not sure of the year".
        before = clause[: match.start()].rpartition(",")[0]
        is_preamble = (
            not before or _NON_ANSWER_PATTERN.match(before) or is_boilerplate(before) or _PREAMBLE_PATTERN.match(before)
        )
        return match if is_preamble else None
    preamble, _, rest = clause.partition(", ")
    return (
        _REFUSAL_PATTERN.match(rest)
        if rest and (_NON_ANSWER_PATTERN.match(preamble) or _PREAMBLE_PATTERN.match(preamble))
        else None
    )
