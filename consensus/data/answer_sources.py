"""Identify the source (model and prompt) of each answer. Each source is certified and reported separately."""

import dataclasses
import logging
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from consensus.core.errors import ConsensusError
from consensus.core.records import is_scored
from consensus.data.grouping import MAX_GROUPS, MIN_GROUP_SIZE, MISSING_GROUP, to_group_name
from consensus.data.score_table import RowMapping, ScoreTable, find_header

logger = logging.getLogger("consensus")

type SourceFields = dict[str, Any]
"""`model`, plus the other provenance fields that vary across the rows of a file."""

NO_SOURCE = ""
UNKNOWN_MODEL = "unknown model"
TEMPLATE_FIELDS = ("prompt", "shots", "max_tokens")
"""Fields that can vary within one run, because rows with choices or a context use a different template."""

_SAMPLING_FIELDS = (*TEMPLATE_FIELDS, "revision", "chat", "debias", "k", "temperature", "top_p", "top_k")
_FIELDS = ("model", "system", "sampling_model", "second_model", *_SAMPLING_FIELDS)
_MIN_ROWS_PER_SYSTEM_PROMPT = 10

type _FieldValues = tuple[Any, ...]
"""A row's value for each of `_FIELDS`, or None."""


def are_system_prompts_templated(system_hashes: Sequence[str | None]) -> bool:
    """Return whether the system prompts are rendered per request, for example with a date or retrieved passages."""
    return len(set(system_hashes)) > max(1, len(system_hashes) / _MIN_ROWS_PER_SYSTEM_PROMPT)


def name_models_by_file(score_table: ScoreTable, file_names: Sequence[str]) -> ScoreTable:
    """Set each row's `model` to its file name if the files share most rows and have no model column.

    Such files are separate runs on one question set. Files with disjoint rows are shards of one run.
    """
    if len(set(file_names)) < 2 or not (score_table.ids or score_table.questions):
        return score_table
    keys = list(zip(*filter(None, (score_table.ids, score_table.questions)), strict=True))
    file_counts = Counter(key for key, _ in set(zip(keys, file_names, strict=True)))
    if 2 * sum(file_counts[key] > 1 for key in keys) <= len(keys):
        return score_table
    if any(values[0] != UNKNOWN_MODEL for values in _read_field_values(score_table) or ()):
        return score_table
    logger.warning(
        f"the files of {score_table.name} repeat each other's rows and have no model column, so each file counts as "
        "one model; to pool them, give their rows one value of model"
    )
    rows = [{**row, "model": file_name} for row, file_name in zip(score_table.rows, file_names, strict=True)]
    return dataclasses.replace(score_table, rows=rows)


def find_sources(score_table: ScoreTable) -> dict[str, SourceFields]:
    """Return the sources that have a labeled row, keyed by name.

    If system prompts are templated, a model's infrequent prompts are merged into one source without a `system` field.
    """
    row_values = _read_field_values(score_table)
    if row_values is None:
        return {UNKNOWN_MODEL: {"model": UNKNOWN_MODEL}}
    distinct_values = {row_values[index] for index in np.flatnonzero(~score_table.failed).tolist()}
    varying_fields = {
        field
        for field, *values in zip(_FIELDS, *distinct_values, strict=True)
        if field == "model" or len(set(values)) > 1
    }
    labeled_indices = np.flatnonzero(~score_table.failed & ~np.isnan(score_table.correct))
    labeled_values = [row_values[index] for index in labeled_indices.tolist()]
    is_templated = are_system_prompts_templated([values[_FIELDS.index("system")] for values in labeled_values])
    sources = {}
    for values, label_count in Counter(labeled_values).items():
        fields = {field: value for field, value in zip(_FIELDS, values, strict=True) if field in varying_fields}
        if is_templated and label_count < MIN_GROUP_SIZE:
            del fields["system"]
        sources[tuple(fields.items())] = fields
    if len(sources) > MAX_GROUPS:
        raise ConsensusError(
            f"{score_table.name} has {len(sources):,} different models and prompts; the limit is {MAX_GROUPS}. "
            "If its column 'model' does not name the model that answered, rename it"
        )
    return dict(sorted((_format_name(fields, list(sources.values())), fields) for fields in sources.values()))


def match_sources(
    score_table: ScoreTable, sources: Mapping[str, SourceFields], model_aliases: Collection[str] = ()
) -> list[str]:
    """Return the name of each row's source, or `NO_SOURCE`.

    If all `sources` have the same model, a row also matches through `model_aliases` or if either model is unknown.
    """
    models = {fields["model"] for fields in sources.values()}

    def match_values(values: _FieldValues) -> str:
        row_fields = dict(zip(_FIELDS, values, strict=True))
        if len(models) == 1 and (UNKNOWN_MODEL in models or row_fields["model"] in (UNKNOWN_MODEL, *model_aliases)):
            [row_fields["model"]] = models
        matches = [name for name, fields in sources.items() if fields.items() <= row_fields.items()]
        return max(matches, key=lambda name: len(sources[name]), default=NO_SOURCE)

    row_values = _read_field_values(score_table)
    if row_values is None:
        return [match_values(_get_field_values({}, None))] * len(score_table)
    names = {values: match_values(values) for values in set(row_values)}
    return [names[values] for values in row_values]


def _read_field_values(score_table: ScoreTable) -> list[_FieldValues] | None:
    """Return each row's `_FieldValues`, or None for array input and for a table without a `model` column."""
    model_header = find_header(sorted(set[str]().union(*score_table.rows), key=str), "model")
    if model_header is None and not score_table.has_records:
        return None
    return [_get_field_values(row, model_header) for row in score_table.rows]


def _get_field_values(row: RowMapping, model_header: str | None) -> _FieldValues:
    meta = row["meta"] if is_scored(row) else {}
    sampling = meta.get("sampling", {})
    is_generated = bool(sampling) and meta.get("answer") != "user"
    logged_model = MISSING_GROUP if is_generated or model_header is None else to_group_name(row.get(model_header))
    return (
        sampling.get("model", UNKNOWN_MODEL) if logged_model == MISSING_GROUP else logged_model,
        meta.get("system"),
        sampling.get("model"),
        meta.get("second", {}).get("model"),
        *map(sampling.get, _SAMPLING_FIELDS),
    )


def _format_name(fields: SourceFields, all_sources: Sequence[SourceFields]) -> str:
    """Join the model name and the fields needed to distinguish this source from the rest of `all_sources`."""
    parts = []
    for field in _FIELDS:
        value = fields.get(field, "templated")
        matches = [other for other in all_sources if other.get(field, "templated") == value]
        if field == "model":
            parts.append(value)
        elif len(matches) < len(all_sources):
            parts.append(f"{field} {'unset' if value is None else value}")
        all_sources = matches
    return ", ".join(parts)
