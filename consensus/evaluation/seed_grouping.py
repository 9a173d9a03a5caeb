"""Groups the runs that differ only in their seed."""

import json
import re
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from operator import attrgetter
from typing import Any, NamedTuple

from consensus.data.score_table import RowMapping, ScoreTable

_CONFIGURATION_KEYS = ("system", "meaning", "assessor", "correct", "versions", "precision")
_MAX_INSPECTED_ROWS = 200


class _Run(NamedTuple):
    file: str
    seed: str
    name_without_seed: str
    model: str
    configuration: tuple[object, ...]
    questions: frozenset[Any] | None
    """None unless the rows record their sampling settings, without which equal questions do not identify a run."""


def group_runs_by_seed(files: Mapping[str, ScoreTable]) -> dict[str, list[str]]:
    """Return the files of each group, by group name. A file that is in no group is its own group.

    A group's runs have distinct seeds and one configuration. They also have the same questions or, since `--sample`
    selects rows by seed, the same name apart from the seed.
    """
    if len(files) < 2:
        return {file: [file] for file in files}
    runs = [run for file, score_table in files.items() if (run := _describe_run(file, score_table))]
    groups = _find_groups([run for run in runs if run.questions], lambda run: run.questions)
    grouped_files = {run.file for group in groups for run in group}
    groups += _find_groups([run for run in runs if run.file not in grouped_files], lambda run: run.name_without_seed)
    other_files = files.keys() - {run.file for group in groups for run in group}
    name_by_file = {
        run.file: name for name, group in zip(_name_groups(groups, other_files), groups, strict=True) for run in group
    }
    files_by_group: dict[str, list[str]] = {}
    for file in files:
        files_by_group.setdefault(name_by_file.get(file, file), []).append(file)
    return files_by_group


def _find_groups(runs: list[_Run], get_key: Callable[[_Run], Hashable]) -> list[list[_Run]]:
    groups: dict[Hashable, list[_Run]] = {}
    for run in runs:
        groups.setdefault((run.configuration, get_key(run)), []).append(run)
    return [group for group in groups.values() if 1 < len(group) == len({run.seed for run in group})]


def _name_groups(groups: list[list[_Run]], reserved_names: set[str]) -> list[str]:
    """Name the groups after their files without the seed, else after their models, else by listing their files."""
    for get_name in (attrgetter("name_without_seed"), attrgetter("model")):
        names = [get_name(group[0]) if len(set(map(get_name, group))) == 1 else "" for group in groups]
        if len(set(names) - reserved_names - {""}) == len(groups):
            return names
    return [" + ".join(run.file for run in group) for group in groups]


def _describe_run(file: str, score_table: ScoreTable) -> _Run | None:
    """Return None unless the rows have exactly one seed, in `meta.sampling` or else in a `seed` column."""
    rows = [row for row, is_failed in zip(score_table.rows, score_table.failed.tolist(), strict=False) if not is_failed]
    metas = [row["meta"] for row in rows] if score_table.has_records else []
    samplings = [meta["sampling"] for meta in metas if "sampling" in meta]
    seeds = {str(sampling["seed"]) for sampling in samplings} or _read_distinct_values(score_table, "seed")
    if len(seeds) != 1:
        return None
    [seed] = seeds
    logged_models = _read_distinct_values(score_table, "model")
    # A setting can vary by row, as the judge does by language, so the most frequent settings represent the run.
    row_settings = Counter(map(_encode_settings, metas[:_MAX_INSPECTED_ROWS])).most_common(1)
    configuration = (frozenset(logged_models), frozenset(score_table.scores), *(item for item, _ in row_settings))
    return _Run(
        file,
        seed,
        _remove_seed(file, seed),
        ", ".join(sorted({sampling["model"] for sampling in samplings} or logged_models)),
        configuration,
        frozenset(score_table.questions or ()) if samplings else None,
    )


def _read_distinct_values(score_table: ScoreTable, column: str) -> set[str]:
    return {str(value) for value in score_table.get_column(column, allow_missing=True) if value is not None}


def _encode_settings(meta: RowMapping) -> str:
    sampling = {name: value for name, value in meta.get("sampling", {}).items() if name != "seed"}
    settings = [sampling, meta.get("second", {}).get("model"), *map(meta.get, _CONFIGURATION_KEYS)]
    return json.dumps(settings, sort_keys=True)


def _remove_seed(file: str, seed: str) -> str:
    """Remove the seed from a file name, as from llama-3_seed3 or llama-3-s3, preferring one with a label."""
    for label in ("seed[-_= ]?", "(?<![a-z])s", ""):
        pattern = rf"[-_. /]*{label}(?<!\d)0*{re.escape(seed)}(?![^\W_])"
        if matches := list(re.finditer(pattern, file, re.IGNORECASE)):
            return (file[: matches[-1].start()] + file[matches[-1].end() :]).strip("-_. /")
    return file
