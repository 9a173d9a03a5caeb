"""Join OpenAI or Anthropic batch input files (requests) with output files (responses, in any order)."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from consensus.data.readers.delimited import RawRow


def join_batch_rows(
    files: Sequence[Path], read_rows: Callable[[Path], Iterator[RawRow]]
) -> Iterator[tuple[Path, RawRow]]:
    """Yield every row of `files`, joining requests to responses on `custom_id`. Only requests are held in memory."""
    first_rows = {
        file: next(read_rows(file), RawRow(0, {})).cells for file in files if ".jsonl" in file.name.casefold()
    }
    response_files = [file for file, first_row in first_rows.items() if _is_response(first_row)]
    request_files = [file for file, first_row in first_rows.items() if _is_request(first_row)] if response_files else []
    pending_requests: dict[str, tuple[Path, RawRow]] = {}
    for file in request_files:
        for row in read_rows(file):
            if row.error or (key := str(row.cells.get("custom_id"))) in pending_requests:
                yield file, row._replace(error=row.error or "duplicate custom_id")
            else:
                pending_requests[key] = file, row
    for file in (file for file in files if file not in request_files):
        for row in read_rows(file):
            if file in response_files and (request := pending_requests.pop(str(row.cells.get("custom_id")), None)):
                row = row._replace(cells=request[1].cells | row.cells)
            yield file, row
    for file, row in pending_requests.values():
        yield file, row._replace(cells=row.cells | {"response": None})


def _is_request(row: Mapping[str, object]) -> bool:
    return "custom_id" in row and ("body" in row or "params" in row) and not _is_response(row)


def _is_response(row: Mapping[str, object]) -> bool:
    return "custom_id" in row and ("response" in row or "result" in row)
