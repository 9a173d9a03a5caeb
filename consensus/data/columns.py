"""Map column headers to input fields."""

from collections.abc import Collection, Mapping

from consensus.core.errors import ConsensusError, format_suggestion
from consensus.data.cells import normalize_header

RESPONSE_COLUMN = "response"
INPUT_FIELDS = (
    *("id", "question", "messages", "context", "choices", "answers", "correct"),
    *("answer", "samples", "answer_logprobs", "sample_logprobs", "choice_probs", "request_options", "second_samples"),
)
FIELD_ALIASES = {
    "question": ("user_input",),
    "context": ("retrieved_contexts", "contexts", "retrieved_context"),
    "answer": (RESPONSE_COLUMN,),
    "answers": ("answerkey", "final_decision", "ground_truth", "ground_truths", "expected_response"),
}
"""Field names used by RAGAS, MLflow, ARC and PubMedQA. An alias applies only if the canonical name is absent."""


def match_headers(headers: Collection[str], column_mapping: Mapping[str, str]) -> dict[str, str]:
    field_by_header: dict[str, str] = {}
    for name in column_mapping.keys() - set(INPUT_FIELDS):
        raise ConsensusError(f"there is no input field {name!r}{format_suggestion(name, INPUT_FIELDS)}")
    mapped_headers = {normalize_header(header) for header in column_mapping.values()}
    for name in INPUT_FIELDS:
        if name in column_mapping or name not in mapped_headers:
            expected_header = column_mapping.get(name, name)
            matches = [header for header in headers if normalize_header(header) == normalize_header(expected_header)]
            if name in column_mapping and not matches:
                raise ConsensusError(
                    f"there is no column {expected_header!r}{format_suggestion(expected_header, list(headers))}"
                )
            field_by_header |= dict.fromkeys(matches, name)
    return field_by_header


def match_aliases(headers: Collection[str], matched_fields: Collection[str]) -> dict[str, str]:
    header_by_key = {normalize_header(header): header for header in headers}
    # `reference` is an alias only in RAGAS files; elsewhere it may be a citation.
    aliases_by_field = FIELD_ALIASES | {
        "answers": (*FIELD_ALIASES["answers"], *["reference"] * ("user_input" in header_by_key))
    }
    headers_by_field = {
        field: [header_by_key[name] for name in aliases if name in header_by_key]
        for field, aliases in aliases_by_field.items()
    }
    return {matches[0]: field for field, matches in headers_by_field.items() if matches and field not in matched_fields}


def make_unique_header(header: str, headers: Collection[str]) -> str:
    name = f"input_{normalize_header(header)}"
    return make_unique_header(name, headers) if name in map(normalize_header, headers) else name
