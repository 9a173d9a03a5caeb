"""Selects a small training set of short examples, on which a CPU trains in a few hours."""

import random
import re
from bisect import bisect_right
from collections.abc import Sequence

from templates import Row

ROW_COUNTS = {
    "corpus": 1900,
    "records": 700,
    "ragtruth_data2txt": 650,
    "ragtruth_qa": 400,
    "ragtruth_summary": 300,
    "minicheck_c2d": 250,
    "edited": 200,
    "minicheck_d2c": 100,
    "halueval_qa": 100,
    "unrelated": 40,
}
_MAX_GENERATED_CHARACTERS = 1300
_SENTENCE_END = re.compile(r"(?<=[a-z)][.!?]) +|\n+")


def select_short_rows(rows: Sequence[Row], rng: random.Random) -> list[Row]:
    """RAGTruth's classes are balanced. Generated rows are kept whole, since each of their sentences may matter."""
    selected = []
    for name, count in ROW_COUNTS.items():
        candidates = [row for row in rows if row["set"] == name]
        if name in ("corpus", "records"):
            short = [
                row for row in candidates if len("".join(row["context"]) + row["answer"]) < _MAX_GENERATED_CHARACTERS
            ]
            selected += rng.sample(short, min(count, len(short)))
        elif name.startswith("ragtruth"):
            for label in (True, False):
                members = [row for row in candidates if row["correct"] == label]
                selected += [crop_answer(row, rng) for row in rng.sample(members, count // 2)]
        else:
            selected += [crop_answer(row, rng) for row in rng.sample(candidates, count)]
    return selected


def crop_answer(row: Row, rng: random.Random) -> Row:
    """Keep one to three sentences of a long answer, which include an unsupported span if it has any."""
    answer, spans = row["answer"], row["spans"]
    edges = sorted({0, len(answer), *(match.end() for match in _SENTENCE_END.finditer(answer))})
    if len(edges) < 4 or not (row["correct"] or spans):
        return row
    index = bisect_right(edges, rng.choice(spans)[0] if spans else rng.randrange(len(answer))) - 1
    start = edges[max(0, index - (rng.random() < 0.5))]
    end = edges[min(len(edges) - 1, index + 1 + (rng.random() < 0.4))]
    spans = [[first - start, last - start, *rest] for first, last, *rest in spans if first < end and start < last]
    return row | {"answer": answer[start:end], "spans": spans, "correct": not spans}
