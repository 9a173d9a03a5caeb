"""Time how long a job takes to read each log and trace format, at two sizes. No model runs.

python -m scripts.benchmarks.readers [ANSWER_COUNT]
"""

import csv
import json
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from consensus.core.config import Settings
from consensus.data.readers.inputs import open_input
from consensus.jobs.dataset import Dataset
from scripts.common import Row, print_table

ANSWER = "The shop closes at six on weekdays, and at four on Saturdays."
PASSAGES = [f"Passage {number} describes the shop and its opening hours. " * 8 for number in range(3)]
DOCUMENTS = [{"page_content": text, "metadata": {"source": "faq.md"}} for text in PASSAGES]
REPLY = {"role": "assistant", "content": ANSWER}


def build_messages(question: str) -> list[Row]:
    return [{"role": "system", "content": "\n\n".join(PASSAGES)}, {"role": "user", "content": question}]


def build_otlp_trace(trace_id: str, *span_attributes: Row) -> list[Row]:
    spans = [
        {
            "traceId": trace_id,
            "spanId": f"{trace_id}-{index}",
            "startTimeUnixNano": str(index),
            "attributes": [{"key": key, "value": {"stringValue": value}} for key, value in attributes.items()],
        }
        for index, attributes in enumerate(span_attributes, 1)
    ]
    return [{"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}]


def build_otel_genai(row_id: str, question: str) -> list[Row]:
    def encode_messages(messages: list[Row]) -> str:
        return json.dumps([{"role": m["role"], "parts": [{"type": "text", "content": m["content"]}]} for m in messages])

    retrieval = {"gen_ai.operation.name": "retrieval", "gen_ai.retrieval.documents": json.dumps(DOCUMENTS)}
    call = {"gen_ai.operation.name": "chat", "gen_ai.input.messages": encode_messages(build_messages(question))}
    return build_otlp_trace(row_id, retrieval, call | {"gen_ai.output.messages": encode_messages([REPLY])})


def build_openllmetry(row_id: str, question: str) -> list[Row]:
    retrieval = {"gen_ai.operation.name": "vector_db_retrieve", "traceloop.entity.output": json.dumps(DOCUMENTS)}
    call = {
        f"gen_ai.{prefix}.{index}.{key}": value
        for prefix, messages in (("prompt", build_messages(question)), ("completion", [REPLY]))
        for index, message in enumerate(messages)
        for key, value in message.items()
    }
    return build_otlp_trace(row_id, retrieval, call)


def build_phoenix(row_id: str, question: str) -> list[Row]:
    retrieval = {
        "span_kind": "RETRIEVER",
        "attributes.retrieval.documents": [{"document.content": p} for p in PASSAGES],
    }
    call = {"span_kind": "LLM"} | {
        f"attributes.llm.{prefix}_messages": [{f"message.{key}": value for key, value in m.items()} for m in messages]
        for prefix, messages in (("input", build_messages(question)), ("output", [REPLY]))
    }
    return [
        span | {"context.trace_id": row_id, "context.span_id": f"{row_id}-{index}"}
        for index, span in enumerate((retrieval, call))
    ]


def build_langfuse(row_id: str, question: str) -> list[Row]:
    call = {
        "id": row_id,
        "type": "GENERATION",
        "input": json.dumps(build_messages(question)),
        "output": json.dumps(REPLY),
    }
    retrieval = {"id": f"{row_id}-r", "type": "RETRIEVER", "input": question, "output": json.dumps(DOCUMENTS)}
    return [observation | {"trace_id": row_id} for observation in (retrieval, call)]


def build_mlflow(row_id: str, question: str) -> list[Row]:
    spans = [
        {
            "trace_id": row_id,
            "span_id": f"{row_id}-{values[0]}",
            "attributes": {
                f"mlflow.span{key}": json.dumps(value)
                for key, value in zip(("Type", "Inputs", "Outputs"), values, strict=True)
            },
        }
        for values in (("RETRIEVER", question, DOCUMENTS), ("CHAT_MODEL", build_messages(question), REPLY))
    ]
    return [{"info": {}, "data": {"spans": spans}}]


def build_langgraph(_: str, question: str) -> list[Row]:
    call = {"type": "ai", "content": "", "tool_calls": [{"name": "search", "args": {"query": question}, "id": "c"}]}
    result = {"type": "tool", "content": "\n\n".join(PASSAGES), "tool_call_id": "c"}
    return [{"messages": [{"type": "human", "content": question}, call, result, {"type": "ai", "content": ANSWER}]}]


def make_exchange_builder(request_key: str, response: Row) -> Callable[[str, str], list[Row]]:
    return lambda _, question: [
        {"request": {"model": "m", request_key: build_messages(question)}, "response": response}
    ]


RESPONSES_OUTPUT = [REPLY | {"type": "message", "content": [{"type": "output_text", "text": ANSWER}]}]
ROW_BUILDERS: dict[str, Callable[[str, str], list[Row]]] = {
    "plain.jsonl": lambda _, question: [{"question": question, "answer": ANSWER, "context": PASSAGES}],
    "chat_completions.jsonl": make_exchange_builder("messages", {"choices": [{"message": REPLY}]}),
    "responses.jsonl": make_exchange_builder("input", {"object": "response", "output": RESPONSES_OUTPUT}),
    "anthropic.jsonl": make_exchange_builder(
        "messages", REPLY | {"content": [{"type": "text", "text": ANSWER}], "stop_reason": "end_turn"}
    ),
    "ollama.jsonl": make_exchange_builder("messages", {"done": True, "message": REPLY}),
    "langgraph.jsonl": build_langgraph,
    "retrieval_chain.jsonl": lambda _, question: [{"input": question, "context": DOCUMENTS, "answer": ANSWER}],
    "deepeval.jsonl": lambda _, question: [{"input": question, "actual_output": ANSWER, "retrieval_context": PASSAGES}],
    "open_rag_eval.csv": lambda row_id, question: [
        {"query_id": row_id, "query": question, "passage": text, "generated_answer": ANSWER} for text in PASSAGES
    ],
    "otel_genai.jsonl": build_otel_genai,
    "openllmetry.jsonl": build_openllmetry,
    "phoenix.jsonl": build_phoenix,
    "langfuse.jsonl": build_langfuse,
    "mlflow.jsonl": build_mlflow,
}
ROW_BUILDERS["save_to_disk"] = ROW_BUILDERS["plain.jsonl"]


def write_input(path: Path, answer_count: int) -> None:
    build_rows = ROW_BUILDERS[path.name]
    rows = [
        row for number in range(answer_count) for row in build_rows(f"t{number}", f"When does shop {number} close?")
    ]
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    else:
        import datasets

        datasets.disable_progress_bars()
        datasets.Dataset.from_list(rows).save_to_disk(path)


def measure_cpu_seconds(path: Path, answer_count: int) -> float:
    """Time all of a job's passes over its input: hashing, validation and reading."""
    settings, start_time = Settings(answer_is="model"), time.process_time()
    dataset = Dataset(open_input(path, settings), settings)
    selected_mask = np.ones(len(dataset), np.bool_)
    assert not any(record.error for record in dataset.scan_records(selected_mask))
    assert sum(indexed.record.answer == ANSWER for indexed in dataset.read_records(selected_mask)) == answer_count
    return time.process_time() - start_time


def main() -> None:
    usual_count = int(sys.argv[1]) if len(sys.argv) > 1 else 1000
    table = []
    for name in ROW_BUILDERS:
        seconds = []
        for answer_count in (2, usual_count, 10 * usual_count):  # The first size only warms up.
            with tempfile.TemporaryDirectory() as directory:
                write_input(path := Path(directory, name), answer_count)
                seconds.append(measure_cpu_seconds(path, answer_count))
        table.append([name, *seconds[1:]])
    print_table(["input", f"{usual_count:,} answers (CPU s)", f"{10 * usual_count:,} answers (CPU s)"], table)


if __name__ == "__main__":
    main()
