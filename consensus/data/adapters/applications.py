"""Extract the input fields from an application's inputs and outputs, as chains, agents and traces have them."""

from collections.abc import Mapping
from typing import Any

from consensus.core.errors import RowError, truncate_text
from consensus.data.adapters import detection
from consensus.data.adapters.chat import JsonObject, Payload, build_message, build_request_fields, select_fields
from consensus.data.adapters.documents import extract_passages, is_document_list
from consensus.data.adapters.python_objects import load_value
from consensus.data.cells import is_missing

_QUESTION_KEYS = ("question", "input", "query", "user_input", "query_str")
_ANSWER_KEYS = ("answer", "output", "result", "response", "generation")
_CONTEXT_KEYS = ("context", "source_documents", "documents", "retrieved_context", "source_nodes")
CHAIN_DOCUMENT_KEYS = ("sourcedocuments", "documents", "context")


def extract_input_fields(value: Any) -> JsonObject:
    """Return the `question` or the `messages`, and the `context` if there is one."""
    inputs = _unwrap_arguments(load_value(value))
    if isinstance(inputs, str):
        return {"question": inputs}
    request = detection.convert_request(inputs) or {}
    # Without a model, the other keys are the application's arguments, and must not be replayed.
    fields = (
        build_request_fields(request) if {"messages", "model"} <= request.keys() else select_fields(request, "messages")
    )
    if not isinstance(inputs, Mapping):
        return fields
    candidates = inputs.values() if len(inputs) == 1 else map(inputs.get, _QUESTION_KEYS)
    if (question := next((text for text in candidates if isinstance(text, str)), None)) is not None:
        fields["question"] = question
        if detection.is_message_list(history := inputs.get("history") or inputs.get("chat_history")):
            fields.setdefault("messages", [*detection.convert_messages(history), build_message("user", [question])])
    return fields | _extract_context(inputs)


def extract_output_fields(value: Any) -> JsonObject:
    """Return the `response` or an agent's final `messages`, and the `context` if there is one."""
    outputs = load_value(value)
    if not isinstance(outputs, Mapping):
        return {"response": value}
    fields = _extract_context(outputs)
    answers = [outputs[key] for key in _ANSWER_KEYS if outputs.get(key) is not None]
    if detection.is_message_list(outputs.get("messages")):
        messages = detection.convert_messages(outputs["messages"])
        if any(message["role"] == "user" for message in messages):
            return fields | {"messages": messages} | ({"response": answers[0]} if answers else {})
        answers.append(messages)
    if answers and outputs.keys().isdisjoint(("object", "done")):
        return fields | {"response": answers[0]}
    try:
        if detection.convert_response(outputs):
            return fields | {"response": outputs}
    except RowError as error:
        return {"response": error}
    if len(outputs) == 1 and isinstance(text := next(iter(outputs.values())), str):
        return {"response": text}
    keys = truncate_text(", ".join(map(str, outputs)) or "none", 80)
    expected = f"the outputs must have one of the keys {', '.join(_ANSWER_KEYS)} or messages"
    return {"response": RowError(f"{expected}, got {keys}; map the answer with --column answer=PATH")}


def convert_chain_output(cells: Payload) -> JsonObject:
    """Convert the output of a LangChain retrieval chain. Without its documents, `answer` may be a gold answer."""
    fields = {"question": next(cells[key] for key in _QUESTION_KEYS if key in cells)}
    documents = load_value(next((cells[key] for key in CHAIN_DOCUMENT_KEYS if key in cells), None))
    is_retrieved = is_document_list(documents) or (isinstance(documents, list) and ("input" in cells or not documents))
    if is_retrieved or "answer" not in cells:
        fields["response"] = next(cells[key] for key in _ANSWER_KEYS if key in cells)
        fields |= {"answer": None} if "answer" in cells else {}
        fields |= select_fields({"context": extract_passages(documents)}, "context")
    return fields


def _extract_context(values: Payload) -> JsonObject:
    contexts = (
        values[key] if key == "context" else extract_passages(values[key]) for key in _CONTEXT_KEYS if key in values
    )
    return next(({"context": context} for context in contexts if not is_missing(context)), {})


def _unwrap_arguments(inputs: Any) -> Any:
    """A tracing decorator logs a function's `args` and `kwargs`."""
    match inputs:
        case {"args": [first_argument, *_], "kwargs": dict()}:
            return first_argument
        case {"args": list(), "kwargs": dict(keyword_arguments)}:
            return keyword_arguments
        case {"request": dict(request)} if len(inputs) == 1:  # MLflow's agents.
            return request
    return inputs
