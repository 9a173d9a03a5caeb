"""The GPU benchmark's workloads, built from the example files."""

import random
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

from scripts.common import Row, read_jsonl

ROOT = Path(__file__).parents[2]
MAX_SEQUENCE_LENGTH = 4096
LONG_REPLY_TRIGGER = " elaborate"
"""The random model emits no EOS if the prompt contains this word."""


class Workload(NamedTuple):
    title: str
    prompt: str
    """The name of a built-in prompt template."""
    single_question_count: int
    """The number of questions that are scored one at a time, to measure the mean latency."""
    kind: str = "short"
    context_word_count: int = 0
    question_suffix: str = ""

    def build_rows(self, questions_path: str, row_count: int, run_name: str) -> list[Row]:
        """Return rows that no prefix cache or NLI cache holds from another `run_name`."""
        questions = [row["question"] for row in read_jsonl(questions_path)]
        passages = [passage for row in read_jsonl(ROOT / "examples" / "rag.jsonl") for passage in row["context"]]
        words, generator = " ".join(passages).split(), random.Random(f"{self.title} {run_name}")
        rows = []
        for question in islice(cycle(questions), row_count):
            # The question's number also keeps repeated questions apart.
            row = {"question": f"{generator.randrange(10**6)}. {question}{self.question_suffix}"}
            context = " ".join(generator.choices(words, k=self.context_word_count))
            rows.append(row | {"context": context} if context else row)
        return rows


WORKLOADS = {
    "short": Workload("short answers", "short", 10),
    "rag": Workload("RAG prompts", "context", 10, context_word_count=500),
    "long": Workload("256-token replies", "reasoning", 1, "reasoning", question_suffix=f" Please{LONG_REPLY_TRIGGER}."),
}
