"""Parse the structured input fields from the layouts that datasets and servers use."""

from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import msgspec

from consensus.core.config import MAX_K
from consensus.core.errors import RowError, summarize_error
from consensus.core.openai_protocol import extract_content_text
from consensus.core.records import Message, encode
from consensus.core.request_parameters import select_replay_parameters
from consensus.core.requests import PLACEHOLDER_LOGPROB
from consensus.data.adapters.documents import get_document_text
from consensus.data.cells import is_missing, parse_float, parse_list, parse_structure, parse_text
from consensus.text.extraction.choices import CHOICE_LETTERS


def parse_messages(value: Any) -> list[Message]:
    """Parse chat messages. `content` is always a string; multimodal content is also stored in `parts` for replay."""
    try:
        messages = msgspec.convert([_normalize_message(message) for message in parse_structure(value)], list[Message])
    except (TypeError, KeyError, AttributeError, msgspec.ValidationError) as error:
        raise RowError("messages must be a list of objects, each with a role and text content") from error
    if messages and messages[-1]["role"] == "assistant":
        raise RowError("messages must not end with an assistant message; put the reply in answer")
    return messages


def _normalize_message(raw_message: Mapping[str, Any]) -> dict[str, Any]:
    message = {
        key: parse_structure(value) if key in ("tool_calls", "function_call") else value
        for key, value in raw_message.items()
        if value is not None
    }
    content = raw_message.get("content")
    if content is None and any(raw_message.get(key) for key in ("tool_calls", "function_call", "refusal")):
        return message | {"content": raw_message.get("refusal") or ""}
    if isinstance(content, list) and any(isinstance(part, Mapping) and "text" not in part for part in content):
        message["parts"] = content
    return message | {"content": extract_content_text(content)}


def parse_reply(value: Any, field: str) -> str:
    """Return a reply as text. A reply that was logged as an object is serialized back to JSON."""
    if isinstance(value, str):
        return value
    return encode(value).decode() if isinstance(value, Mapping) else parse_text(value, field)


def parse_request_options(value: Any) -> dict[str, Any] | None:
    if not isinstance(options := parse_structure(value), Mapping):
        raise RowError(f"request_options must be an object, got {type(options).__name__}")
    stop = options.get("stop") or ()
    if not isinstance(stop, str | list | tuple) or not all(isinstance(stop_sequence, str) for stop_sequence in stop):
        raise RowError(f"stop must be a string or a list of strings, got {stop!r:.40}")
    return select_replay_parameters(options) or None


def parse_context(value: Any) -> tuple[str | None, list[int] | None]:
    """Return the joined passages and their end offsets. An empty list means that retrieval returned no results."""
    if not isinstance(value, str):
        value = _extract_passages(parse_structure(value))
    if not isinstance(value, list):
        return parse_text(value, "context").strip() or None, None
    passages = [parse_text(passage, "context") for passage in value]
    joined_text = "\n\n".join(passages)
    leading_whitespace = len(joined_text) - len(joined_text.lstrip())
    end_offsets = [max(0, end - 2 - leading_whitespace) for end in accumulate(len(passage) + 2 for passage in passages)]
    return joined_text.strip(), end_offsets if len(end_offsets) > 1 else None


def _extract_passages(value: Any) -> Any:
    """Extract passages from retriever documents, PubMedQA contexts, or either HotpotQA layout."""
    if isinstance(value, Mapping):
        parts = {key: parse_structure(part) for key, part in value.items()}
        if not all(isinstance(parts.get(key), list) for key in ("title", "sentences")):
            return parts.get("contexts", value)
        value = [
            [title, parse_structure(passage_sentences)]
            for title, passage_sentences in zip(parts["title"], parts["sentences"], strict=False)
        ]

    def format_passage(passage: Any) -> Any:
        if (text := get_document_text(passage)) is not None:
            return text
        match passage:
            case [str(title), list(sentences)]:
                return f"{title}: {' '.join(parse_text(sentence, 'context').strip() for sentence in sentences)}"
        return passage

    return list(map(format_passage, value)) if isinstance(value, list) else value


def parse_choice_probs(value: Any, choices: list[str] | None) -> list[float]:
    probabilities = parse_structure(value)
    if isinstance(probabilities, list) and len(probabilities) == len(choices or ()):
        probabilities = [parse_float(probability, "choice_probs") for probability in probabilities]
        if all(0 <= probability <= 1 for probability in probabilities) and sum(probabilities):
            return [probability / sum(probabilities) for probability in probabilities]
    raise RowError(f"choice_probs must have one probability per choice, got {value!r:.40}")


def parse_choices(value: Any) -> tuple[list[str] | None, list[str] | None]:
    """Return the choices and their labels (None for the default A, B, C). Null choices are dropped."""
    value, labels = parse_structure(value), list(CHOICE_LETTERS)
    if isinstance(value, list) and value and all(isinstance(choice, Mapping) and "text" in choice for choice in value):
        value = {"text": [choice["text"] for choice in value], "label": [choice.get("label") for choice in value]}
    if isinstance(value, Mapping):  # ARC's `text` and `label` lists, or a mapping from label to choice.
        raw_labels, value = (
            (parse_structure(value.get("label")), value["text"])
            if "text" in value
            else (list(value), list(value.values()))
        )
        labels = parse_list(raw_labels, "the labels of choices") if raw_labels and None not in raw_labels else labels
    if isinstance(value := parse_structure(value), list | tuple):
        labels = [label for label, choice in zip(labels, value, strict=False) if not is_missing(choice)]
        value = [choice for choice in value if not is_missing(choice)]
    choices = parse_list(value, "choices", split_commas=True)
    if choices and not 2 <= len(choices) <= len(CHOICE_LETTERS):
        raise RowError(f"choices must have from 2 to {len(CHOICE_LETTERS)} items, got {len(choices)}")
    has_default_labels = len(labels) != len(choices) or CHOICE_LETTERS.startswith("".join(labels).upper())
    return choices or None, None if has_default_labels else labels


def parse_samples(value: Any) -> list[str] | None:
    """Parse a list of samples. A null becomes an empty sample."""
    if isinstance(value := parse_structure(value), list | tuple):
        value = ["" if is_missing(sample) else parse_reply(sample, "each of samples") for sample in value]
    return parse_list(value, "samples", split_commas=True) or None


def parse_second_samples(value: Any) -> list[str] | None:
    """Parse the second model's samples. A single sample is valid, so commas in a cell are not delimiters."""
    value = parse_structure(value)
    samples = parse_samples(value) if isinstance(value, list | tuple) else parse_list(value, "second_samples")
    if len(samples or ()) > MAX_K:
        raise RowError(f"second_samples must have at most {MAX_K} items, got {len(samples or ())}")
    return samples or None


def parse_sample_logprobs(value: Any) -> list[list[float]]:
    if not isinstance(lists := parse_structure(value), list | tuple):
        raise RowError(f"sample_logprobs must be a list with one list for each sample, got {type(lists).__name__}")
    return [parse_logprobs([] if logprobs is None else logprobs, "sample_logprobs") for logprobs in lists]


def parse_tokens(value: Any) -> list[str]:
    """Return the tokens of OpenAI logprob entries, or an empty list if any entry has no token."""
    entries = parse_structure(value)
    entries = entries.get("content") if isinstance(entries, Mapping) else entries
    tokens = [
        entry.get("token") if isinstance(entry, Mapping) else None for entry in entries or () if entry is not None
    ]
    return [token for token in tokens if isinstance(token, str)] if all(isinstance(t, str) for t in tokens) else []


def parse_logprobs(value: Any, field: str) -> list[float]:
    """Parse floats or OpenAI logprob entries. Return an empty list if any value is `PLACEHOLDER_LOGPROB`."""
    entries = parse_structure(value)
    if isinstance(entries, Mapping):
        entries = entries.get("content", entries.get("token_logprobs", entries)) or []
    if isinstance(entries, list):
        # A token with no preceding context has a null log-probability.
        entries = [
            entry.get("logprob", entry) if type(entry) is not float and isinstance(entry, Mapping) else entry
            for entry in entries
            if entry is not None
        ]
    try:
        logprobs = msgspec.convert(entries, list[float])
    except msgspec.ValidationError as error:
        raise RowError(f"{field} must contain token log-probabilities: {summarize_error(error)}") from error
    # Tolerate slightly positive values from rounding.
    if not all(logprob <= 1e-3 for logprob in logprobs):
        raise RowError(f"{field} must contain log-probabilities, which are at most 0, got {max(logprobs):g}")
    return logprobs if all(logprob > PLACEHOLDER_LOGPROB for logprob in logprobs) else []
