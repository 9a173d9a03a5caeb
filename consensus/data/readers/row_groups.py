"""Merge the rows that together describe one answer: the spans of a trace, or the passages of an open-rag-eval run."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

from consensus.core.config import Settings
from consensus.core.errors import ConsensusError, RowError, format_count
from consensus.data.adapters import langfuse, langsmith, mlflow, open_rag_eval, openinference, otlp
from consensus.data.adapters.chat import Payload, expect_schema
from consensus.data.adapters.spans import Span
from consensus.data.adapters.traces import convert_trace
from consensus.data.cells import index_cells, normalize_key
from consensus.data.columns import RESPONSE_COLUMN
from consensus.data.readers.delimited import RawRow

type _Member = Span | Payload
type _MemberReader = Callable[[Payload, Payload], Iterable[_Member]]
"""Takes a row's `index_cells`, and the row."""

_READERS: Sequence[tuple[set[str], set[str], _MemberReader]] = (
    (set(), {"resourcespans", "resourcelogs", "scopespans", "scopelogs"}, lambda cells, _: otlp.read_export(cells)),
    ({"info", "data"}, set(), mlflow.read_trace),
    ({"spans"}, {"traceid", "requestid"}, mlflow.read_trace),
    ({"attributes", "name"}, {"context", "spanid"}, lambda cells, _: [otlp.read_span(cells)]),
    (
        set(),
        {"spankind", "attributesopeninferencespankind", "attributesllminputmessages"},
        openinference.read_frame_row,
    ),
    ({"runtype", "inputs", "traceid"}, set(), langsmith.read_run),
    ({"type", "traceid"}, {"parentobservationid", "input"}, langfuse.read_observation),
    ({"id", "timestamp", "input", "output"}, {"projectid", "sessionid", "userid", "observations"}, langfuse.read_trace),
    ({"traceid", "datatype", "value"}, set(), langfuse.read_score),
    ({"query", "passage", "generatedanswer"}, set(), lambda _, row: [row]),
)
"""Each format's required keys, the keys of which it has at least one, and its reader. The first match is used."""
_STANDALONE_KEYS = frozenset({"question", "messages", "userinput", "answer", "confidence"})
"""A row with one of these is already an input row or a record."""


class RowGrouper:
    """A re-iterable stream in which each group's rows take the position of its last member. Other rows are unchanged.

    The members of a group may be anywhere in the input. So the input is read once more, at the first member, to find
    where each group ends, and only the unfinished groups are in memory.
    """

    def __init__(self, read_rows: Callable[[], Iterable[tuple[str, RawRow]]], name: str) -> None:
        self._read_rows, self._name = read_rows, name

    def __iter__(self) -> Iterator[tuple[str, RawRow]]:
        groups: dict[str, list[_Member]] = {}
        span_count, has_rows = 0, False
        for index, (file, row) in enumerate(self._read_rows()):
            if row.error or not (reader := _find_reader(tuple(row.cells))):
                has_rows = True
                yield file, row
                continue
            try:
                members = _read_members(reader, row.cells, index)
            except RowError as error:
                has_rows = True
                yield file, row._replace(error=str(error))
                continue
            span_count += len(members)
            for key, member in members:
                groups.setdefault(key, []).append(member)
            for key in dict(members):
                if self._last_indices.get(key, index) <= index:
                    for cells in _merge_group(groups.pop(key)):
                        has_rows = True
                        yield file, RawRow(row.line, cells)
        if span_count and not has_rows:
            raise ConsensusError(
                f"{self._name} has {format_count(span_count, 'span')}, but no model call with its messages; "
                "enable the capture of message content in the instrumentation"
            )

    @cached_property
    def _last_indices(self) -> dict[str, int]:
        last_indices: dict[str, int] = {}
        for index, (_, row) in enumerate(self._read_rows()):
            if not row.error and (reader := _find_reader(tuple(row.cells))):
                try:
                    last_indices |= {key: index for key, _ in _read_members(reader, row.cells, index)}
                except RowError:
                    continue
        return last_indices


def is_grouping_enabled(settings: Settings) -> bool:
    """A user who maps the question has said how each row is read."""
    return (settings.column or {}).keys().isdisjoint(("question", "messages"))


def group_rows(rows: Sequence[Any], settings: Settings) -> Sequence[Mapping[str, Any]]:
    """Group rows that are in memory. A row that cannot be read has its `RowError` as the response."""
    if not is_grouping_enabled(settings) or not any(_find_reader(tuple(row)) for row in rows):
        return rows
    grouper = RowGrouper(lambda: (("", RawRow(number, row)) for number, row in enumerate(rows, 1)), "the input")
    return [{"question": None, RESPONSE_COLUMN: RowError(row.error)} if row.error else row.cells for _, row in grouper]


@lru_cache(maxsize=256)
def _find_reader(headers: tuple[str, ...]) -> _MemberReader | None:
    keys = set(map(normalize_key, headers))
    if not keys.isdisjoint(_STANDALONE_KEYS):
        return None
    matches = (reader for required, any_of, reader in _READERS if required <= keys and (not any_of or any_of & keys))
    return next(matches, None)


@expect_schema("a trace")
def _read_members(reader: _MemberReader, row: Payload, row_index: int) -> list[tuple[str, _Member]]:
    """Return the row's members, each with the key of its group. A span without ids is a trace of its own."""
    cells = index_cells(row)
    return [
        (member.trace_id or member.span_id or f"#{row_index}.{index}", member)
        if isinstance(member, Span)
        else (f"run {open_rag_eval.get_run_key(cells)}", member)
        for index, member in enumerate(reader(cells, row))
    ]


def _merge_group(members: Sequence[Any]) -> Iterable[dict[str, Any]]:
    return convert_trace(members) if isinstance(members[0], Span) else [open_rag_eval.merge_lines(members)]
