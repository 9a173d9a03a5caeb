"""Summary statistics of a completed job."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from consensus.core.errors import format_count


class _Meta(msgspec.Struct):
    cut_off: int = 0
    retry: bool = False
    samples_used: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cost: float = 0.0


class _RecordFields(msgspec.Struct):
    """The record fields that the summary uses. The decoder skips the others."""

    meta: _Meta
    confidence: float | None = None
    refused: bool = False
    correct: bool | None = None
    vote_correct: bool | None = None
    decision: str | None = None
    error: str | None = None


@dataclass
class JobSummary:
    output: Path
    processed_count: int
    """The number of rows processed in this run. `counts` covers the whole output."""
    seconds: float = 0.0
    counts: Counter[str] = field(default_factory=Counter)
    confidence_sum: float = 0.0
    cost: float = 0.0
    first_error: str | None = None

    def accumulate_statistics(self, lines: Iterable[bytes]) -> Iterator[bytes]:
        """Reset the statistics, then yield `lines` unchanged while accumulating them."""
        self.counts, self.confidence_sum, self.cost = Counter(), 0.0, 0.0
        counts, decode = self.counts, msgspec.json.Decoder(_RecordFields).decode
        for line in lines:
            record = decode(line)
            counts["rows"] += 1
            if record.meta.prompt_tokens:
                counts.update(prompt=record.meta.prompt_tokens, completion=record.meta.completion_tokens)
                self.cost += record.meta.cost
            if record.error:
                counts.update(failed=1, retry=record.meta.retry)
                self.first_error = self.first_error or record.error
            if record.confidence is not None:
                counts["scored"] += 1
                counts["refused"] += record.refused
                counts["cut off"] += record.meta.cut_off
                self.confidence_sum += record.confidence
            if record.correct is not None:
                counts["labelled"] += 1
                counts["correct"] += record.correct
            if record.vote_correct is not None:
                counts.update(voted=1, vote_correct=record.vote_correct)
            if record.decision:
                counts.update(decided=1, answered=record.decision == "answer", samples=record.meta.samples_used)
            yield line

    def format_lines(self) -> list[str]:
        counts = self.counts
        rate = (
            f", {self.processed_count / self.seconds:,.1f} rows a second"
            if self.processed_count and self.seconds
            else ""
        )
        earlier = (
            f" ({counts['rows'] - self.processed_count:,} from an earlier run)"
            if counts["rows"] > self.processed_count
            else ""
        )
        lines = [f"Wrote {format_count(counts['rows'])} to {self.output}{earlier}{rate}."]
        if counts["scored"]:
            refusals = f"; the model refused {format_count(counts['refused'], 'question')}" if counts["refused"] else ""
            lines.append(f"Mean confidence {self.confidence_sum / counts['scored']:.2f}{refusals}.")
        if counts["labelled"]:
            vote = f"; the vote {counts['vote_correct'] / counts['voted']:.1%}" if counts["voted"] else ""
            labeled = format_count(counts["labelled"], "labelled row")
            lines.append(f"Accuracy {counts['correct'] / counts['labelled']:.1%} on {labeled}{vote}.")
        if counts["decided"]:
            samples = f", with {counts['samples'] / counts['decided']:.1f} samples a row" if counts["samples"] else ""
            lines.append(
                f"The policy answers {format_count(counts['answered'])} ({counts['answered'] / counts['decided']:.1%}) "
                f"and abstains on {counts['decided'] - counts['answered']:,}{samples}."
            )
        if counts["prompt"]:
            cost = f", which cost {self.cost:,.{2 if self.cost >= 1 else 6}f}" if self.cost else ""
            lines.append(
                f"The rows took {counts['prompt']:,} prompt and {counts['completion']:,} completion tokens{cost}."
            )
        if counts["cut off"]:
            replies = format_count(counts["cut off"], "reply was", "replies were")
            lines.append(f"{replies} cut off by the token limit (--max-tokens).")
        if counts["failed"]:
            retry = f"; run again to retry {counts['retry']:,}" if counts["retry"] else ""
            lines.append(f"{format_count(counts['failed'])} failed{retry}. The first: {self.first_error}")
        return lines
