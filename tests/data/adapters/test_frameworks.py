import json
from pathlib import Path

import pytest
from helpers import write_jsonl
from pydantic import BaseModel

from consensus import ConsensusError
from consensus.core.config import Settings
from consensus.data.readers.inputs import open_input
from consensus.data.record_parser import parse_records

QUESTION, ANSWER = "When does the shop close?", "It's six, x=1."
PASSAGES = ["The shop's hours are nine to six.", "No dogs."]
CONTEXT = "\n\n".join(PASSAGES)
DOCUMENTS = [{"id": None, "metadata": {"page": 1}, "page_content": text, "type": "Document"} for text in PASSAGES]


class Message(BaseModel):
    """Has the fields, `str` and `model_dump` of a LangChain message."""

    content: str | list
    additional_kwargs: dict = {}
    response_metadata: dict = {}
    type: str


class AIMessage(Message):
    type: str = "ai"
    tool_calls: list = []


class ToolMessage(Message):
    type: str = "tool"
    tool_call_id: str


class Document(BaseModel):
    metadata: dict = {"page": -1}
    page_content: str


def parse_row(row, **options):
    [record] = parse_records([row], Settings(**options))
    return record


def serialize_constructor(message):
    class_name = f"{message.type.title()}Message"
    return {"lc": 1, "type": "constructor", "id": ["langchain", class_name], "kwargs": message.model_dump()}


SERIALIZERS = [
    lambda message: message,
    Message.model_dump,
    serialize_constructor,
    lambda message: {"type": message.type, "data": message.model_dump()},
    str,
]


@pytest.mark.parametrize("serialize", SERIALIZERS)
def test_langgraph_state(serialize):
    call = {"name": "search", "args": {"query": "hours"}, "id": "c1", "type": "tool_call"}
    messages = [
        Message(content=QUESTION, type="human"),
        AIMessage(content=[{"type": "tool_use", "id": "c1", "name": "search", "input": {}}], tool_calls=[call]),
        ToolMessage(content=PASSAGES[0], tool_call_id="c1"),
        AIMessage(content=[{"type": "reasoning", "reasoning": "Hmm."}, {"type": "text", "text": ANSWER}]),
    ]
    state = {"messages": list(map(serialize, messages))}
    for row in (state, {"inputs": {"messages": [["user", QUESTION]]}, "outputs": state}):
        record = parse_row(row)
        assert (record.question, record.answer, record.context) == (QUESTION, ANSWER, PASSAGES[0])
        [stored_call] = record.messages[1]["tool_calls"]
        assert stored_call["function"] == {"name": "search", "arguments": '{"query":"hours"}'}


@pytest.mark.parametrize("serialize", [*SERIALIZERS, repr, Message.model_dump_json])
@pytest.mark.parametrize("field", ["answer", "response"])
def test_message_object_is_its_content(serialize, field):
    message = serialize(AIMessage(content=ANSWER, response_metadata={"token_usage": {"total_tokens": 3}}))
    samples = [serialize(AIMessage(content="Six.")), AIMessage(content="")]
    record = parse_row({"question": QUESTION, field: message, "samples": samples})
    assert (record.answer, record.samples) == (ANSWER, ["Six.", ""])


@pytest.mark.parametrize("context", [Document(page_content=CONTEXT), [(Document(page_content=CONTEXT), 0.9)]])
def test_question_and_context_objects_are_their_text(context):
    record = parse_row({"question": Message(content=QUESTION, type="human"), "context": context})
    assert (record.question, record.context) == (QUESTION, CONTEXT)


def test_truncated_message_fails_its_row():
    record = parse_row({"question": QUESTION, "response": str(AIMessage(content=ANSWER))[:-12]})
    assert record.error.startswith("expected a complete printed LangChain object")


@pytest.mark.parametrize(
    "documents",
    [
        DOCUMENTS,
        json.dumps(DOCUMENTS),
        [Document(page_content=text) for text in PASSAGES],
        repr([Document(page_content=text) for text in PASSAGES]),
        [f"page_content='{PASSAGES[0]}' metadata={{'page': 1}}", f"page_content='{PASSAGES[1]}'"],
        [{"lc": 1, "type": "constructor", "id": ["Document"], "kwargs": document} for document in DOCUMENTS],
    ],
)
def test_retrieval_chain_output(documents):
    for row in (
        {"input": QUESTION, "context": documents, "answer": ANSWER},
        {"question": QUESTION, "context": documents, "answer": AIMessage(content=ANSWER)},
        {"query": QUESTION, "result": ANSWER, "source_documents": documents},
        {"question": QUESTION, "generation": ANSWER, "documents": documents},
        {"inputs": {"query": QUESTION}, "outputs": {"result": ANSWER, "source_documents": documents}},
    ):
        record = parse_row(row)
        assert (record.error, record.question, record.answer, record.context) == (None, QUESTION, ANSWER, CONTEXT)


def test_gold_answers_are_not_taken_for_a_chain_output():
    with pytest.raises(ConsensusError, match="--answer-is"):
        parse_row({"input": QUESTION, "context": CONTEXT, "answer": "Six"})
    with pytest.raises(ConsensusError, match="no question column"):
        parse_row({"instruction": "Answer.", "input": QUESTION, "output": "Six"})
    for row, options in (
        ({"question": QUESTION, "context": DOCUMENTS, "answer": "Six"}, {"answer_is": "gold"}),
        ({"query": QUESTION, "result": "Six"}, {"column": {"question": "query", "answers": "result"}}),
    ):
        record = parse_row(row, **options)
        assert (record.answer, record.answers) == (None, ["Six"])


def test_json_records_in_a_context_stay_whole():
    context = json.dumps([{"text": "Day pass", "price": 9}])
    assert parse_row({"question": QUESTION, "context": context}).context == context


@pytest.mark.parametrize(
    "row",
    [
        {"actual_output": ANSWER, "expected_output": "Six", "retrieval_context": PASSAGES, "context": ["Ideal."]},
        {"actualOutput": ANSWER, "expectedOutput": "Six", "retrievalContext": None, "context": PASSAGES},
        {"actual_output": ANSWER, "expected_output": "Six", "retrieval_context": "|".join(PASSAGES)},
    ],
)
def test_deepeval_test_case(row):
    record = parse_row({"input": QUESTION} | row)
    assert (record.question, record.answer, record.context, record.answers) == (QUESTION, ANSWER, CONTEXT, ["Six"])


def test_deepeval_golden_has_no_answer_and_keeps_a_table_whole():
    table = "| day | closes |\n|---|---|\n| Monday | six |"
    record = parse_row({"input": QUESTION, "actual_output": None, "retrieval_context": table})
    assert (record.error, record.answer, record.context) == (None, None, table)


RETRIEVED_CONTEXT = [{"content": text, "doc_uri": "faq.md"} for text in PASSAGES]


@pytest.mark.parametrize(
    "row",
    [
        {"request": QUESTION, "response": ANSWER, "retrieved_context": RETRIEVED_CONTEXT, "expected_response": "Six"},
        {
            "request": {"query": QUESTION, "history": [{"role": "user", "content": "Hi"}]},
            "response": {"choices": [{"message": {"content": ANSWER}}]},
            "retrieved_context": repr(RETRIEVED_CONTEXT),
            "expected_response": "Six",
        },
        {
            "inputs": {"question": QUESTION},
            "outputs": {"response": ANSWER, "retrieved_context": RETRIEVED_CONTEXT},
            "expectations": {"expected_response": "Six"},
        },
    ],
)
def test_mlflow_evaluation_row(row):
    record = parse_row(row)
    assert (record.question, record.answer, record.context, record.answers) == (QUESTION, ANSWER, CONTEXT, ["Six"])


@pytest.mark.parametrize("context_header", ["context", "reference"])
def test_phoenix_question_and_answer_frame(context_header):
    row = {"context.span_id": "a1", "input": json.dumps({"input": QUESTION}), "output": ANSWER, context_header: CONTEXT}
    record = parse_row(row)
    assert (record.id, record.question, record.answer, record.context) == ("a1", QUESTION, ANSWER, CONTEXT)


def test_outputs_without_an_answer_fail_their_row():
    record = parse_row({"inputs": {"question": QUESTION}, "outputs": {"draft": ANSWER, "steps": 3}})
    assert record.question == QUESTION
    assert "got draft, steps; map the answer with --column" in record.error


def read_file(path):
    return parse_records([row.cells for _, row in open_input(path, Settings())], Settings())


def test_open_rag_eval_lines_are_grouped_by_query_and_run(tmp_path):
    Path(path := tmp_path / "answers.csv").write_text(
        "Results\n\nquery_id,query,query_run,passage_id,passage,generated_answer\n"
        "q1,Closing time?,1,[1],Closes at six.,\n"
        "q1,Closing time?,2,[1],Closes at seven.,Seven [1].\n"
        "q2,Dogs?,1,ERROR,Timeout,API_ERROR\n"
        "q1,Closing time?,1,[2],No dogs.,Six [1].\n"
    )
    assert {record.id: record.error or (record.answer, record.context) for record in read_file(path)} == {
        "q1": ("Six [1].", "Closes at six.\n\nNo dogs."),
        "q1:2": ("Seven [1].", "Closes at seven."),
        "q2": "open-rag-eval logged API_ERROR",
    }


def test_file_with_one_row_is_not_a_table_of_its_documents(tmp_path):
    write_jsonl(path := tmp_path / "one.jsonl", [{"query": QUESTION, "result": ANSWER, "source_documents": DOCUMENTS}])
    assert [(record.answer, record.context) for record in read_file(path)] == [(ANSWER, CONTEXT)]
    write_jsonl(path, [{"input": "questions.csv", "rows": [{"question": QUESTION}]}])
    assert [record.question for record in read_file(path)] == [QUESTION]
