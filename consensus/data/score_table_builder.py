"""Build a score table from records, a table of confidence scores, or classifier logits."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from consensus.core.errors import ConsensusError, RowError, format_suggestion, truncate_text
from consensus.core.records import FORMAT, compute_digest, is_scored
from consensus.data.cells import (
    is_missing,
    make_column_parser,
    normalize_header,
    parse_bool,
    parse_decimal,
    parse_structure,
)
from consensus.data.grouping import to_group_name
from consensus.data.score_table import ClassDistribution, RowMapping, ScoreTable, find_header
from consensus.stats.numerics import FloatArray, compute_log_softmax
from consensus.text.extraction.choices import match_choice

TABLE_FIELDS = ("id", "question", "confidence", "correct", "true_label", "pred_label", "label")


def build_table_from_arrays(confidence: Any, correct: Any, allow_any_range: bool = False) -> ScoreTable:
    """Build a score table from arrays. `confidence` is one array or a mapping from score name to array."""
    arrays_by_name = confidence if isinstance(confidence, Mapping) else {"confidence": confidence}
    parsers = {} if allow_any_range else {"confidence": parse_decimal}
    scores = {name: to_float_array(values, name, parsers.get(name)) for name, values in arrays_by_name.items()}
    if "confidence" in scores and not allow_any_range:
        scores["confidence"] = _validate_probabilities(scores["confidence"], "confidence")
    labels = to_float_array(correct, "correct", parse_bool)
    if any(len(values) != len(labels) for values in scores.values()):
        raise ConsensusError(f"each confidence array must have the same length as correct ({len(labels)})")
    if not ((labels == 0) | (labels == 1) | np.isnan(labels)).all():
        raise ConsensusError("correct must contain only 1/0, true/false or yes/no")
    all_false = np.zeros(len(labels), np.bool_)
    return ScoreTable("the input", scores, labels, all_false, all_false)


def build_table_from_rows(
    name: str,
    rows: Sequence[RowMapping],
    locations: Sequence[str],
    column: Mapping[str, str],
    scores: Sequence[str] = (),
    allow_any_range: bool = False,
) -> ScoreTable:
    """Build a score table. `locations` are used in error messages; `scores` names extra columns of any range."""
    table = _ColumnReader(name, rows, locations, column)
    has_records = bool(rows) and all(map(is_scored, rows))
    if has_records and (max_format := max(row["meta"]["format"] for row in rows)) > FORMAT:
        raise ConsensusError(f"{name} has record format {max_format}; upgrade consensus to read it")
    values = {score: table.read_floats(table.require_header(score)) for score in scores}
    logit_distribution = table.read_distribution()
    distribution = logit_distribution or (_build_choice_distribution(rows) if has_records else None)
    if header := table.get_header("confidence"):
        confidence = table.read_floats(header, None if allow_any_range else parse_decimal)
        values = {
            "confidence": confidence if allow_any_range else _validate_probabilities(confidence, header, locations)
        } | values
    elif distribution:
        values = {"confidence": np.exp(compute_log_softmax(distribution.logits).max(axis=1))} | values
    for method in dict.fromkeys(method for row in rows if has_records for method in row["confidence_by"]):
        values.setdefault(method, np.array([row["confidence_by"].get(method) for row in rows], np.float64))
    if not values:
        raise ConsensusError(
            f"{name} has no confidence column (it has {', '.join(map(repr, table.headers[:12]))}); run "
            "`consensus score` first, or name one with --column confidence=HEADER"
        )
    ids = table.read_strings("id")
    return ScoreTable(
        name,
        values,
        table.read_labels(logit_distribution),
        refused=np.array([has_records and bool(row.get("refused")) for row in rows], np.bool_),
        failed=np.array([has_records and bool(row.get("error")) for row in rows], np.bool_),
        ids=ids if ids and all(ids) else None,
        questions=table.hash_questions(),
        distribution=distribution,
        rows=rows,
    )


def expand_sentences(score_table: ScoreTable) -> ScoreTable:
    """Expand each answer into one row per sentence, labeled by `sentence_labels`. The rows share one question key."""
    rows, locations = [], []
    for row in score_table.rows:
        sentences, labels = row.get("sentences") or (), parse_structure(row.get("sentence_labels")) or ()
        if sentences and labels and len(labels) != len(sentences):
            raise ConsensusError(f"row {row['id']} has {len(sentences)} sentences but {len(labels)} sentence_labels")
        for index, sentence in enumerate(sentences):
            label = labels[index] if labels else None
            correct = (
                not label.endswith("inaccurate") if isinstance(label, str) and label.endswith("accurate") else label
            )
            scores = {
                "confidence": sentence["confidence"],
                "confidence_by": {"sentence_support": sentence["confidence"]},
            }
            sentence_fields = {
                "id": f"{row['id']}#{index}",
                "answer": sentence["text"],
                "correct": correct,
                "samples": None,
            }
            rows.append({**row, **sentence_fields, **scores, "question": row["question"] or f"Paragraph {row['id']}"})
            locations.append(f"row {row['id']}")
    if not rows:
        raise ConsensusError(f"{score_table.name} has no sentences; score it first")
    return build_table_from_rows(score_table.name, rows, locations, {})


def read_labels_by_id(
    name: str, rows: Sequence[RowMapping], locations: Sequence[str], column: Mapping[str, str]
) -> dict[str, float]:
    table = _ColumnReader(name, rows, locations, {})
    # The `id` mapping refers to the scores file, and applies here only if this file has the same header.
    id_header = find_header(table.headers, column.get("id", "id")) or table.require_header("id")
    ids = [to_group_name(row.get(id_header)) for row in rows]
    labels: dict[str, float] = {}
    header = table.require_header(column.get("correct", "correct"))
    for row_id, label in zip(ids, table.read_floats(header, parse_bool).tolist(), strict=True):
        if not is_missing(label) and labels.setdefault(row_id, label) != label:
            raise ConsensusError(f"{name} labels the id {truncate_text(row_id)} as both correct and incorrect")
    return labels


class _ColumnReader:
    def __init__(
        self, name: str, rows: Sequence[RowMapping], locations: Sequence[str], column: Mapping[str, str]
    ) -> None:
        self._name, self._rows, self._locations, self._column_mapping = name, rows, locations, column
        self.headers = list(dict.fromkeys(header for row in rows for header in row))
        for unknown in column.keys() - set(TABLE_FIELDS):
            raise ConsensusError(f"there is no field {unknown!r}{format_suggestion(unknown, TABLE_FIELDS)}")

    def get_header(self, field: str) -> str | None:
        return (
            self.require_header(self._column_mapping[field])
            if field in self._column_mapping
            else find_header(self.headers, field)
        )

    def require_header(self, name: str) -> str:
        if (header := find_header(self.headers, name)) is None:
            raise ConsensusError(f"{self._name} has no column {name!r}{format_suggestion(name, self.headers)}")
        return header

    def read_floats(self, header: str, parse: Callable[[Any, str], Any] | None = None) -> FloatArray:
        return to_float_array([row.get(header) for row in self._rows], header, parse, self._locations)

    def read_strings(self, field: str) -> list[str] | None:
        header = self.get_header(field)
        cells = [row.get(header) for row in self._rows] if header else []
        return ["" if is_missing(cell) else to_group_name(cell) for cell in cells] or None

    def hash_questions(self) -> list[int] | None:
        """Return a hash of each row's question, context and choices, or None if any question is missing."""
        questions = self.read_strings("question")
        if not questions or not all(questions):
            return None
        pairs = zip(questions, self._rows, strict=True)
        return [compute_digest((question, row.get("context"), row.get("choices"))) for question, row in pairs]

    def read_labels(self, distribution: ClassDistribution | None) -> FloatArray:
        header = self.get_header("correct")
        labels = self.read_floats(header, parse_bool) if header else np.full(len(self._rows), np.nan)
        true_labels, predicted = self.read_strings("true_label"), self.read_strings("pred_label")
        if true_labels and predicted:
            derived = [_is_same_class(a, b) if a and b else np.nan for a, b in zip(true_labels, predicted, strict=True)]
            return np.where(np.isnan(labels), derived, labels)
        if distribution:
            derivable_mask = np.isnan(labels) & (distribution.labels >= 0)
            return np.where(derivable_mask, distribution.predicted == distribution.labels, labels)
        return labels

    def read_distribution(self) -> ClassDistribution | None:
        header_by_class = {
            int(match[1]): header
            for header in self.headers
            if (match := re.fullmatch(r"logit_?(\d+)", normalize_header(header)))
        }
        if not header_by_class:
            return None
        if sorted(header_by_class) != list(range(max(len(header_by_class), 2))):
            raise ConsensusError(
                f"{self._name} must have the columns logit_0, logit_1, ..., got {sorted(header_by_class)}"
            )
        logits = np.column_stack(
            [self.read_floats(header_by_class[index], parse_decimal) for index in range(len(header_by_class))]
        )
        header = self.get_header("label") or self.get_header("true_label")
        labels = self.read_floats(header) if header else np.full(len(logits), np.nan)
        for row in np.flatnonzero(~np.isfinite(logits.max(axis=1)))[:1].tolist():
            raise ConsensusError(f"{self._locations[row]}: a logit is blank or infinite")
        for row in np.flatnonzero(~np.isin(labels, range(len(header_by_class))) & ~np.isnan(labels))[:1].tolist():
            raise ConsensusError(
                f"{self._locations[row]}: the label must be a class from 0 to {len(header_by_class) - 1}"
            )
        score = "raw_confidence" if is_scored(self._rows[0]) else "confidence"
        return ClassDistribution(logits, logits.argmax(axis=1), np.nan_to_num(labels, nan=-1).astype(np.intp), score)


def _build_choice_distribution(rows: Sequence[RowMapping]) -> ClassDistribution | None:
    choice_counts = [len(row.get("choice_probs") or ()) for row in rows]
    if not any(choice_counts):
        return None
    logits = np.full((len(rows), max(choice_counts)), -np.inf)
    logits[:, 0] = 0
    predicted, labels = np.full(len(rows), -1), np.full(len(rows), -1)
    for index in np.flatnonzero(choice_counts).tolist():
        row, choices = rows[index], rows[index]["choices"]
        logits[index, : choice_counts[index]] = np.log(np.maximum(row["choice_probs"], 1e-12))
        choice_index = match_choice(row.get("answer") or "", choices, row["meta"].get("labels"))
        predicted[index] = -1 if choice_index is None else choice_index
        labels[index] = next((choices.index(gold) for gold in row.get("answers") or () if gold in choices), -1)
    return ClassDistribution(logits, predicted, labels, "choice_probability")


def _is_same_class(first: str, second: str) -> bool:
    """Compare class labels, ignoring the `.0` that pandas appends to integers in a column with missing values."""
    return first.removesuffix(".0") == second.removesuffix(".0")


def to_float_array(
    values: Any, name: str, parse: Callable[[Any, str], Any] | None = None, locations: Sequence[str] = ()
) -> FloatArray:
    """Convert `values` to floats. Numeric arrays are cast directly; other input is parsed cell by cell."""
    if hasattr(values, "__array__") and (array := np.asarray(values)).dtype.kind in "biuf":
        if array.ndim != 1:
            raise ConsensusError(f"{name} must be 1-dimensional with one value for each row, got shape {array.shape}")
        return array.astype(np.float64, copy=False)
    values, parsed = list(values), []
    parse = parse or make_column_parser(values)
    for row, value in enumerate(values):
        try:
            parsed.append(parse(value, name))
        except RowError as error:
            raise ConsensusError(f"{locations[row] if locations else f'row {row + 1}'}: {error}") from None
    return np.array(parsed, np.float64)


def _validate_probabilities(values: FloatArray, name: str, locations: Sequence[str] = ()) -> FloatArray:
    """Check that `values` are in [0, 1]. Values slightly above 1, from float32 softmax rounding, are clipped."""
    for row in np.flatnonzero((values < 0) | (values > 1 + 1e-6))[:1].tolist():
        raise ConsensusError(
            f"{locations[row] if locations else f'row {row + 1}'}: {name} is {values[row]:g}, but must be from 0 to 1 "
            "(write a percentage with its % sign)"
        )
    return np.minimum(values, 1)
