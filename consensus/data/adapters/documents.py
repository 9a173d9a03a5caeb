"""Extract the text of retrieved documents."""

from typing import Any

from consensus.data.adapters.python_objects import PRINTED_PREFIXES, load_value


def get_document_text(document: Any) -> str | None:
    """Return the text of a string, or of a LangChain, LlamaIndex, MLflow or OpenInference document."""
    if not isinstance(document, str) or document.startswith(PRINTED_PREFIXES):
        document = load_value(document)
    match document:
        case str(text) | {"page_content": str(text)} | {"pageContent": str(text)}:
            return text
        case {"text": str(text)} | {"content": str(text)} | {"document.content": str(text)}:
            return text
        case {"kwargs": dict(nested)} | {"document": dict(nested)} | {"node": dict(nested)}:
            return get_document_text(nested)
        case [scored_document, float()]:  # From a vector store's `similarity_search_with_score`.
            return get_document_text(scored_document)
    return None


def is_document_list(value: Any) -> bool:
    """Return whether `value` is a list that starts with one of LangChain's or MLflow's documents."""
    match load_value(value[0]) if isinstance(value, list) and value else None:
        case {"page_content": str()} | {"pageContent": str()} | {"lc": 1} | {"doc_uri": _}:
            return True
    return False


def extract_passages(documents: Any) -> list[str] | None:
    """Return the texts of a retriever's output, or None unless it is a list of documents that all have one."""
    if isinstance(documents := load_value(documents), dict):
        documents = next((documents[key] for key in ("documents", "output") if key in documents), None)
    if not isinstance(documents, list):
        return None
    texts = [text for text in map(get_document_text, documents) if text is not None]
    return texts if len(texts) == len(documents) else None
