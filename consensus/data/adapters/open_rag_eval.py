"""Convert open-rag-eval's results, which have a line for each retrieved passage."""

from collections.abc import Sequence

from consensus.core.errors import RowError
from consensus.data.adapters.chat import JsonObject, Payload
from consensus.data.cells import index_cells, is_missing, normalize_key, parse_text

_FAILURE_MARKERS = ("NO_ANSWER", "API_ERROR")
_MERGED_KEYS = ("query", "passage", "passageid", "generatedanswer")


def get_run_key(cells: Payload) -> str:
    """Return the id of a query's run. Each run has its own passages and answer."""
    query_id = parse_text(cells.get("queryid") or cells["query"] or "", "query_id")
    run = "1" if is_missing(cells.get("queryrun")) else parse_text(cells["queryrun"], "query_run")
    return query_id if run == "1" else f"{query_id}:{run}"


def merge_lines(rows: Sequence[Payload]) -> JsonObject:
    """Merge the lines of one run. Its answer is the first that is not blank."""
    lines = list(map(index_cells, rows))
    answers = (line["generatedanswer"] for line in lines)
    answer = next((answer for answer in answers if not is_missing(answer) and answer != ""), None)
    fields = {
        "id": get_run_key(lines[0]) if "queryid" in lines[0] else None,
        "question": lines[0]["query"],
        "context": [line["passage"] for line in lines if not is_missing(line["passage"])],
        "response": RowError(f"open-rag-eval logged {answer}") if answer in _FAILURE_MARKERS else answer,
    }
    return {header: value for header, value in rows[0].items() if normalize_key(header) not in _MERGED_KEYS} | fields
