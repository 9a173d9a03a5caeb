"""Parse strings, dicts and scored rows into records, tracking the origin of each field."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any
from zlib import crc32

import msgspec

from consensus.core.config import Settings
from consensus.core.errors import UNPAIRED_SURROGATE_MESSAGE, ConsensusError, RowError, truncate_text
from consensus.core.records import (
    FIELDS,
    FORMAT,
    META_FIELDS,
    Meta,
    Record,
    clear_comparisons,
    compute_digest,
    encode,
    is_scored,
    mark_failed,
    replace,
)
from consensus.data.cells import TableRow, is_missing, normalize_header, parse_bool
from consensus.data.columns import RESPONSE_COLUMN, make_unique_header, match_aliases, match_headers
from consensus.data.frames import to_row_dicts
from consensus.data.gold_answers import parse_gold_answers
from consensus.data.readers.log_rows import RowFlattener
from consensus.data.readers.row_groups import group_rows
from consensus.data.record_builder import build_record, normalize_id


class RecordParser:
    """Converts the rows of one file or call to records, using a column mapping derived from the headers."""

    def __init__(self, headers: Collection[str], settings: Settings, needs_question: bool = True) -> None:
        self.field_by_header = match_headers(headers, settings.column or {})
        """Maps a header to its input field. Unmapped columns are passed through."""
        # Field aliases are disabled if a policy is only being applied to an existing table.
        if reads_logs := needs_question or settings.policy is None:
            self.field_by_header |= match_aliases(
                [column_header for column_header in headers if column_header not in self.field_by_header],
                self.field_by_header.values(),
            )
        matched_fields = set(self.field_by_header.values())
        # Sentences are verified against the samples only, so a recorded long answer requires no question.
        self._needs_question = needs_question and not (settings.kind == "long" and "samples" in matched_fields)
        if headers and self._needs_question and not matched_fields & {"question", "messages"}:
            raise ConsensusError(
                f"no question column among {', '.join(repr(header[:40]) for header in list(headers)[:12])}; "
                "name it with --column question=HEADER"
            )
        response_headers = (
            column_header
            for column_header in headers
            if normalize_header(column_header) == RESPONSE_COLUMN
            and self.field_by_header.get(column_header, "answer") == "answer"
        )
        self._response_header = next(response_headers, None) if reads_logs else None
        """Header of the logged response column, which is always a model's answer and requires no `answer_is`."""
        if (
            "answer" in matched_fields
            and needs_question
            and "confidence_by" not in headers
            and self._response_header not in self.field_by_header
        ):
            self._resolve_answer_column(matched_fields, settings.answer_is)
        self._renamed_headers = {
            header: make_unique_header(header, headers) for header in headers if normalize_header(header) in FIELDS
        }

    def parse_row(self, row: Mapping[str, Any]) -> Record:
        """Parse `row`. The record has `error` set if the row is invalid, and an empty id if the row has none."""
        fields: dict[str, Any] = {}
        extra = {}
        for header, value in row.items():
            name = self.field_by_header.get(header)
            if header == self._response_header and not self._has_explicit_answer(row):
                fields["answer"] = RowError(f"{header} is empty") if is_missing(value) else value
            elif name is None or name in fields:  # A row may have both `id` and `ID`.
                extra[self._renamed_headers.get(header, header)] = value
            elif not is_missing(value):
                fields[name] = value
        try:
            if is_scored(row):
                return _apply_user_edits(deserialize_record({**row, **self._get_remapped_labels(row)}))
            return build_record(fields, extra, self._needs_question, isinstance(row, TableRow))
        except RowError as error:
            # Preserve the unparsed input fields in the failed record.
            row_id = normalize_id(fields.pop("id", None))
            question = fields.pop("question") if isinstance(fields.get("question"), str) else ""
            extra |= {f"input_{name}": value for name, value in fields.items() if not isinstance(value, RowError)}
            return mark_failed(Record(id=row_id, question=question, extra=extra, meta=Meta(format=FORMAT)), str(error))

    def _has_explicit_answer(self, row: Mapping[str, Any]) -> bool:
        answer_headers = (
            header
            for header, name in self.field_by_header.items()
            if name == "answer" and header != self._response_header
        )
        return any(not is_missing(row.get(header)) for header in answer_headers)

    def _get_remapped_labels(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """Return a scored row's gold answers or labels from a column that was unmapped when the row was scored."""
        remapped_values = {name: row.get(header) for header, name in self.field_by_header.items() if header != name}
        labels = {
            name: remapped_values[name] for name in ("answers", "correct") if not is_missing(remapped_values.get(name))
        }
        return labels | (
            {"answers": parse_gold_answers(labels["answers"], row.get("choices"), row["meta"].get("labels"))}
            if "answers" in labels
            else {}
        )

    def _resolve_answer_column(self, matched_fields: Collection[str], answer_is: str | None) -> None:
        if answer_is == "gold":
            if "answers" in matched_fields:
                raise ConsensusError("--answer-is gold conflicts with the existing answers column; omit the option")
            self.field_by_header = {
                header: "answers" if name == "answer" else name for header, name in self.field_by_header.items()
            }
        elif answer_is is None and not {"answers", "samples", "second_samples", "choice_probs", "correct"} & set(
            matched_fields
        ):
            raise ConsensusError(
                "the answer column may contain gold answers or model answers; specify --answer-is gold or "
                "--answer-is model (answer_is= in Python)"
            )


def parse_records(rows: Any, settings: Settings, needs_question: bool = True) -> list[Record]:
    table = list(map(make_row_flattener(settings), group_rows(to_row_dicts(rows), settings)))
    parser = RecordParser(list(dict.fromkeys(header for row in table for header in row)), settings, needs_question)
    occurrences: Counter[int] = Counter()
    records = []
    for row in table:
        record = (
            parser.parse_row(row)
            if _is_valid_unicode(row)
            else mark_failed(Record(id="", question="", meta=Meta(format=FORMAT)), UNPAIRED_SURROGATE_MESSAGE)
        )
        if not record.id:
            content_hash = compute_content_hash(record)
            record = assign_default_id(record, content_hash, occurrences[content_hash])
            occurrences[content_hash] += 1
        records.append(record)
    check_unique_ids(record.id for record in records)
    return records


def make_row_flattener(settings: Settings) -> Callable[[Mapping[str, Any]], Mapping[str, Any]]:
    return RowFlattener(settings)


def _is_valid_unicode(row: Mapping[str, Any]) -> bool:
    try:
        encode(row)
    except UnicodeEncodeError:
        return False
    return True


def compute_content_hash(record: Record) -> int:
    """Hash the question fields only, so that ids match across runs regardless of file format and answers."""
    return compute_digest(_get_question_fields(record))


def assign_default_id(record: Record, content_hash: int, occurrence: int) -> Record:
    return replace(record, id=f"{content_hash:016x}-{occurrence}")


def check_unique_ids(ids: Iterable[str]) -> None:
    duplicates = [name for name, count in Counter(ids).items() if count > 1]
    if duplicates:
        suffix = f" and {len(duplicates) - 10} more" if len(duplicates) > 10 else ""
        raise ConsensusError(
            f"each id must be unique, but these repeat: {', '.join(map(truncate_text, duplicates[:10]))}{suffix}"
        )


def compute_checksums(record: Record) -> list[int]:
    """Return checksums of the question, answer and samples, used to detect edits to a stored record."""
    second = [record.second_samples] if record.second_samples else []
    return [crc32(encode(part)) for part in (_get_question_fields(record), record.answer, record.samples, *second)]


def deserialize_record(row: Mapping[str, Any]) -> Record:
    """Deserialize a stored record without checking it for edits."""
    if row["meta"]["format"] > FORMAT:
        raise ConsensusError(f"record format must be at most {FORMAT}, got {row['meta']['format']}; upgrade consensus")
    fields = {name: value for name, value in row.items() if name in FIELDS and value is not None}
    fields |= {name: row["meta"][name] for name in META_FIELDS if name in row["meta"]}
    extra = {name: value for name, value in row.items() if name not in FIELDS}
    try:
        fields |= {"extra": extra} | {name: parse_bool(row.get(name), name) for name in ("correct", "vote_correct")}
        record = msgspec.convert(fields, Record, strict=False)  # pandas turns 1 into 1.0 in a column with a blank.
    except (msgspec.ValidationError, OverflowError) as error:
        raise RowError(f"invalid record: {error}") from error
    if len(record.meta.get("checksums", "...")) < 3:
        raise RowError("invalid record: meta.checksums must have at least 3 items")
    if record.choice_probs and len(record.choice_probs) != len(record.choices or ()):
        raise RowError("invalid record: choice_probs and choices must have the same length")
    return record


def _get_question_fields(record: Record) -> tuple[Any, ...]:
    return record.question, record.messages, record.context, record.choices


def _apply_user_edits(record: Record) -> Record:
    """Mark the fields edited since scoring as user-provided, and invalidate the results that depend on them."""
    meta = record.meta.copy()
    if record.correct is None:
        meta.pop("correct", None)
        meta.pop("graded", None)
    elif record.correct != meta.get("verdict"):
        meta["correct"] = "user"
    record = replace(record, meta=meta)
    current_checksums = compute_checksums(record)
    stored_checksums = meta.get("checksums", current_checksums)
    question_changed, answer_changed, samples_changed = (
        a != b for a, b in zip(stored_checksums[:3], current_checksums, strict=False)
    )
    if second_samples_changed := stored_checksums[3:] != current_checksums[3:]:
        meta.pop("second", None)
        meta.pop("second_used", None)
    if question_changed:
        raise RowError("the question was edited after it was scored; score it again as a new row")
    if answer_changed:
        meta["answer"] = "user"
        record = replace(record, answer_logprobs=None, answer_reply=None)
    if samples_changed:
        meta["samples"] = "user"
        record = replace(record, sample_logprobs=None, sample_replies=None)
    if answer_changed or samples_changed or second_samples_changed:
        meta.pop("checksums")
        record = replace(clear_comparisons(record), confidence_by={}, confidence=None, decision=None)
    return record
