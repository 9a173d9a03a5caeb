"""Transformations of labelled rows: minimal edits, text that asserts nothing, and irrelevant passages."""

import random
import re
from collections.abc import Sequence

from templates import Row
from values import generate_word

_ANTONYM_GROUPS = (
    "increase/decrease increased/decreased increases/decreases rose/fell up/down before/after more/less more/fewer "
    "higher/lower won/lost always/never with/without if/unless minimum/maximum above/below first/last first/second "
    "largest/smallest can/cannot must/may required/optional include/exclude including/excluding open/closed "
    "accepted/rejected approved/denied confirmed/denied bought/sold north/south east/west days/weeks hours/minutes "
    "months/years million/billion early/late earlier/later all/some inside/outside older/younger most/least high/low "
    "hot/cold warm/cool add/remove positive/negative left/right over/under father/mother son/daughter husband/wife "
    "men/women best/worst better/worse long/short large/small start/end began/ended supports/opposes rare/common "
    "public/private former/current gain/loss strong/weak safe/unsafe legal/illegal top/bottom reduce/raise "
    "Monday/Tuesday/Wednesday/Thursday/Friday/Saturday/Sunday two/three/four/five/six/seven/eight/nine/ten "
    "January/February/March/April/June/July/August/September/October/November/December"
)
_ALTERNATIVES = {word: group.split("/") for group in _ANTONYM_GROUPS.split() for word in group.split("/")}
_EDITABLE = {
    "number": re.compile(r"(?<=[ $£€])(?<!assage )(?<!Step )\d+(?:[.,]\d+)*(?=[ %,]|\.\s*$)"),
    "name": re.compile(r"(?<=[a-z,] )(?!Passage)[A-Z][a-z]{2,}(?: [A-Z][a-z]{2,})*"),
    "antonym": re.compile(rf"\b(?:{'|'.join(_ALTERNATIVES)})\b"),
    "negation": re.compile(r"\b(?:is|are|was|were|will|should|can|has|had)(?: not)?(?= (?!not )[a-z]{4})"),
}
_OPENINGS = (
    "Hello!",
    "Hi, thanks for getting in touch.",
    "Good question.",
    "I'm really sorry to hear that.",
    "That must be stressful, and I'm here to help.",
    "Apologies for the confusion!",
    "Let me look that up.",
    "Here's what I could find.",
    "I'm an automated assistant, so please bear with me.",
    "Absolutely, glad to help.",
    "I completely understand why you'd want to know.",
    "Thanks for waiting.",
)
_CLOSINGS = (
    "Anything else I can help with?",
    "I hope this helps!",
    "Would you like me to go into more detail?",
    "Just let me know if something is unclear.",
    "Have a great day!",
    "Could you tell me a bit more about your situation?",
    "If you're unsure, it's best to ask a professional.",
    "Kind regards,\nCustomer Care",
    "Shall I pass you on to a human agent?",
    "Don't hesitate to ask if you have further questions. 😊",
)
_CITES_PASSAGE = re.compile(r"(?i)passage|\[\^?\d|【|(?:doc\w*|source) ?#?\d")


def apply_minimal_edit(row: Row, rng: random.Random) -> Row | None:
    """Replace one number, name or word of a supported answer, where the context states it among the same words."""
    answer, context = row["answer"], " ".join(row["context"])
    kind = rng.choice([*_EDITABLE, "antonym", "name"])
    matches = list(_EDITABLE[kind].finditer(answer))
    for match in rng.sample(matches, len(matches)):
        text, before, after = match[0], answer[: match.start()], answer[match.end() :]
        neighbors = set(re.findall(r"\w{4,}", f"{before[-50:]} {after[:50]}"))
        mentions = (hit.start() for hit in re.finditer(rf"\b{re.escape(text)}\b", context))
        if not any(sum(word in context[max(0, at - 80) : at + 90] for word in neighbors) >= 3 for at in mentions):
            continue
        if kind == "antonym":
            options = [word for word in _ALTERNATIVES[text] if word != text]
        elif kind == "negation":
            options = [text.removesuffix(" not") if text.endswith(" not") else f"{text} not"]
        else:
            options = [
                other
                for other in _EDITABLE[kind].findall(context)
                if not set(other.split()) & set(text.split()) and other not in f"{before[-60:]} {after[:60]}"
                if kind == "name" or abs(len(other) - len(text)) < 2
            ]
            if kind == "number" and rng.random() < 0.5:
                options = [text[:-1] + str((int(text[-1]) + rng.randint(2, 8)) % 10)]
        if options:
            replacement = rng.choice(options)
            span = [len(before), len(before + replacement), True]
            return row | {"answer": before + replacement + after, "correct": False, "spans": [span]}
    return None


def replace_short_answer(row: Row, rng: random.Random) -> Row | None:
    """Replace a short reference answer with another name or number of its context."""
    answer = row["answer"]
    others = _EDITABLE["number" if re.search(r"\d", answer) else "name"].findall(" ".join(row["context"]))
    others = [text for text in others if not set(text.split()) & set(re.findall(r"[\w.]+", answer))]
    if other := {"yes": "no", "no": "yes"}.get(answer) or (others and rng.choice(others)):
        return row | {"answer": other, "correct": False, "spans": [[0, len(other), True]]}
    return None


def add_boilerplate(row: Row, rng: random.Random) -> Row:
    prefix = "".join(f"{text} " for text in rng.sample(_OPENINGS, rng.choice([0, 1, 1, 2])))
    name = generate_word(rng)
    source = rng.choice([f"{name.lower()}_manual.pdf, p. {rng.randint(1, 90)}", f"{name}, {rng.randint(1990, 2026)}"])
    citation = rng.choice(["", "", "", f" ({source})", f" [Source: {source}]", f"\n\nSources:\n- {source}\n"])
    answer = " ".join([prefix + row["answer"] + citation, *rng.sample(_CLOSINGS, rng.choice([0, 1, 1, 2]))])
    spans = [[start + len(prefix), end + len(prefix), *rest] for start, end, *rest in row["spans"]]
    return row | {"answer": answer, "spans": spans}


def add_irrelevant_passages(row: Row, pool: Sequence[str], rng: random.Random) -> Row:
    """The row's own passages keep their numbers if the answer cites any."""
    passages = row["context"] + rng.sample(pool, rng.choice([1, 1, 2, 2, 3, 4, 6, 30]))
    return row | {"context": passages if _CITES_PASSAGE.search(row["answer"]) else rng.sample(passages, len(passages))}


def relabel_passages(row: Row, rng: random.Random) -> Row:
    """Write each passage's number into its text, and then shuffle the passages or join them."""
    label = rng.choice(["[{}] ", "Document {}: ", "Source {}:\n", '<doc id="{}">\n'])
    passages = [label.format(number) + text for number, text in enumerate(row["context"], 1)]
    return row | {"context": rng.choice([rng.sample(passages, len(passages)), ["\n\n".join(passages)]])}
