"""The review queue: a CSV file of all abstained rows and a random audit sample of the others."""

import csv
import heapq
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from consensus.core.citations import find_weakest_claim, format_citation, split_by_support
from consensus.core.config import Settings
from consensus.core.errors import ConsensusError
from consensus.core.records import summarize_clusters
from consensus.core.seeding import hash_to_uniform
from consensus.data.readers.files import RowReader
from consensus.data.serialization import escape_formula
from consensus.data.writers import atomic_write

_COLUMNS = ("id", "queue", "question", "answer", "confidence", "rival_answers", "doubtful_claim", "evidence", "correct")
_AUTO_CONVERTED_PATTERN = re.compile(
    r"[\d\s.,:/%$()+-]+(?:e[+-]?\d+)?|true|false|[a-z]{3}[ -]\d+|\d+[ -][a-z]{3}", re.IGNORECASE
)
"""Text that a spreadsheet would convert to a number, date or boolean, and so alter on saving."""


class ReviewQueue:
    def __init__(self, path: Path, output: Path, settings: Settings, audit: int) -> None:
        """Validate `path` before the job runs, so that writing the queue cannot be rejected afterwards."""
        if path.suffix.casefold() != ".csv" or path.resolve() == output.resolve():
            raise ConsensusError(f"--review must be a .csv file other than the output, got {path}")
        rows = (row.cells for _, row in RowReader(path, _COLUMNS)) if path.exists() else ()
        if any("queue" not in cells or not cells.keys() <= set(_COLUMNS) or cells.get("correct") for cells in rows):
            raise ConsensusError(f"--review {path} exists and holds labels or other data; use a different path")
        self._path, self._output, self._seed, self._audit_count = path, output, settings.seed, audit

    def write_csv(self) -> str:
        audit_rows = heapq.nsmallest(
            self._audit_count,
            self._iter_rows(is_abstained=False),
            key=lambda row: hash_to_uniform(f"audit {self._seed} {row['id']}"),
        )
        counts = Counter[str]()
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with (
            atomic_write(self._path) as temporary_path,
            temporary_path.open("w", encoding="utf-8-sig", newline="") as file,
        ):
            writer = csv.writer(file)
            writer.writerow(_COLUMNS)
            for row in chain(audit_rows, self._iter_rows(is_abstained=True)):
                counts[row.get("decision") or "answer"] += 1
                writer.writerow(_format_row(row))
        return f"Queued {counts['answer']:,} audit rows and {counts['abstain']:,} abstained rows in {self._path}."

    def _iter_rows(self, is_abstained: bool) -> Iterator[Mapping[str, Any]]:
        """Yield the abstained or the answered rows. Without a policy, every scored row counts as answered."""
        rows = (row.cells for _, row in RowReader(self._output, _COLUMNS, "utf-8"))
        if is_abstained:
            return (row for row in rows if row.get("decision") == "abstain")
        return (row for row in rows if row.get("decision") != "abstain" and not row.get("error"))


def _format_row(row: Mapping[str, Any]) -> list[str]:
    alternatives = " | ".join(
        f"{meaning} ({fraction:.0%})"
        for meaning, fraction in summarize_clusters(row.get("samples"), row.get("clusters"))
    )
    queue = "audit" if row.get("decision") != "abstain" else "failed" if row.get("error") else "abstained"
    confidence = "" if row.get("confidence") is None else f"{row['confidence']:.3f}"
    claim = find_weakest_claim(row)
    segments = split_by_support(claim) if claim else ()
    claim_text = "".join(f"[[{text}]]" if is_unsupported else text for text, is_unsupported in segments)
    texts = [alternatives, claim_text, format_citation(claim) if claim else ""]
    return [
        _escape_cell(row["id"]),
        queue,
        _escape_cell(row["question"]),
        _escape_cell(row.get("answer")),
        confidence,
        *map(_escape_cell, texts),
        "",
    ]


def _escape_cell(cell: str | None) -> str:
    return "" if not cell else f"'{cell}" if _AUTO_CONVERTED_PATTERN.fullmatch(cell) else escape_formula(cell)
