"""Flatten a logged request and its response into input fields. The model's reply is stored under `response`."""

from collections.abc import Mapping
from typing import Any

from consensus.core.errors import RowError
from consensus.core.openai_protocol import extract_message_text, extract_reply_text
from consensus.core.request_parameters import PARAMETER_COLUMNS, is_near_greedy, select_replay_parameters
from consensus.core.tool_calls import is_tool_call
from consensus.data.adapters import detection
from consensus.data.adapters.chat import Payload, build_response_error, collect_passages, select_fields
from consensus.data.adapters.python_objects import load_value
from consensus.data.cells import is_missing, normalize_key, parse_structure, resolve_path
from consensus.data.columns import RESPONSE_COLUMN

LOG_COLUMNS = frozenset({"messages", "request", "body", RESPONSE_COLUMN})
_TEXT_PARAMETERS = frozenset(
    {"grammar", "regex", "ebnf", "guided_grammar", "guided_regex", "verbosity", "prompt", "instructions"}
)
_PROMPT_COLUMNS = ["input", "instructions", "max_output_tokens", "prompt", "system", "format", "options"]
"""The fields of a request that has no `messages`, in the Responses API and in Ollama's `/api/generate`."""


def unpack_log(row: dict[str, Any]) -> None:
    """Add the input fields to `row`. Raises `RowError` if the reply is unusable, once the request is unpacked."""
    try:
        completion, failure = _pop_completion(row), None
    except RowError as error:
        completion, failure = None, error
    request = _unpack_request(row, has_response_body=bool(completion or failure))
    if failure:
        raise failure
    reply_message = _unpack_completion(row, completion, is_sampled=not is_near_greedy(request)) if completion else {}
    _unpack_transcript(row, reply_message)


def _pop_completion(row: dict[str, Any]) -> Payload | None:
    """Return the row's response as a chat completion, and move the logged body to the column `completion`."""
    if completion := _convert_merged_response(row):
        return completion
    header = "result" if "custom_id" in row and "result" in row else RESPONSE_COLUMN
    if isinstance(response := load_value(row.get(header)), RowError):
        raise response
    if is_missing(response):
        if header in row and not is_missing(row.get("error")) and row["error"]:
            raise build_response_error(parse_structure(row["error"]))
        return None
    if completion := detection.convert_response(response):
        del row[header]
        row["completion"] = response
    elif isinstance(response, Mapping) and response.get("error") and row.keys() & {"messages", "request"}:
        raise build_response_error(response)
    return completion


def _convert_merged_response(row: dict[str, Any]) -> Payload | None:
    """Convert a response body whose fields are the row's own columns."""
    if "choices" in row and detection.is_completion(row):
        row["completion"] = {"choices": row.pop("choices")}
        return dict(row["completion"])
    is_ollama = {"done", "model"} <= row.keys() and ("message" in row or RESPONSE_COLUMN in row)
    if is_ollama and type(resolve_path(row, ["context", "0"])) is int:
        del row["context"]  # The conversation's token ids.
    is_other_api = RESPONSE_COLUMN not in row and (
        row.get("object") == "response" or {"stop_reason", "role"} <= row.keys()
    )
    if not (is_ollama or is_other_api):
        return None
    cells = {header: parse_structure(cell) for header, cell in row.items()}
    return detection.convert_response(cells | select_fields(row, RESPONSE_COLUMN))


def _unpack_request(row: dict[str, Any], has_response_body: bool) -> Payload:
    """Set the row's `messages` and `request_options`, and return all of the request's parameters."""
    headers = ("request", "body", "params") if "custom_id" in row else ("request", "body")
    body = next(filter(None, (detection.convert_request(row[header]) for header in headers if header in row)), None)
    if body is None:
        body = _convert_merged_request(row, has_response_body)
    elif not is_missing(row.get("messages")):
        body["messages"] = detection.convert_messages(row["messages"])
    parameters = _parse_parameters(select_fields(row, *PARAMETER_COLUMNS) | body)
    request_options = parse_structure(row.get("request_options"))
    request = {**row, **parameters, **(request_options if isinstance(request_options, Mapping) else {})}
    if "messages" not in request:
        return request
    if options := select_replay_parameters(parameters):
        row.setdefault("request_options", options)
    row["messages"] = parameters.get("messages", request["messages"])
    if "model" in request:
        row.setdefault("model", request["model"])
    if "custom_id" in row:  # The Batch API assigns a new `id` on every run.
        row["id"] = row["custom_id"]
    return request


def _convert_merged_request(row: Payload, has_response_body: bool) -> dict[str, Any]:
    """Convert a request whose fields are the row's own columns.

    `system`, `input` and `prompt` are common headers, so they count only beside a response or a message of their API.
    """
    if "messages" in row:
        is_anthropic = "system" in row and (
            "stop_reason" in row
            or resolve_path(row, ["completion", "stop_reason"])
            or detection.has_anthropic_blocks(row["messages"])
        )
        headers = ["messages", "system", "stop_sequences"] if is_anthropic else ["messages"]
    else:
        headers = _PROMPT_COLUMNS if has_response_body and "question" not in map(normalize_key, row) else []
    if not (body := _parse_parameters(select_fields(row, *headers))):
        return {}
    parameters = _parse_parameters(select_fields(row, *PARAMETER_COLUMNS))
    request = detection.convert_request(parameters | body | {"model": row.get("model")}) or {}
    return request if "messages" in request else {}


def _parse_parameters(cells: Mapping[str, Any]) -> dict[str, Any]:
    """Parse request parameters. A regex such as `[12]` stays a string; a numeric `grammar` column is ignored."""
    return {
        name: value if name in _TEXT_PARAMETERS else parse_structure(value)
        for name, value in cells.items()
        if (isinstance(value, str) if name in _TEXT_PARAMETERS else not is_missing(value))
    }


def _unpack_completion(row: dict[str, Any], completion: Payload, is_sampled: bool) -> Payload:
    """Set the row's response, samples and log-probabilities, and return the reply's message."""
    first_choice, *other_choices = sorted(
        parse_structure(completion.get("choices")) or [{}], key=lambda choice: choice.get("index", 0)
    )
    if not (answer := extract_reply_text(first_choice)):
        raise RowError("the logged completion has no content")
    row[RESPONSE_COLUMN] = answer
    if not is_missing(row.get("answer")) and row["answer"] != answer:
        return {}  # The logged log-probabilities and samples belong to a different answer.
    if first_choice.get("logprobs"):
        row.setdefault("answer_logprobs", first_choice["logprobs"])
    # At least two samples are required, so with two choices the answer is also used as a sample.
    sample_choices = [first_choice, *other_choices] if len(other_choices) == 1 else other_choices
    if sample_choices and is_sampled and is_missing(row.get("samples")):
        row["samples"] = [_get_sample_text(choice) for choice in sample_choices]
        if all(choice.get("logprobs") for choice in sample_choices):
            row["sample_logprobs"] = [choice["logprobs"] for choice in sample_choices]
    return dict(first_choice["message"])


def _get_sample_text(choice: Mapping[str, Any]) -> str:
    try:
        return extract_reply_text(choice) or ""
    except RowError:
        return ""


def _unpack_transcript(row: dict[str, Any], reply_message: Payload) -> None:
    messages = parse_structure(row.get("messages"))
    if not isinstance(messages, list) or not all(isinstance(item, Mapping) for item in messages):
        messages = []
    if messages and messages[-1].get("role") == "assistant":
        reply = extract_message_text(messages[-1])
        if all(is_missing(row.get(name)) or row[name] == reply for name in ("answer", RESPONSE_COLUMN)):
            row["messages"] = messages[:-1]
            if not reply:
                raise RowError("the last assistant message has no content")
            row[RESPONSE_COLUMN] = reply
    question = next((message.get("question") for message in reversed(messages) if message.get("role") == "user"), None)
    if question and is_missing(row.get("question")):
        row["question"] = question
    passages = collect_passages([*messages, reply_message])
    if passages and is_missing(row.get("context")) and not _has_tool_call_response(row):
        row["context"] = passages


def _has_tool_call_response(row: Mapping[str, Any]) -> bool:
    """Return whether the reply is a tool call, which has no claims to verify against earlier tool results."""
    reply = row.get(RESPONSE_COLUMN)
    return isinstance(reply, str) and is_tool_call(reply)
