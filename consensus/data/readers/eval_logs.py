"""Read the sample logs of lm-evaluation-harness and inspect_ai, preserving the logged answer and label."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any
from zipfile import ZipFile

import jiter

from consensus.core.request_parameters import is_near_greedy
from consensus.data.readers.delimited import RawRow
from consensus.text.extraction.choices import CHOICE_LETTERS

_MALFORMED_ERRORS = (AttributeError, LookupError, TypeError, ValueError)
_QUESTION_KEYS = ("question", "Question", "question_stem", "problem", "query")
_LABEL_BY_SCORE: dict[Any, bool] = {1: True, 0: False, "C": True, "I": False, "N": False}


def is_lm_eval_summary(document: Mapping[str, Any]) -> bool:
    """Return whether `document` is the results file, which lm-evaluation-harness writes next to the samples."""
    return {"results", "configs", "versions"} <= document.keys()


def convert_lm_eval_rows(rows: Iterable[RawRow], file_name: str) -> Iterator[RawRow]:
    """Convert lm-evaluation-harness samples and pass other rows through. Only a task's first filter is used."""
    task = re.fullmatch(r"samples_(.+)_\d{4}-\d\d-\d\dT[^_]*", file_name)
    first_filter = None
    for row in rows:
        if "filtered_resps" not in row.cells or "doc_id" not in row.cells:
            yield row
        elif (first_filter := first_filter or row.cells.get("filter")) == row.cells.get("filter"):
            identifiers = (
                {"id": f"{task[1]}:{row.cells['doc_id']}", "task": task[1]} if task else {"id": row.cells["doc_id"]}
            )
            try:
                yield RawRow(row.line, identifiers | _parse_lm_eval_sample(row.cells))
            except _MALFORMED_ERRORS:
                yield row._replace(error="the lm-evaluation-harness sample has neither a reply nor choices")


def _parse_lm_eval_sample(sample: Mapping[str, Any]) -> dict[str, Any]:
    arguments, doc, target = sample["arguments"], sample["doc"], sample["target"]
    requests = (
        [list(request_arguments.values()) for request_arguments in arguments.values()]
        if isinstance(arguments, dict)
        else arguments
    )
    prompt = requests[0][0]
    metric = next(iter(sample.get("metrics") or [name for name in ("acc", "exact_match") if name in sample]), "")
    row = {
        "question": next((doc[key] for key in _QUESTION_KEYS if isinstance(doc.get(key), str)), prompt),
        "correct": _parse_label(sample.get(metric)),
    }
    replies = sample["resps"][0]
    if isinstance(replies[0], str):
        # The label refers to the reply that the filter selected, which under majority voting may not be the first.
        filtered_reply = str(sample["filtered_resps"][0]).strip()
        answer_index = next((index for index, reply in enumerate(replies) if filtered_reply in reply), 0)
        messages = [{"role": "user", "content": prompt}]
        generation_kwargs = next((value for value in requests[0] if isinstance(value, Mapping)), {})
        texts = [reply.strip() for reply in replies]
        return row | {"answers": target} | _build_answer_fields(texts, answer_index, messages, generation_kwargs)
    # The choices are the part that varies across requests: the continuation, or the context in Winogrande.
    choices = [
        request[len({request_arguments[1] for request_arguments in requests}) > 1].strip() for request in requests
    ]
    if "".join(choices) == CHOICE_LETTERS[: len(choices)] and len(doc.get("choices") or ()) == len(choices) > 2:
        choices = doc["choices"]
    logprobs = [float(reply[0]) for reply in sample["filtered_resps"]]
    if len(logprobs) < 2:
        raise ValueError(f"expected at least 2 continuations, got {len(logprobs)}")
    weights = [math.exp(logprob - max(logprobs)) for logprob in logprobs]
    is_index = str(target).isdecimal() and int(target) < len(choices)
    return row | {
        "choices": choices,
        "choice_probs": [weight / sum(weights) for weight in weights],
        "answer": choices[logprobs.index(max(logprobs))],
        "answers": [choices[int(target)]] if is_index else [target] if target in choices else None,
    }


def is_inspect_log(document: Any) -> bool:
    return isinstance(document, dict) and isinstance(document.get("eval"), dict) and "plan" in document


def is_inspect_archive(archive: ZipFile) -> bool:
    return "_journal/start.json" in archive.namelist() or "header.json" in archive.namelist()


def read_inspect_archive(archive: ZipFile) -> Iterator[RawRow]:
    names = dict.fromkeys(archive.namelist())  # A retried sample has two entries; the last one is read.
    header = jiter.from_json(archive.read("header.json" if "header.json" in names else "_journal/start.json"))
    return read_inspect_samples(
        header, (jiter.from_json(archive.read(name)) for name in names if name.startswith("samples/"))
    )


def read_inspect_samples(header: Mapping[str, Any], samples: Iterable[Any]) -> Iterator[RawRow]:
    """Yield one row per inspect_ai sample. Its first epoch is `answer` and the other epochs are `samples`."""
    task, epochs, malformed_count = header["eval"].get("task"), dict[str, dict[int, Any]](), 0
    config = (header["eval"].get("model_generate_config") or {}) | ((header.get("plan") or {}).get("config") or {})
    for sample in samples:
        try:
            epochs.setdefault(str(sample["id"]), {})[int(sample["epoch"])] = _parse_inspect_sample(sample)
        except _MALFORMED_ERRORS:
            malformed_count += 1
            yield RawRow(malformed_count, {"sample": sample}, "malformed inspect_ai sample")
    for line_number, (name, by_epoch) in enumerate(epochs.items(), malformed_count + 1):
        identifiers = {"id": f"{task}:{name}", "task": task}
        if not (runs := [run for _, run in sorted(by_epoch.items()) if run]):
            yield RawRow(line_number, identifiers, "inspect_ai logged no reply for this sample")
            continue
        row, messages = runs[0]
        yield RawRow(
            line_number,
            row | identifiers | _build_answer_fields([run["answer"] for run, _ in runs], 0, messages, config),
        )


def _parse_inspect_sample(sample: Mapping[str, Any]) -> tuple[dict[str, Any], list[dict[str, str]] | None] | None:
    if sample.get("error") or not sample["output"]["choices"]:
        return None
    sample_input, choices = sample["input"], sample.get("choices")
    score: Any = next(iter((sample.get("scores") or {}).values()), {})
    answer = _get_message_text(sample["output"]["choices"][0]["message"])
    if choices and score.get("answer") in list(CHOICE_LETTERS[: len(choices)]):
        answer = choices[CHOICE_LETTERS.index(score["answer"])]
    targets = [sample["target"]] if isinstance(sample["target"], str) else sample["target"]
    row = {
        **{f"metadata_{name}": value for name, value in (sample.get("metadata") or {}).items()},
        "question": sample_input
        if isinstance(sample_input, str)
        else _get_message_text([message for message in sample_input if message["role"] == "user"][-1]),
        "choices": choices,
        "answers": list(filter(None, targets)) or None,
        "answer": answer,
        "correct": _parse_label(score.get("value")),
    }
    prompt_messages = sample["messages"][:-1]
    return row, None if choices else [
        {"role": message["role"], "content": _get_message_text(message)} for message in prompt_messages
    ] or None


def _get_message_text(message: Mapping[str, Any]) -> str:
    content = message["content"]
    return (
        content if isinstance(content, str) else "\n".join(part["text"] for part in content if part["type"] == "text")
    )


def _build_answer_fields(
    replies: Sequence[str], answer_index: int, messages: Any, parameters: Mapping[str, Any]
) -> dict[str, Any]:
    """Return `answer` with its `samples`, or with `messages` for replay if the replies are not usable as samples.

    The answer is excluded from `samples` if at least two other replies remain.
    """
    if len(replies) == 1 or is_near_greedy(parameters):
        return {"answer": replies[answer_index], "messages": messages}
    other_replies = [*replies[:answer_index], *replies[answer_index + 1 :]]
    return {"answer": replies[answer_index], "samples": other_replies if len(other_replies) > 1 else list(replies)}


def _parse_label(value: Any) -> bool | None:
    return _LABEL_BY_SCORE.get(value) if isinstance(value, str | int | float) else None
