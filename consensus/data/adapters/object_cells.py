"""Convert a cell that holds messages, response bodies or documents. Any other cell is returned as the same object."""

from collections.abc import Callable
from typing import Any

from consensus.core.errors import RowError
from consensus.core.openai_protocol import extract_content_text, extract_reply_text
from consensus.data.adapters import detection, langchain
from consensus.data.adapters.chat import expect_schema
from consensus.data.adapters.documents import extract_passages, is_document_list
from consensus.data.adapters.python_objects import PRINTED_PREFIXES, load_value
from consensus.data.cells import parse_structure

type CellConverter = Callable[[Any], Any]

_SERIALIZED_PREFIXES = ("{", "[{", *PRINTED_PREFIXES)


def convert_question(cell: Any) -> Any:
    if cell is None or (isinstance(cell, str) and not cell.startswith("content=")):
        return cell
    with expect_schema("a LangChain message"):
        fields = langchain.unwrap_message(load_value(cell))
        return extract_content_text(langchain.convert_message(fields)["content"]) if fields else cell


def convert_answer(cell: Any) -> Any:
    """Return the text of a message or a response body, or a `RowError` if it has none."""
    if cell is None or (isinstance(cell, str) and not cell.startswith(_SERIALIZED_PREFIXES)):
        return cell
    try:
        with expect_schema("a response of a chat API"):
            if not (completion := detection.convert_response(cell)):
                return cell
            first_choice: Any = next(iter(parse_structure(completion["choices"])), {})
            return extract_reply_text(first_choice) or RowError("the logged completion has no content")
    except RowError as error:
        return error


def convert_samples(cell: Any) -> Any:
    """A sample that failed becomes an empty one, as among the choices of a completion."""
    samples = load_value(cell) if isinstance(cell, str) and cell.startswith(_SERIALIZED_PREFIXES) else cell
    if not isinstance(samples, list):
        return cell
    for sample in samples:
        if type(sample) is not str or sample.startswith(PRINTED_PREFIXES):
            return ["" if isinstance(text, RowError) else text for text in map(convert_answer, samples)]
    return cell


def convert_context(cell: Any) -> Any:
    """Return the passages of a serialized list of documents. Other JSON, such as a list of records, is one passage."""
    if hasattr(cell, "page_content"):
        return cell.page_content
    if not isinstance(cell, str) or not cell.startswith(("[{", "[Document(", "['page_content=", '["page_content=')):
        return cell
    return (is_document_list(documents := load_value(cell)) and extract_passages(documents)) or cell
