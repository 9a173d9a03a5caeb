"""Convert DeepEval's test cases and goldens."""

import re
from typing import Any

from consensus.data.adapters.chat import JsonObject, Payload
from consensus.data.cells import is_missing, parse_structure

_DELIMITER_PATTERN = re.compile(r"(?<![\s|-])\|(?![\s|-])")
"""DeepEval joins passages with a bare `|` in CSV and JSON Lines. A Markdown table's has a space or a dash beside it."""
_SOURCE_PATTERN = re.compile(r"^deepeval_source=.*?,deepeval_context=", re.DOTALL)


def convert_test_case(cells: Payload) -> JsonObject:
    """`context` is the ideal context, so it counts only if there is no `retrieval_context`. A golden has no output."""
    fields = {"question": cells["input"]}
    if not is_missing(cells.get("actualoutput")):
        fields["response"] = cells["actualoutput"]
    if not is_missing(cells.get("expectedoutput")):
        fields["answers"] = cells.get("answers") or [cells["expectedoutput"]]
    if not is_missing(cells.get("retrievalcontext")):
        fields |= {"context": _parse_passages(cells["retrievalcontext"]), "ideal_context": cells.get("context")}
    elif not is_missing(cells.get("context")):
        fields["context"] = _parse_passages(cells["context"])
    return fields


def _parse_passages(value: Any) -> Any:
    if isinstance(value := parse_structure(value), str):
        value = _DELIMITER_PATTERN.split(value) if value else []
    return list(map(_strip_source, value)) if isinstance(value, list) else value


def _strip_source(passage: Any) -> Any:
    match passage:
        case str():
            return _SOURCE_PATTERN.sub("", passage)
        case {"context": str(text)}:
            return text
    return passage
