"""Expands answer templates into labelled rows.

In a template, `<<supported~~wrong~~+invented>>` is a slot. The first alternative of every slot gives a supported
answer. Any other one is contradicted by the context or, after a `+`, not mentioned in it.
"""

import random
import re
from collections.abc import Iterator
from typing import Any

Row = dict[str, Any]
_SLOT = re.compile(r"<<(?!<)(.*?)>>(?!>)", re.DOTALL)


def build_row(question: str, passages: list[str], answer: str, spans: list[list[Any]], correct: bool) -> Row:
    """Each span is `[start, end]`, or `[start, end, is_contradicted]`."""
    return {"question": question, "context": passages, "answer": answer, "correct": correct, "spans": spans}


def build_slot(supported: str, wrong: str) -> str:
    return f"<<{supported}~~{wrong}>>"


def list_errors(template: str) -> list[tuple[int, int]]:
    """Return the slot index and the alternative index of each way to make the answer unsupported."""
    slots = [slot.split("~~") for slot in _SLOT.findall(template)]
    return [(slot, index) for slot, texts in enumerate(slots) for index, text in enumerate(texts) if text != texts[0]]


def render_row(question: str, passages: list[str], template: str, error: tuple[int, int] | None) -> Row:
    answer, *rest = _SLOT.split(template)
    spans = []
    for slot, (alternatives, suffix) in enumerate(zip(rest[::2], rest[1::2], strict=True)):
        index = error[1] if error and error[0] == slot else 0
        text = alternatives.split("~~")[index]
        is_invented = bool(index) and text.startswith("+")
        text = text[1:] if is_invented else text
        if index and text.strip():  # An omission has no characters to mark.
            spans.append([len(answer), len(answer + text), not is_invented])
        answer += text + suffix
    return build_row(question, passages, answer, spans, error is None)


def sample_pair(question: str, passages: list[str], template: str, rng: random.Random) -> Iterator[Row]:
    """Yield the supported answer and one with a random error."""
    yield render_row(question, passages, template, None)
    if errors := list_errors(template):
        yield render_row(question, passages, template, rng.choice(errors))
