"""Splits a file by model and prompt, so that each is reported separately."""

import dataclasses
import logging
from collections.abc import Mapping

from consensus.data.answer_sources import NO_SOURCE, TEMPLATE_FIELDS, find_sources, match_sources
from consensus.data.grouping import group_by_name
from consensus.data.score_table import ScoreTable, assign_cluster_ids

logger = logging.getLogger("consensus")

SOURCE_COLUMN = "model and prompt"


def split_by_source(files: Mapping[str, ScoreTable]) -> tuple[dict[str, ScoreTable], list[str]]:
    """Split each file that has several sources into one file per source, and return any column to group by.

    One run whose kinds of question took different templates stays one file, and is grouped by `SOURCE_COLUMN`.
    """
    split_files, has_mixed_run = dict[str, ScoreTable](), False
    for file_name, score_table in files.items():
        sources = find_sources(score_table)
        if len(sources) < 2:
            split_files[file_name] = score_table
            continue
        rows_by_source = group_by_name(match_sources(score_table, sources))
        unmatched_rows = rows_by_source.pop(NO_SOURCE, ())
        configurations = {
            tuple(item for item in fields.items() if item[0] not in TEMPLATE_FIELDS) for fields in sources.values()
        }
        [cluster_ids], _ = assign_cluster_ids([score_table])
        questions = [set(cluster_ids[rows].tolist()) for rows in rows_by_source.values()]
        if len(configurations) == 1 and sum(map(len, questions)) == len(set[int]().union(*questions)):
            split_files[file_name], has_mixed_run = score_table, True
            continue
        if len(unmatched_rows):
            logger.warning(
                f"excluding {len(unmatched_rows):,} rows of {score_table.name} that failed, or whose model and prompt "
                "have no labels"
            )
        for source, rows in rows_by_source.items():
            split_files[source if len(files) == 1 else f"{file_name} ({source})"] = score_table.select_rows(rows)
    if not has_mixed_run:
        return split_files, []
    return {name: _add_source_column(score_table) for name, score_table in split_files.items()}, [SOURCE_COLUMN]


def _add_source_column(score_table: ScoreTable) -> ScoreTable:
    names = match_sources(score_table, find_sources(score_table))
    return dataclasses.replace(
        score_table, rows=[{**row, SOURCE_COLUMN: name} for row, name in zip(score_table.rows, names, strict=False)]
    )
