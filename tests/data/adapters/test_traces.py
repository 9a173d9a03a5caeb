import base64
import json
from pathlib import Path

import pandas as pd
import pytest
from helpers import assert_cli_error, read_jsonl, write_jsonl
from hypothesis import given, settings
from hypothesis import strategies as st

from consensus import ConsensusError
from consensus.core.config import Settings
from consensus.data.record_parser import parse_records

QUESTION, ANSWER = "When does the shop close?", "At six."
PASSAGES = ["The shop closes at six.", "No dogs."]
CONTEXT = "\n\n".join(PASSAGES)
DOCUMENTS = [{"page_content": text, "metadata": {}} for text in PASSAGES]
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": QUESTION}]
REPLY = {"role": "assistant", "content": ANSWER}
TOOL_CALL_PART = {"type": "tool_call", "id": "c1", "name": "search", "arguments": {"query": "hours"}}


def make_parts(role, *parts):
    return {"role": role, "parts": [{"type": "text", "content": p} if isinstance(p, str) else p for p in parts]}


def make_genai_call(*outputs, inputs=None):
    return {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": "m",
        "gen_ai.system_instructions": json.dumps([{"type": "text", "content": "Be brief."}]),
        "gen_ai.input.messages": json.dumps(inputs or [make_parts("user", QUESTION)]),
        "gen_ai.output.messages": json.dumps([make_parts("assistant", output) for output in outputs]),
    }


def make_genai_retrieval(*passages):
    documents = json.dumps([{"id": "d", "content": text} for text in passages])
    fields = {"gen_ai.retrieval.query.text": QUESTION, "gen_ai.retrieval.documents": documents}
    return {"gen_ai.operation.name": "retrieval"} | fields


def flatten_messages(prefix, messages):
    return {prefix.format(n) + key: value for n, message in enumerate(messages) for key, value in message.items()}


CONVENTIONS = {
    "otel_genai": (make_genai_retrieval(*PASSAGES), make_genai_call(ANSWER)),
    "openllmetry": (
        {
            "gen_ai.operation.name": "vector_db_retrieve",
            "traceloop.entity.output": json.dumps({"documents": DOCUMENTS}),
        },
        {"llm.request.type": "chat", "gen_ai.request.model": "m"}
        | flatten_messages("gen_ai.prompt.{}.", MESSAGES)
        | flatten_messages("gen_ai.completion.{}.", [REPLY]),
    ),
    "openinference": (
        {"openinference.span.kind": "RETRIEVER"}
        | flatten_messages("retrieval.documents.{}.document.", [{"content": text} for text in PASSAGES]),
        {"openinference.span.kind": "LLM", "llm.model_name": "m", "llm.invocation_parameters": '{"_type": "chat"}'}
        | flatten_messages("llm.input_messages.{}.message.", MESSAGES)
        | flatten_messages("llm.output_messages.{}.message.", [REPLY]),
    ),
    "mlflow": (
        {"mlflow.spanType": '"RETRIEVER"', "mlflow.spanOutputs": json.dumps(DOCUMENTS)},
        {
            "mlflow.spanType": '"CHAT_MODEL"',
            "mlflow.spanInputs": json.dumps({"model": "m", "messages": MESSAGES}),
            "mlflow.spanOutputs": json.dumps({"choices": [{"message": REPLY}]}),
        },
    ),
    "langfuse": (
        {"langfuse.observation.type": "retriever", "langfuse.observation.output": json.dumps(DOCUMENTS)},
        {
            "langfuse.observation.type": "generation",
            "langfuse.observation.model.name": "m",
            "langfuse.observation.model.parameters": '{"max_tokens": "Infinity"}',
            "langfuse.observation.input": json.dumps(MESSAGES),
            "langfuse.observation.output": json.dumps(REPLY),
        },
    ),
}


def make_span(number, attributes, parent=0, trace=1, **fields):
    """Build a span as the SDK's `to_json` does. Its number is its id and its start time."""
    context = {"trace_id": f"0x{trace:032x}", "span_id": f"0x{number:016x}"}
    timing = {"parent_id": f"0x{parent:016x}" if parent else None, "start_time": f"2027-01-01T00:00:{number:02}Z"}
    return {"name": "step", "context": context, "attributes": attributes} | timing | fields


def encode_value(value):
    if isinstance(value, dict):
        return {"kvlistValue": {"values": encode_attributes(value)}}
    if isinstance(value, list):
        return {"arrayValue": {"values": list(map(encode_value, value))}}
    return {"intValue" if isinstance(value, int) else "stringValue": str(value)}


def encode_attributes(attributes):
    return [{"key": key, "value": encode_value(value)} for key, value in attributes.items()]


def to_otlp(spans, encode_id=bytes.hex):
    def convert_span(span):
        ids = {"traceId": span["context"]["trace_id"], "spanId": span["context"]["span_id"]}
        ids = {name: encode_id(bytes.fromhex(text[2:])) for name, text in ids.items()}
        start_time = str(int(span["context"]["span_id"], 16))
        return ids | {"startTimeUnixNano": start_time, "attributes": encode_attributes(span["attributes"])}

    return [{"resourceSpans": [{"scopeSpans": [{"spans": [convert_span(span)]}]}]} for span in spans]


ENVELOPES = {
    "sdk": list,
    "otlp": to_otlp,
    "protobuf": lambda spans: to_otlp(spans, lambda value: base64.b64encode(value).decode()),
    "mlflow": lambda spans: [{"info": {}, "data": {"spans": spans}}],
}


def read_rows(rows):
    return parse_records(rows, Settings())


def read_answers(rows):
    return [record.error or (record.answer, record.context) for record in read_rows(rows)]


def assert_expected_record(rows, expected_id):
    [record] = read_rows(rows)
    assert (record.error, record.id, record.question, record.answer) == (None, expected_id, QUESTION, ANSWER)
    assert (record.context, record.messages, record.request_options) == (CONTEXT, MESSAGES, None)
    assert record.extra["model"] == "m"


@pytest.mark.parametrize("envelope", ENVELOPES)
@pytest.mark.parametrize("convention", CONVENTIONS)
def test_model_call_gets_the_documents_of_its_trace(convention, envelope):
    retrieval, call = CONVENTIONS[convention]
    spans = [make_span(10, call), make_span(1, {"http.method": "POST"}), make_span(2, retrieval)]
    assert_expected_record(ENVELOPES[envelope](spans), f"{10:016x}")


def test_phoenix_frame():
    def nest_messages(messages):
        return [{f"message.{key}": value for key, value in message.items()} for message in messages]

    rows = [
        {"span_kind": "RETRIEVER", "attributes.retrieval.documents": [{"document.content": text} for text in PASSAGES]},
        {"span_kind": "EMBEDDING", "attributes.input.value": QUESTION},
        {
            "span_kind": "LLM",
            "attributes.llm.model_name": "m",
            "attributes.llm.input_messages": nest_messages(MESSAGES),
            "attributes.llm.output_messages": nest_messages([REPLY]),
        },
    ]
    frame = pd.DataFrame(rows).assign(**{"context.trace_id": "t", "context.span_id": ["a", "b", "c"]})
    assert_expected_record(frame, "c")
    assert_expected_record(frame.map(lambda cell: repr(cell) if isinstance(cell, list) else cell), "c")


def test_langfuse_observations_and_traces():
    tool_definition = {"role": "tool", "content": {"type": "function", "function": {"name": "search"}}}
    observations = [
        {"id": "a", "traceId": "t", "type": "SPAN", "name": "retrieval", "input": QUESTION, "output": DOCUMENTS},
        {"id": "b", "traceId": "t", "type": "GENERATION", "model": "m", "input": MESSAGES, "output": ANSWER},
    ]
    trace = {
        "id": "t",
        "timestamp": "2027",
        "userId": "u",
        "input": {"args": [QUESTION], "kwargs": {}},
        "output": "Six",
    }
    score = {"id": "s", "trace_id": "t", "data_type": "NUMERIC", "value": 1}
    assert_expected_record([*observations, score, trace], "b")
    assert_expected_record([trace | {"observations": observations}], "b")
    assert [(record.id, record.question, record.answer) for record in read_rows([trace])] == [("t", QUESTION, "Six")]
    [record] = read_rows([observations[1] | {"input": [*MESSAGES, tool_definition]}])
    assert (record.context, record.request_options) == (None, {"tools": [tool_definition["content"]]})


def test_langsmith_runs():
    messages = [[{"type": "system", "content": "Be brief."}, {"type": "human", "content": QUESTION}]]
    root = {"id": "a", "run_type": "chain", "inputs": {"question": QUESTION}, "outputs": {"output": "Six"}}
    retriever = {"id": "b", "run_type": "retriever", "inputs": {"query": QUESTION}, "outputs": {"documents": DOCUMENTS}}
    call = {
        "id": "c",
        "run_type": "llm",
        "inputs": {"messages": messages},
        "extra": {"invocation_params": {"model": "m"}},
    }
    call["outputs"] = {"generations": [[{"text": ANSWER, "message": {"type": "ai", "content": ANSWER}}]]}
    assert_expected_record([run | {"trace_id": "a"} for run in (root, retriever, call)], "c")
    assert read_answers([root | {"trace_id": "a"}]) == [("Six", None)]


@pytest.mark.parametrize("operation_name", ["Chat ", "invoke_model"])
def test_span_with_messages_is_read_whatever_its_operation_name(operation_name):
    attributes = make_genai_call(ANSWER, inputs=[make_parts("User", QUESTION)])
    embedding = attributes | {"gen_ai.operation.name": "embeddings"}
    spans = [make_span(1, embedding), make_span(2, attributes | {"gen_ai.operation.name": operation_name})]
    assert [(record.question, record.answer) for record in read_rows(spans)] == [(QUESTION, ANSWER)]


def test_structured_attributes_and_choices():
    outputs = [make_parts("assistant", {"type": "reasoning", "content": "Hmm."}, text) for text in ("Six", "6", "7")]
    attributes = make_genai_call() | {"gen_ai.output.messages": outputs, "gen_ai.request.max_tokens": 9}
    [record] = read_rows(to_otlp([make_span(1, attributes)]))
    assert (record.answer, record.samples, record.request_options) == ("Six", ["6", "7"], {"max_tokens": 9})
    [greedy_record] = read_rows(to_otlp([make_span(1, attributes | {"gen_ai.request.temperature": 0})]))
    assert greedy_record.samples is None


def test_message_events_in_log_records_join_their_span():
    events = [("gen_ai.user.message", {"content": QUESTION}), ("gen_ai.choice", {"index": 0, "message": REPLY})]
    ids = {"traceId": f"{1:032x}", "spanId": f"{1:016x}"}
    log_records = [ids | {"eventName": name, "body": encode_value(body)} for name, body in events]
    logs = {"resourceLogs": [{"scopeLogs": [{"logRecords": log_records}]}]}
    spans = to_otlp([make_span(1, {"gen_ai.operation.name": "chat"})])
    assert read_answers([logs, *spans]) == read_answers([*spans, logs]) == [(ANSWER, None)]
    assert "enable the capture of message content" in read_answers(spans)[0]


def test_agent_gives_one_row_for_its_final_answer():
    result = make_parts("tool", {"type": "tool_call_response", "id": "c1", "response": PASSAGES[0]})
    final_call = make_genai_call(
        ANSWER, inputs=[make_parts("user", QUESTION), make_parts("assistant", TOOL_CALL_PART), result]
    )
    spans = [make_span(1, make_genai_call(TOOL_CALL_PART)), make_span(2, make_genai_retrieval(*PASSAGES))]
    assert read_answers(spans) == [('{"name":"search","arguments":{"query":"hours"}}', None)]
    spans += [make_span(3, final_call), make_span(4, final_call, parent=3), make_span(3, final_call)]
    assert read_answers(spans) == [(ANSWER, f"{PASSAGES[1]}\n\n{PASSAGES[0]}")]


def test_retrieval_belongs_to_the_next_answer_and_to_prompts_that_quote_it():
    quoting_call = make_genai_call("Quoting", inputs=[make_parts("user", f"Use: {PASSAGES[0]}\nQ: {QUESTION}")])
    steps = [make_genai_call("Before"), make_genai_retrieval(PASSAGES[0]), make_genai_call("Next")]
    steps += [make_genai_call("Unrelated"), quoting_call, make_genai_retrieval(), make_genai_call("None found")]
    spans = [make_span(number, step) for number, step in enumerate(steps, 1)]
    assert read_answers(spans[::-1]) == [
        ("Before", None),
        ("Next", PASSAGES[0]),
        ("Unrelated", None),
        ("Quoting", PASSAGES[0]),
        ("None found", ""),
    ]
    assert {record.question for record in read_rows(spans)} == {QUESTION}


def test_concurrent_requests_in_one_trace_keep_their_own_documents():
    spans = [make_span(1, {}), make_span(2, {})]
    spans += [make_span(3 + index, make_genai_retrieval(PASSAGES[index]), parent=1 + index) for index in (0, 1)]
    spans += [make_span(5 + index, make_genai_call(f"Answer {index}"), parent=1 + index) for index in (0, 1)]
    assert read_answers(spans) == [("Answer 0", PASSAGES[0]), ("Answer 1", PASSAGES[1])]


def test_failed_or_malformed_span_fails_only_its_row():
    spans = [
        make_span(1, make_genai_call(), status={"status_code": "ERROR", "description": "Rate limit"}),
        make_span(2, make_genai_call(ANSWER) | {"gen_ai.output.messages": [{"role": "assistant", "parts": [{}]}]}),
        make_span(3, make_genai_call(ANSWER) | {"gen_ai.output.messages": '[{"role": "assistant", "parts": [{"ty'}),
        make_span(4, make_genai_call(ANSWER)),
    ]
    failed, malformed, truncated, valid = read_answers(spans)
    assert (failed, valid) == ("the response is an error: Rate limit", (ANSWER, None))
    assert "the field 'type' is missing" in malformed
    assert "truncated" in truncated


def test_command_joins_a_trace_across_files(run_cli):
    retrieval, call = CONVENTIONS["otel_genai"]
    Path("spans").mkdir()
    write_jsonl(
        "spans/1.jsonl", to_otlp([make_span(1, retrieval), make_span(2, make_genai_retrieval("Other."), trace=2)])
    )
    Path("spans/2.json").write_text(
        "".join(json.dumps(make_span(n, call, trace=n - 2), indent=4) + "\n" for n in (3, 4))
    )
    assert_cli_error(run_cli("score spans/1.jsonl -o none.jsonl"), "2 spans, but no model call")
    result = run_cli("score spans -o out.csv --cluster exact")
    assert result.status == 0, result.err
    result = run_cli("score out.csv -o out.jsonl --cluster exact")
    assert result.status == 0, result.err
    actual = [(row["trace_id"][-1], row["answer"], row["context"], row["error"]) for row in read_jsonl("out.jsonl")]
    assert actual == [("1", ANSWER, CONTEXT, None), ("2", ANSWER, "Other.", None)]


def replace_nested_value(value, path, replacement):
    if isinstance(value, str) and value.startswith(("[", "{")):
        return json.dumps(replace_nested_value(json.loads(value), path, replacement))
    if not path or not value or not isinstance(value, list | dict):
        return replacement
    copy = value.copy()
    key = list(copy)[path[0] % len(copy)] if isinstance(copy, dict) else path[0] % len(copy)
    copy[key] = replace_nested_value(copy[key], path[1:], replacement)
    return copy


@settings(max_examples=100, deadline=None, derandomize=True)
@given(
    st.sampled_from(list(CONVENTIONS.values())),
    st.lists(st.integers(0, 9), min_size=2, max_size=6),
    st.sampled_from([None, 3, "text", [], {}, [None], [3], {"role": 3}, [[]], True]),
)
def test_corrupt_attributes_raise_no_other_exception(attributes, path, replacement):
    corrupt_attributes = replace_nested_value(list(attributes), path, replacement)
    spans = [make_span(number, item) for number, item in enumerate(corrupt_attributes, 1)]
    try:
        assert all(record.error or record.question for record in read_rows(spans))
    except ConsensusError as error:
        assert "no model call" in str(error)
