import json

import pandas as pd
import pytest
from helpers import read_jsonl, write_jsonl
from openai.types.responses import Response

from consensus import Estimator, RowError
from consensus.core.config import Settings
from consensus.data.adapters import anthropic_messages, openai_responses
from consensus.data.record_parser import parse_records

QUESTION, ANSWER, PASSAGE = "When does the shop close?", "At six.", "The shop closes at six."
SYSTEM_MESSAGE, USER_MESSAGE = {"role": "system", "content": "Be brief."}, {"role": "user", "content": QUESTION}
TOOL_CALL_ANSWER = '{"name":"search","arguments":{"query":"hours"}}'
SCHEMA = {"type": "object"}


def parse_row(row, **options):
    [record] = parse_records([row], Settings(**options))
    return record


def make_text_item(text=ANSWER, **fields):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    return {"id": "m1", "type": "message", "role": "assistant", "status": "completed", "content": content} | fields


def make_response(*items, **fields):
    body = {"id": "r1", "object": "response", "created_at": 1, "model": "m", "status": "completed", "error": None}
    body |= {"output": list(items), "parallel_tool_calls": False, "tool_choice": "auto", "tools": []} | fields
    Response.model_validate(body)
    return body


def make_anthropic_message(*blocks, stop_reason="end_turn"):
    content = [{"type": "text", "text": block} if isinstance(block, str) else block for block in blocks]
    return {"id": "m1", "type": "message", "role": "assistant", "content": content, "stop_reason": stop_reason}


REASONING_ITEM = {"id": "t1", "type": "reasoning", "summary": [{"type": "summary_text", "text": "Hmm."}]}
CALL_ITEM = {"type": "function_call", "call_id": "c1", "name": "search", "arguments": '{"query": "hours"}'}
TOOL_USE_BLOCK = {"type": "tool_use", "id": "c1", "name": "search", "input": {"query": "hours"}}
RESPONSES_REQUEST = {"model": "m", "instructions": "Be brief.", "input": QUESTION}
RESPONSES_BODY = make_response(REASONING_ITEM, make_text_item())
ANTHROPIC_REQUEST = {"model": "m", "system": [{"type": "text", "text": "Be brief."}], "messages": [USER_MESSAGE]}
ANTHROPIC_BODY = make_anthropic_message({"type": "thinking", "thinking": "Hmm.", "signature": "s"}, ANSWER)
OLLAMA_CHAT_BODY = {"model": "m", "done": True, "message": {"role": "assistant", "content": ANSWER, "thinking": "Hmm."}}
OLLAMA_GENERATE_BODY = {"model": "m", "done": True, "response": ANSWER, "context": [1, 2, 3]}


@pytest.mark.parametrize("layout", ["nested", "flat request", "merged", "csv"])
@pytest.mark.parametrize(
    ("request_body", "response_body"),
    [
        (RESPONSES_REQUEST, RESPONSES_BODY),
        (ANTHROPIC_REQUEST, ANTHROPIC_BODY),
        ({"model": "m", "messages": [SYSTEM_MESSAGE, USER_MESSAGE], "options": {"seed": 1}}, OLLAMA_CHAT_BODY),
        ({"model": "m", "system": "Be brief.", "prompt": QUESTION}, OLLAMA_GENERATE_BODY),
    ],
)
def test_request_and_response_are_read_in_each_layout(request_body, response_body, layout):
    row = {
        "nested": {"request": request_body, "response": response_body},
        "flat request": request_body | {"response": response_body},
        "merged": request_body | response_body,
        "csv": {"request": repr(request_body), "Response": json.dumps(response_body)},
    }[layout]
    record = parse_row(row)
    assert (record.error, record.question, record.answer, record.context) == (None, QUESTION, ANSWER, None)
    assert (record.messages, record.extra["model"]) == ([SYSTEM_MESSAGE, USER_MESSAGE], "m")


@pytest.mark.parametrize("field", ["response", "answer"])
@pytest.mark.parametrize("body", [RESPONSES_BODY, Response.model_validate(RESPONSES_BODY), ANTHROPIC_BODY])
def test_response_body_beside_a_question(field, body):
    assert parse_row({"question": QUESTION, field: body}, answer_is="model").answer == ANSWER


@pytest.mark.parametrize(
    "row",
    [
        {"request": RESPONSES_REQUEST, "response": make_response(REASONING_ITEM, CALL_ITEM)},
        {"request": ANTHROPIC_REQUEST, "response": make_anthropic_message(TOOL_USE_BLOCK, stop_reason="tool_use")},
    ],
)
def test_tool_call_is_the_answer(row):
    assert parse_row(row).answer == TOOL_CALL_ANSWER


@pytest.mark.parametrize(
    "messages",
    [
        [USER_MESSAGE, REASONING_ITEM, CALL_ITEM, {"type": "function_call_output", "call_id": "c1", "output": PASSAGE}],
        [
            USER_MESSAGE,
            {"role": "assistant", "content": [TOOL_USE_BLOCK]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": PASSAGE}]},
        ],
    ],
)
def test_tool_results_are_the_context(messages):
    reply = {"role": "assistant", "content": [{"type": "text", "text": ANSWER}]}
    for row in ({"messages": [*messages, reply]}, {"request": {"model": "m", "input": messages}, "response": ANSWER}):
        record = parse_row(row)
        assert (record.question, record.answer, record.context) == (QUESTION, ANSWER, PASSAGE)
        [call] = record.messages[1]["tool_calls"]
        assert (call["function"]["name"], call["id"], record.messages[2]["tool_call_id"]) == ("search", "c1", "c1")


def test_server_tool_results_are_the_context():
    search = {
        "id": "f1",
        "type": "file_search_call",
        "status": "completed",
        "queries": [],
        "results": [{"text": PASSAGE}],
    }
    document = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": PASSAGE}}
    fetch = {"type": "web_fetch_tool_result", "content": {"type": "web_fetch_result", "content": document}}
    for response in (make_response(search, make_text_item()), make_anthropic_message(fetch, ANSWER)):
        record = parse_row({"question": QUESTION, "response": response})
        assert (record.answer, record.context) == (ANSWER, PASSAGE)


def test_anthropic_documents_are_the_context_and_citations_do_not_split_the_answer():
    content = [
        {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": PASSAGE}},
        {"type": "search_result", "source": "faq", "title": "FAQ", "content": [{"type": "text", "text": "No dogs."}]},
        {"type": "text", "text": QUESTION},
    ]
    response = make_anthropic_message("At ", {"type": "text", "text": "six", "citations": [{"cited_text": "six"}]}, ".")
    record = parse_row({"messages": [{"role": "user", "content": content}], "response": response})
    assert (record.question, record.answer, record.context) == (QUESTION, ANSWER, f"{PASSAGE}\n\nNo dogs.")
    assert record.messages == [{"role": "user", "content": f"{PASSAGE}\nNo dogs.\n{QUESTION}"}]


def test_commentary_is_not_part_of_the_final_answer():
    response = make_response(make_text_item("Checking.", phase="commentary"), make_text_item(phase="final_answer"))
    assert parse_row({"question": QUESTION, "response": response}).answer == ANSWER


def test_parameters_are_converted_for_replay():
    expected = {
        "tools": [{"type": "function", "function": {"name": "search", "parameters": SCHEMA}}],
        "tool_choice": {"type": "function", "function": {"name": "search"}},
        "response_format": {"type": "json_schema", "json_schema": {"name": "response", "schema": SCHEMA}},
    }
    responses_request = RESPONSES_REQUEST | {
        "tools": [{"type": "function", "name": "search", "parameters": SCHEMA}],
        "tool_choice": {"type": "function", "name": "search"},
        "text": {"format": {"type": "json_schema", "name": "response", "schema": SCHEMA}},
        "max_output_tokens": 9,
        "include": ["reasoning.encrypted_content"],
    }
    anthropic_request = ANTHROPIC_REQUEST | {
        "tools": [{"name": "search", "input_schema": SCHEMA}],
        "tool_choice": {"type": "tool", "name": "search"},
        "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}},
        "stop_sequences": ["END"],
    }
    for request, other_options in (
        (responses_request, {"max_completion_tokens": 9}),
        (anthropic_request, {"stop": ["END"]}),
    ):
        assert parse_row({"request": request, "response": ANSWER}).request_options == expected | other_options


def test_images_are_converted_for_replay():
    expected = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    for part in (
        {"type": "input_image", "image_url": "data:image/png;base64,AAAA"},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}},
    ):
        record = parse_row({"messages": [{"role": "user", "content": [part, {"type": "text", "text": QUESTION}]}]})
        assert (record.question, record.messages[0]["parts"][0]) == (QUESTION, expected)


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("previous_response_id", {"previous_response_id": "r0"}),
        ("item_reference", {"input": [{"type": "item_reference", "id": "m0"}, USER_MESSAGE]}),
        ("compaction", {"input": [{"type": "compaction", "encrypted_content": "x"}, USER_MESSAGE]}),
    ],
)
def test_conversation_that_the_provider_stores_is_not_replayed(name, fields):
    row = {"request": RESPONSES_REQUEST | fields, "response": RESPONSES_BODY}
    [record] = Estimator(backend="mock", cluster="exact").score(row)
    assert record.error.startswith(f"cannot replay a request with {name}")


@pytest.mark.parametrize(
    ("response", "expected_cause"),
    [
        ({"error": {"message": "Rate limit", "type": "requests"}}, "is an error: Rate limit"),
        ({"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}, "is an error: Overloaded"),
        ({"object": "error", "message": "Too long", "code": 400}, "is an error: Too long"),
        ({"error": "model not found"}, "is an error: model not found"),
        ([{"error": {"code": 503, "message": "Unavailable"}}], "is an error: Unavailable"),
        ({"detail": "Not Found"}, "Not Found"),
        ({"status_code": 502, "body": "Bad gateway"}, "is an error: Bad gateway"),
        (make_response(status="failed", error={"code": "server_error", "message": "Crash"}), "is an error: Crash"),
        (make_response(status="queued"), "got 'queued'"),
        (make_response(REASONING_ITEM, status="incomplete"), "no content"),
        (make_anthropic_message("I", stop_reason="refusal"), "content_filter"),
        (OLLAMA_CHAT_BODY | {"done": False}, "one chunk of a stream"),
        ({"candidates": [{"content": {"parts": [{"text": ANSWER}]}, "finishReason": "STOP"}]}, "keys candidates"),
        ({"id": "g1", "reply": ANSWER, "usage": {"input": 3, "output": 2}}, "unknown format, with the keys id, reply"),
        ({"id": "g1", "model": "m", "result": {"text": ANSWER}}, "unknown format"),
    ],
)
def test_error_or_unknown_envelope_fails_its_row(response, expected_cause):
    for row in (
        {"question": QUESTION, "response": response},
        {"question": QUESTION, "answer": json.dumps(response)},
        {"request": RESPONSES_REQUEST, "response": response},
    ):
        record = parse_row(row, answer_is="model")
        assert record.answer is None
        assert expected_cause in record.error


def test_unknown_envelope_is_read_through_a_mapped_path():
    row = {"question": QUESTION, "response": {"id": "g1", "reply": ANSWER, "usage": {"total_tokens": 5}}}
    record = parse_row(row, column={"answer": "response.reply"}, answer_is="model")
    assert (record.answer, record.extra["response"]) == (ANSWER, row["response"])
    assert parse_row(row).extra["completion"] == row["response"]


@pytest.mark.parametrize(
    "answer",
    [
        {"id": 7, "model": "Corolla", "usage": {"kilometers": 90}},
        {"error": "subject-verb agreement", "correction": "They are."},
        {"type": "system", "content": "The pump failed."},
        {"subject": "Hours", "body": ANSWER},
        {"code": 404, "meaning": "Not Found"},
        {"name": "estimate_cost", "arguments": {"input_tokens": 5}},
    ],
)
def test_structured_answer_is_not_an_envelope(answer):
    for field in ("response", "answer"):
        assert json.loads(parse_row({"question": QUESTION, field: answer}, answer_is="model").answer) == answer


@pytest.mark.parametrize("adapter", [anthropic_messages, openai_responses])
def test_malformed_body_raises_row_error(adapter):
    with pytest.raises(RowError, match="is missing"):
        adapter.convert_response({})
    with pytest.raises(RowError, match="another type"):
        adapter.convert_request({"messages": 3, "input": 3})


def test_batch_files_of_both_apis(run_cli, tmp_path):
    (tmp_path / "batch").mkdir()
    error = {"type": "error", "error": {"type": "api_error", "message": "Down"}}
    files = {
        "a_requests": [{"custom_id": name, "url": "/v1/responses", "body": RESPONSES_REQUEST} for name in "ab"],
        "a_responses": [
            {"custom_id": "a", "response": {"status_code": 200, "body": RESPONSES_BODY}, "error": None},
            {"custom_id": "b", "response": None, "error": {"code": "batch_expired", "message": "Expired"}},
        ],
        "b_requests": [{"custom_id": name, "params": ANTHROPIC_REQUEST} for name in "cd"],
        "b_responses": [
            {"custom_id": "c", "result": {"type": "succeeded", "message": ANTHROPIC_BODY}},
            {"custom_id": "d", "result": {"type": "errored", "error": error}},
        ],
    }
    for name, rows in files.items():
        write_jsonl(tmp_path / f"batch/{name}.jsonl", rows)
    run_cli("score batch -o out.jsonl --backend mock --cluster exact")
    actual = {row["id"]: row["answer"] or row["error"].rpartition(": ")[2] for row in read_jsonl("out.jsonl")}
    assert actual == {"a": ANSWER, "b": "Expired", "c": ANSWER, "d": "Down"}


def test_data_frame_with_missing_responses():
    frame = pd.DataFrame([{"request": ANTHROPIC_REQUEST, "response": ANTHROPIC_BODY}, {"request": ANTHROPIC_REQUEST}])
    assert [record.answer or record.error for record in parse_records(frame, Settings())] == [
        ANSWER,
        "response is empty",
    ]
