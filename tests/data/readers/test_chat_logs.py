import json
from pathlib import Path

import polars as pl
import pytest
from helpers import MOCK_OPTIONS, assert_cli_error, read_jsonl, write_jsonl

from consensus import Estimator

MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Longest river?"}]
PASSAGE = "The Nile is the longest river."


def make_completion(*replies, **choice):
    messages = [reply if isinstance(reply, dict) else {"content": reply} for reply in replies]
    choices = [{"index": n, "message": {"role": "assistant"} | message} | choice for n, message in enumerate(messages)]
    return {"id": "chatcmpl-9", "object": "chat.completion", "choices": choices}


def make_tool_call(name, arguments, call_id="c1"):
    function = {"name": name, "arguments": arguments}
    return {"content": None, "tool_calls": [{"id": call_id, "type": "function", "function": function}]}


def score_row(row, **options):
    return Estimator(cluster="exact", **options).score(row)[0]


THREE_CHOICE_COMPLETION = make_completion("Congo", "Nile", "Nile")


@pytest.mark.parametrize(
    "row",
    [
        {"request": {"model": "m", "messages": MESSAGES, "n": 3}, "response": THREE_CHOICE_COMPLETION},
        {"request": json.dumps({"messages": MESSAGES}), "response": json.dumps(THREE_CHOICE_COMPLETION)},
        {"messages": MESSAGES, "response": THREE_CHOICE_COMPLETION},
        {"messages": MESSAGES} | THREE_CHOICE_COMPLETION,
        {"inputs": {"messages": MESSAGES}, "outputs": THREE_CHOICE_COMPLETION},
        {"messages": [*MESSAGES, {"role": "assistant", "content": "Congo"}], "samples": ["Nile", "Nile"]},
        {"inputs": {"query": "Longest river?"}, "outputs": {"output": "Congo"}, "samples": ["Nile", "Nile"]},
        {"question": "Longest river?", "Response": "Congo", "samples": ["Nile", "Nile"]},
    ],
)
def test_logged_answer_is_scored(run_cli, row):
    write_jsonl("log.jsonl", [row])
    run_cli("score log.jsonl -o out.csv --cluster exact")
    run_cli("score out.csv -o again.jsonl --cluster exact")
    for record in (score_row(row).to_dict(), *read_jsonl("again.jsonl")):
        assert (record["question"], record["answer"], record["samples"]) == ("Longest river?", "Congo", ["Nile"] * 2)
        assert (record["confidence"], record["meta"]["answer"]) == (0, "user")


@pytest.mark.parametrize(
    "row",
    [
        {"user_input": "Longest river?", "retrieved_contexts": [PASSAGE], "response": "Congo", "reference": "Nile"},
        {"question": "Longest river?", "contexts": [PASSAGE], "answer": "Congo", "ground_truth": "Nile"},
        {"question": "Longest river?", "context": [{"page_content": PASSAGE}], "response": "Congo", "answers": "Nile"},
        {
            "messages": [
                *MESSAGES,
                {"role": "assistant"} | make_tool_call("find", "{}"),
                {"role": "tool", "content": PASSAGE},
            ],
            "response": "Congo",
            "answers": "Nile",
        },
    ],
)
def test_context_and_gold_answer_aliases(row):
    record = score_row(row)
    assert (record.answer, record.context, record.answers, record.samples) == ("Congo", PASSAGE, ["Nile"], None)
    assert score_row(record).error is None


def test_logged_response_is_not_regenerated(run_cli):
    Path("log.csv").write_text("question,response,reference\nLongest river?,Congo,page 3\nDeepest lake?,,\n")
    assert_cli_error(run_cli("score log.csv -o out.jsonl"), "--model")
    run_cli("score log.csv -o out.jsonl", MOCK_OPTIONS)
    first, second = read_jsonl("out.jsonl")
    assert (first["answer"], first["reference"], second["error"]) == ("Congo", "page 3", "line 3: response is empty")


def test_gold_answer_column_with_response_column():
    record = score_row({"question": "Which?", "answer": "Nile", "response": "Congo"}, answer_is="gold", backend="mock")
    assert (record.answer, record.answers) == ("Congo", ["Nile"])


@pytest.mark.parametrize(
    "response",
    [
        make_completion(None, "Nile", "Nile"),
        make_completion(""),
        make_completion(),
        make_completion("The Ni", finish_reason="content_filter"),
        {"status_code": 500, "body": {"error": {"message": "Down"}}},
        None,
    ],
)
def test_empty_completion_fails_row(response):
    record = score_row({"id": "r1", "messages": MESSAGES, "response": response}, backend="mock")
    assert (record.id, record.answer, record.samples, bool(record.error)) == ("r1", None, None, True)


def test_tool_calls_are_compared_by_name_and_arguments():
    replies = [
        make_tool_call("weather", '{"city": "Oslo", "days": 2}'),
        make_tool_call("weather", '{"days":2,"city":"Oslo"}', "c2"),
        make_tool_call("weather", '{"city": "Oslo", "days": 3}'),
        make_tool_call("tides", '{"city": "Oslo", "days": 2}'),
    ]
    record = score_row({"messages": MESSAGES, "response": make_completion(*replies)})
    assert json.loads(record.answer) == {"name": "weather", "arguments": {"city": "Oslo", "days": 2}}
    assert record.confidence_by["agreement"] == 1 / 3


def test_batch_files_join_on_custom_id(run_cli):
    Path("batch").mkdir()
    write_jsonl(
        "batch/sent.jsonl", [{"custom_id": name, "method": "POST", "body": {"messages": MESSAGES}} for name in "abc"]
    )
    replies = {"c": make_completion("Po", "Po", "Po"), "a": THREE_CHOICE_COMPLETION}
    write_jsonl("batch/got.jsonl", [{"id": "x", "custom_id": n, "response": {"body": r}} for n, r in replies.items()])
    run_cli("score batch -o out.jsonl --cluster exact")
    actual = [(row["id"], row["answer"], bool(row["error"])) for row in read_jsonl("out.jsonl")]
    assert actual == [("c", "Po", False), ("a", "Congo", False), ("b", None, True)]


def test_dotted_path_selects_nested_field(run_cli):
    write_jsonl("log.jsonl", [{"turns": [{"said": "Longest river?"}], "out": {"best": "Congo", "all": ["Po", "Po"]}}])
    paths = "--column question=turns.0.said --column answer=out.best --column samples=out.all"
    run_cli("score log.jsonl -o out.jsonl --cluster exact", paths)
    [row] = read_jsonl("out.jsonl")
    assert (row["question"], row["answer"], row["samples"]) == ("Longest river?", "Congo", ["Po", "Po"])
    assert_cli_error(run_cli("score log.jsonl -o no.jsonl --column question=turns.1.said"), "turns.1.said")


def test_parquet_partition_columns_are_restored(run_cli):
    pl.DataFrame({"question": ["One?", "Two?"], "topic": ["a b/c", None]}).write_parquet("in", partition_by="topic")
    for file in Path("in").rglob("*.parquet"):
        pl.read_parquet(file).select("question").write_parquet(file)
    run_cli("score in -o out.jsonl", MOCK_OPTIONS)
    assert {row["question"]: row["topic"] for row in read_jsonl("out.jsonl")} == {"One?": "a b/c", "Two?": None}


@pytest.mark.parametrize(
    ("parameters", "expected_origin"),
    [
        ({"temperature": 0}, "model"),
        ({"temperature": "0.01"}, "model"),
        ({"temperature": 0.2}, "model"),
        ({"top_k": 1}, "model"),
        ({"top_p": 1e-3}, "model"),
        ({"min_p": 0.9}, "model"),
        ({"temperature": 0.3, "top_p": 0.75}, "model"),
        ({"use_beam_search": True}, "model"),
        ({"extra_body": {"top_k": 1}}, "model"),
        ({"options": {"temperature": 0}}, "model"),
        ({"temperature": 0.3}, "user"),
        ({"temperature": 0.7, "top_p": 0.8, "top_k": 20}, "user"),
        ({"temperature": None, "top_k": -1, "min_p": 0.05}, "user"),
    ],
)
def test_near_greedy_choices_are_not_samples(parameters, expected_origin):
    request, response = {"messages": MESSAGES, "n": 3} | parameters, make_completion("Po", "Po", "Po")
    for row in ({"request": request}, request, {"messages": MESSAGES, "request_options": parameters}):
        assert score_row(row | {"response": response}, backend="mock").meta["samples"] == expected_origin


def test_request_options_exclude_only_sampling_routing_and_delivery_parameters():
    expected = {"structured_outputs": {"choice": ["Po"]}, "regex": "[12]", "functions": [{"name": "f"}], "new_field": 1}
    excluded = {"temperature": 0, "top_k": 1, "frequency_penalty": 2, "mirostat_tau": 5, "stream": True, "n": 1}
    excluded |= {"api_base": "http://127.0.0.1:1", "aws_secret_access_key": "secret", "extra_headers": {"a": "b"}}
    for parameters in (expected | excluded, {"extra_body": expected | excluded}):
        rows = [{"request": {"messages": MESSAGES} | parameters}, {"messages": MESSAGES, "request_options": parameters}]
        for row in rows:
            assert score_row(row | {"response": "Po"}, backend="mock").request_options == expected


def test_request_options_exclude_unrelated_columns():
    row = {"messages": MESSAGES, "response": "Po", "answers": "Nile", "topic": "rivers", "verbosity": 3}
    assert score_row(row | {"grammar": "root ::= .*"}, backend="mock").request_options == {"grammar": "root ::= .*"}


def test_null_message_becomes_empty_sample():
    response = make_completion("Po", "Po", "Po")
    response["choices"][2]["message"] = None
    assert score_row({"messages": MESSAGES, "response": response}).samples == ["Po", ""]


@pytest.mark.parametrize("role", ["tool", "function"])
def test_context_uses_only_last_turn_tool_results(role):
    tool_call = {"role": "assistant"} | make_tool_call("find", "{}")
    earlier_turn = [
        {"role": "user", "content": "Weather in Oslo?"},
        tool_call,
        {"role": role, "content": "Oslo: 4 C, rain."},
        {"role": "assistant", "content": "It is raining."},
    ]
    messages = [*earlier_turn, MESSAGES[-1]]
    record = score_row({"messages": messages, "response": make_completion("Nile", "Nile", "Nile")})
    assert (record.context, record.messages[2]["content"]) == (None, "Oslo: 4 C, rain.")
    messages += [tool_call, {"role": role, "content": PASSAGE}]
    assert score_row({"messages": messages, "response": "Nile"}).context == PASSAGE
